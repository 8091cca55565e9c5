import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from finetune.config.schema import FP8_LIMITS
from finetune.utils.device import missing_fp8_hardware
from tests.support import (
    DEVICE,
    load_adapted,
    make_config,
    make_trainer,
    read_metrics,
    save_model,
    series,
    stock_loss,
    tiny_model,
)

FP8 = {"model.quantization": "fp8", "lora.rank": 4, "train.precision": "bf16", "train.lr": 0.01}
ARGUMENTS = [f"{key}={value}" for key, value in FP8.items()]
MOE = {"num_local_experts": 4, "num_key_value_heads": 1}


@pytest.fixture
def anywhere(monkeypatch):
    """A CPU casts alike, and sums in fp32."""
    monkeypatch.setattr("finetune.memory.fit.missing_fp8_hardware", lambda _: None)


class Fp8Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "frozen_fp8" in func.name()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("kind", "changes", "keys", "per_block"),
    [
        ("llama", {}, {}, 4),
        ("gpt_neox", {}, {"train.block_precision": "fp16-attention", "lora.dropout": 0.1}, 2),
        ("olmo2", {}, {}, 7),
        ("mixtral", MOE, {}, 2),
        ("llama", {"intermediate_size": 120}, {}, 2),
    ],
)
@pytest.mark.pinned_only
def test_the_aligned_bf16_matmuls_run_in_fp8(
    base, tokenizer, anywhere, caplog, kind, changes, keys, per_block
):
    name = save_model(tiny_model(kind, **changes), tokenizer, "model")
    trainer = make_trainer(
        base
        | FP8
        | {"model.name": name, "train.block_precision": "bf16"}
        | keys
        | {"train.cuda_graphs": False}
    )
    rows = trainer.sampler.rows(1)[:1]
    with Fp8Matmuls() as matmuls:
        trainer.runner.backward(rows)
    assert matmuls.count == 2 * 2 * per_block  # There are two blocks and two passes.
    assert ("multiplied in 16 bits" in caplog.text) == (per_block == 2)
    trainer.train_step(1)
    parity = trainer.checker.check(rows)
    assert not parity.faults(FP8_LIMITS) and 0.98 < parity.grad_cosine < 0.9999
    assert 0 < abs(parity.quantization_loss_delta) < 0.05


def test_the_adapter_loads_on_the_stock_base_where_parity_says_its_loss_is(
    cli, command, base, anywhere
):
    status, out, err = cli("train", *ARGUMENTS, "train.block_precision=bf16", "--json")
    assert status == 0, err
    assert json.loads(out)["choices"]["quantization"] == "fp8"
    assert "loss on the fp8 weights minus" in Path("run/report.html").read_text()
    assert len(series(read_metrics(), "parity/quantization_loss_delta")) == 2
    first, last = series(read_metrics(), "eval/loss")
    on_stock = stock_loss(
        load_adapted(base["model.name"], "run/model"), make_trainer(base).corpus.eval
    )
    assert last < first - 0.1 and on_stock.item() == pytest.approx(last, abs=0.02)
    assert "in fp8" in Path("run/model/README.md").read_text()
    assert command("generate", "run", "--prompt=a", "--max-new-tokens=2")[0] == 0
    assert command("export", "run", "--to=merged", "--merge")[0] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, {"lora.dropout": 0.1, "memory.checkpointing": True}])
def test_it_trains_compiled_and_replayed(base, tokenizer, keys):
    name = save_model(tiny_model("llama"), tokenizer, "model")
    fast = {"train.compile": True, "train.cuda_graphs": True, "train.block_precision": "bf16"}
    trainer = make_trainer(base | FP8 | fast | keys | {"model.name": name})
    trainer.train()
    records = trainer.history.records
    assert all(0.98 < cosine < 0.9999 for cosine in series(records, "parity/grad_cosine"))
    first, last = series(records, "eval/loss")
    assert (last < first - 0.1, trainer.history.failed_checks) == (True, 0)


def test_the_plan_counts_a_byte_a_weight(cli):
    def weight_bytes(*keys):
        report = json.loads(cli("plan", *ARGUMENTS, *keys, "--json")[1])
        return report["estimate_gib"]["weights"] * 2**30

    in_blocks = 2 * (4 * 64 * 64 + 2 * 64 * 128)
    assert weight_bytes("model.quantization=none") - weight_bytes() == 3 * in_blocks


@pytest.mark.parametrize(
    ("key", "fix"), [("lora.rank=0", "lora.rank=16"), ("train.precision=fp32", "precision=bf16")]
)
def test_settings_that_would_run_no_fp8_matmul_are_refused(cli, anywhere, key, fix):
    status, _, err = cli("train", *ARGUMENTS, key)
    assert (status, "model.quantization: fp8" in err, fix in err) == (2, True, True)


def test_a_device_without_fp8_refuses_it(cli, base, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
        patch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
        assert missing_fp8_hardware(torch.device("cuda")).endswith("this is NVIDIA A100")
    assert make_config(base | FP8).limits == FP8_LIMITS
    if DEVICE.type == "cpu":
        status, _, err = cli("train", *ARGUMENTS)
        assert (status, "model.quantization: fp8 needs an Ada or Hopper GPU" in err) == (2, True)
