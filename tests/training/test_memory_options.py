"""Each memory option, tested through whole runs."""

import json
import shutil

import pytest
import torch

from tests.support import (
    COMPILED_FP16,
    MEMORY_OPTIONS,
    assert_as_unbroken,
    assert_same_losses,
    curves,
    flat_gradient,
    load_stock,
    make_trainer,
    relative_error,
    save_model,
    series,
    stock_loss,
    tiny_model,
)


@pytest.mark.parametrize("option", MEMORY_OPTIONS)
def test_a_resumed_run_is_the_unbroken_one(cli, stopped, option):
    keys = (*MEMORY_OPTIONS[option], "train.steps=5", "checkpoint.every=1")
    stopped(3, *keys)
    assert_as_unbroken(cli, *keys)


@pytest.mark.parametrize("key", ["lora.rank=8", "lora.alpha=1", "model.quantization=nf4"])
def test_a_checkpoint_is_not_resumed_with_another_meaning(cli, stopped, key):
    stopped(1, "lora.rank=4")
    status, _, err = cli("train", "lora.rank=4", key, "checkpoint.allow_changes=true")
    assert (status, f"{key.partition('=')[0]} was" in err) == (2, True)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["gpt_neox", "llama", "gpt2"])
def test_bf16_weights_are_exported_as_they_ran(cli, base, tokenizer, tmp_path, kind, precision):
    name = save_model(tiny_model(kind), tokenizer, tmp_path / "base")
    keys = (f"model.name={name}", "train.weight_dtype=bf16", f"train.precision={precision}")
    status, out, err = cli("train", *keys, "--json")
    assert status == 0, err
    summary = json.loads(out)
    assert (summary["parity"]["failed"], summary["parity"]["checks"]) == (0, 2)
    model = load_stock("run/model", dtype="auto")
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    loss = stock_loss(model, make_trainer(base).corpus.eval).item()
    slack = 1e-5 if precision == "fp32" else 0.005
    assert loss == pytest.approx(summary["eval_loss"]["last"], abs=slack)


def test_bf16_weights_get_the_stock_gradient(cli, base):
    assert cli("train", "train.weight_dtype=bf16")[0] == 0
    keys = base | {"model.name": "run/model", "train.weight_dtype": "bf16"}
    trainer, stock = make_trainer(keys), load_stock("run/model")
    rows, ours = trainer.sampler.rows(1), trainer.runner.model.model
    assert {w.dtype for w in ours.parameters() if w.ndim > 1} == {torch.bfloat16}
    stock_loss(stock, rows).backward()
    trainer.runner.backward(rows)
    assert relative_error(flat_gradient(ours), flat_gradient(stock)) < 2**-7


@pytest.mark.parametrize("option", ["bf16", "8bit", "together"])
def test_rounded_training_follows_fp32_adamw(cli, option):
    assert cli("train", "train.steps=12", "output=fp32")[0] == 0
    assert cli("train", "train.steps=12", *MEMORY_OPTIONS[option])[0] == 0
    losses = series(curves(), "eval/loss")
    assert losses == pytest.approx(series(curves("fp32"), "eval/loss"), abs=0.01)
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("option", "strategy"),
    [("lora", "fsdp"), ("qlora", "ddp"), ("offload", "auto"), ("together", "auto")],
)
def test_the_compiled_path_trains_and_resumes_on_a_gpu(cli, stopped, during, option, strategy):
    keys = [*COMPILED_FP16, "attention.backend=xformers", *MEMORY_OPTIONS[option], "lora.dropout=0"]
    parallelism = f"distributed.strategy={strategy}"
    stopped(3, *keys, parallelism, "checkpoint.every=2")
    shutil.rmtree("run/checkpoints/step-3")
    torch.compiler.reset()
    graphs, at_first_step = torch._dynamo.utils.counters["stats"], []
    during(3, lambda _: at_first_step.append(graphs["unique_graphs"]))
    status, out, err = cli("train", *keys, parallelism, "--json")
    assert status == 0, err
    assert at_first_step == [graphs["unique_graphs"]]
    assert json.loads(out)["parity"]["failed"] == 0
    plain = ("train.precision=fp32", "train.block_precision=auto", "train.compile=false")
    assert cli("train", *keys, *plain, "attention.backend=sdpa", "output=plain")[0] == 0
    assert_same_losses("run", "plain")
