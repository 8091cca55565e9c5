"""Memory planning through the commands: `finetune plan`, a limit, and a run that cannot fit."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from finetune.artifacts.checkpoint.tensors import state_bytes
from finetune.memory import fit
from finetune.optim.adamw import ensure_state
from finetune.training import inputs
from tests.support import (
    MEMORY_OPTIONS,
    PYTHIA,
    curves,
    make_config,
    make_trainer,
    read_metrics,
    save_model,
    series,
    snapshot,
    tiny_model,
)

GIB = 2**30


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(
        "finetune.models.load.load_model", lambda *_: pytest.fail("the weights were loaded")
    )


def test_plan_needs_only_the_models_config(cli, tiny):
    Path("bare").mkdir()
    shutil.copy(tiny / "config.json", "bare")
    keys = ("model.name=bare", "data.train=absent.jsonl", "memory.limit_gib=2")
    status, out, err = cli("plan", *keys, "--json")
    report = json.loads(out)
    assert (status, report["fits"], report["memory_gib"]) == (0, True, 2), err
    assert report["estimate_gib"]["weights"] * GIB == 4 * report["weights"]
    text = cli("plan", *keys)[1]
    assert all(
        f"  {part} " in text for part in ("weights", "gradients", "optimizer", "activations")
    )
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["plan", "train"])
def test_a_config_that_makes_no_model_is_bad_input(cli, tiny, name):
    shutil.copytree(tiny, "odd")
    settings = json.loads((tiny / "config.json").read_text()) | {"hidden_act": "none such"}
    Path("odd/config.json").write_text(json.dumps(settings))
    status, _, err = cli(name, "model.name=odd")
    assert (status, "model.name: cannot load the config of 'odd'" in err) == (2, True)


def test_plan_says_what_would_fit_and_exits_1(cli):
    keys = (f"model.name={PYTHIA}", "memory.limit_gib=0.3", "memory.offload=none")
    status, out, _ = cli("plan", *keys, "--json")
    report = json.loads(out)
    assert (status, report["fits"]) == (1, False)
    assert report["needed_gib"] > 0.3
    settings = [f"{key}={value}" for key, value in report["suggestions"][0]["settings"].items()]
    assert " ".join(settings) in cli("plan", *keys)[1]
    assert cli("plan", *keys, *settings)[0] == 0


@pytest.mark.parametrize("option", ["none", *MEMORY_OPTIONS])
def test_estimated_weights_gradients_and_optimizer_state_match_a_real_run(base, option):
    settings = dict(key.split("=") for key in MEMORY_OPTIONS.get(option, ()))
    planner = inputs.load_inputs(make_config(base | settings)).plan()
    runner = make_trainer(base | settings).runner
    ensure_state(runner.optimizer)
    estimate = planner.estimate(planner.smallest)
    assert estimate.weights == sum(weight.nbytes for weight in runner.model.parameters())
    assert estimate.gradients == sum(grad.nbytes for grad in runner.gradients().values())
    # Rows this short have more 8-bit scales per weight than a real model's.
    assert planner.estimator.checkpoint_bytes == pytest.approx(state_bytes(runner), rel=0.03)


@pytest.mark.parametrize("name", ["train", "parity"])
def test_a_run_that_cannot_fit_says_so_before_it_loads_weights(cli, no_weights, name):
    status, out, err = cli(name, f"model.name={PYTHIA}", "memory.limit_gib=0.25")
    assert (status, out, snapshot()) == (1, "", {})
    needed = re.search(r"needs at least ([\d.]+) GiB, and memory.limit_gib is 0.25\.", err)
    assert float(needed[1]) > 0.25
    assert re.search(r"These settings would fit:(\n  .*)*\n  lora.rank=16 ", err)


def test_memory_that_a_live_run_holds_is_not_taken_for_a_small_gpu(cli, monkeypatch):
    monkeypatch.setattr(fit, "_min_available_bytes", lambda _: 1000)
    Path("run").mkdir()
    with FileLock("run/.lock"):
        status, _, err = cli("train")
    assert (status, "is in use by another run" in err) == (2, True)
    assert "the GPU has 0.00 GiB free" in cli("train")[2]


def test_a_limit_changes_the_plan_and_not_the_result(cli, monkeypatch):
    # A GPU's pools grow in blocks that are larger than this model.
    monkeypatch.setattr("finetune.memory.allocator.enforce_limit", lambda *_: None)
    keys = ("train.micro_batch_size=3", "parity.every=0")
    free = json.loads(cli("train", *keys, "output=free", "--json")[1])["choices"]
    limit = 1.02 * free["estimated_gib"]
    status, out, err = cli("train", *keys, f"memory.limit_gib={limit}", "--json")
    assert status == 0, err
    assert json.loads(out)["choices"]["checkpointing"] > free["checkpointing"] == 0
    losses = [series(curves(folder), "train/loss") for folder in ("run", "free")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_offloading_is_refused_when_the_host_lacks_the_memory(cli, no_weights, monkeypatch):
    monkeypatch.setattr(fit, "free_host_bytes", lambda: 1000)
    status, _, err = cli("train", "memory.offload=optimizer")
    assert (status, "memory.offload: it needs" in err) == (1, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.quantization=nf4"], "model.quantization: .* Set lora.rank=16"),
        (["lora.rank=4", "lora.targets=q_proj"], "lora.targets: .*q_proj.* query_key_value, dense"),
        (["lora.rank=4", "lora.also_train=wte"], "lora.also_train: .*wte.* embed_in, .*lm_head"),
        (["lora.rank=4", "lora.also_train=layers"], "lora.also_train: .* no layer .*layers"),
        (["lora.rank=4", "lora.also_train=[mlp, attention]"], "lora.also_train: .* no layer for"),
        (
            ["lora.rank=4", "lora.targets=dense", "lora.also_train=attention"],
            "lora.also_train: .*dense.* only one",
        ),
        (["lora.also_train=lm_head"], "lora.also_train: .* Set lora.rank=16"),
        (["memory.checkpointing=3"], "memory.checkpointing: the model has 2 blocks"),
        (["memory.offload=activations", "memory.checkpointing=false"], "memory.offload: "),
        (["memory.limit_gib=0"], "memory.limit_gib cannot be"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(cli, no_weights, keys, message):
    status, _, err = cli("train", *keys)
    assert (status, bool(re.search(message, err))) == (2, True), err


@pytest.mark.parametrize("key", ["lora.rank=4", "train.weight_dtype=bf16"])
def test_a_model_that_may_read_any_matrix_itself_keeps_them_in_fp32(
    cli, tokenizer, monkeypatch, key
):
    """If a recurrent model cannot be traced on a CPU, none of its layers counts as plain."""
    monkeypatch.setattr("finetune.models.weight_uses._found", {})
    monkeypatch.setattr("finetune.models.weight_uses._trace", lambda _: 1 / 0)
    save_model(tiny_model("mamba"), tokenizer, Path("mamba"))
    status, _, err = cli("train", "model.name=mamba", key)
    assert (status, "has no plain" in err) == (2, True)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [[], MEMORY_OPTIONS["qlora"], MEMORY_OPTIONS["together"]])
def test_the_allocator_holds_a_run_to_its_limit(cli, keys):
    Path("long.txt").write_text(" ".join(map(str, range(30000))))
    real = (f"model.name={PYTHIA}", "data.train=long.txt", "data.max_length=2048", "train.lr=1e-5")
    large = ("train.precision=bf16", "train.batch_size=8", "attention.backend=xformers")
    torch.cuda.empty_cache()
    status, _, err = cli("train", *real, *large, *keys, "memory.limit_gib=1.5")
    assert status == 0, err
    assert series(read_metrics(), "memory/reserved_gib")[-1] <= 1.5
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
