"""DDP and FSDP2 in this process, as a group of one."""

import json
import shutil

import pytest
import torch

from finetune.config import load_config
from finetune.data.batch import collate
from tests.support import (
    COMPILED_FP16,
    PYTHIA,
    ROOT,
    assert_same_losses,
    curves,
    make_trainer,
)


def test_a_group_of_one_passes_its_first_check(base):
    trainer = make_trainer(base | {"distributed.strategy": "ddp", "memory.preallocate": False})
    assert trainer.checker.check(trainer.sampler.rows(1)).worst_layer_error < 1e-3


def test_the_launchers_fsdp_flag_is_obeyed(base, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert make_trainer(base).runner.strategy.name == "fsdp"


@pytest.mark.parametrize("name", ["pythia-6.9b", "neox-20b"])
def test_the_configs_for_eight_gpus_shard_and_split_evenly(name):
    config = load_config(str(ROOT / "configs" / f"{name}.yaml"))
    assert (config.distributed.strategy, config.train.batch_size % 8) == ("fsdp", 0)


def saved_weight_copies(base, keys):
    """Return the half-precision tensors of a weight's shape that are saved for backward."""
    trainer, saved = make_trainer(base | {"train.precision": "bf16", "parity.every": 0} | keys), []
    runner = trainer.runner
    shapes = {tuple(sorted(w.shape)) for w in runner.weights.values() if w.ndim > 1}
    batch = collate(trainer.sampler.rows(1)[:1], runner.shape, runner.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        runner.model(batch, runner.objective.loss)
    saved = [t for t in saved if t.untyped_storage().nbytes()]  # FSDP frees what it has gathered.
    return [t for t in saved if t.element_size() == 2 and tuple(sorted(t.shape)) in shapes]


@pytest.mark.parametrize("compiled", [False, True, pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_sharded_model_saves_no_unsharded_copy_in_half_precision(base, compiled, request):
    if compiled is True:  # The partitioner decides what is saved.
        request.getfixturevalue("no_kernels")
    if not compiled:
        assert len(saved_weight_copies(base, {})) >= 8  # Without FSDP, the search finds them.
    keys = {"distributed.strategy": "fsdp", "train.compile": compiled}
    assert not saved_weight_copies(base, keys)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "changes"),
    [("ddp", []), ("fsdp", []), ("fsdp", ["memory.checkpointing=true", "attention.backend=flex"])],
)
def test_the_compiled_path_trains_resumes_and_exports_on_a_gpu(
    cli, stopped, during, strategy, changes
):
    keys = [*COMPILED_FP16, "attention.backend=xformers", "train.micro_batch_size=2", *changes]
    strategy_key = f"distributed.strategy={strategy}"
    stopped(3, *keys, strategy_key, "checkpoint.every=2")
    shutil.rmtree("run/checkpoints/step-3")
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    before, at_first_step = graphs["unique_graphs"], []
    during(3, lambda _: at_first_step.append(graphs["unique_graphs"]))
    status, out, err = cli("train", *keys, strategy_key, "--json")
    assert status == 0, err
    # A recomputed block's halves each have a forward, a recomputing and an evaluating graph, and
    # the attention trial compiles flex.
    assert before < at_first_step[0] == graphs["unique_graphs"] <= before + 7
    assert json.loads(out)["parity"]["failed"] == 0
    assert cli("train", *keys, "output=one")[0] == 0
    assert_same_losses("run", "one")
    assert cli("train", *keys, "model.name=run/model", "output=next")[0] == 0
    assert curves("next")[0]["eval/loss"] == pytest.approx(curves()[-1]["eval/loss"], abs=0.005)


@pytest.mark.gpu
def test_sharded_real_pythia_keeps_parity_at_every_step(cli):
    keys = [f"model.name={PYTHIA}", "train.lr=1e-4", "train.precision=auto", "train.compile=auto"]
    keys += ["attention.backend=xformers", "distributed.strategy=fsdp", "parity.every=1"]
    parity = json.loads(cli("train", *keys, "memory.checkpointing=true", "--json")[1])["parity"]
    assert (parity["checks"], parity["failed"]) == (3, 0)
