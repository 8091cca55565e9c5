import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from finetune.config.schema import TrainConfig
from finetune.data.batch import IGNORE_INDEX, TILE, BatchShape, Example
from finetune.data.examples import Rows
from finetune.memory import support
from finetune.memory.allocator import release
from finetune.memory.estimate import CUBLAS_WORKSPACE_BYTES
from finetune.memory.planner import GRAPHS_DO_NOT_FIT
from finetune.models.decoder import FusedCausalLM
from finetune.parity.check import ParityChecker
from finetune.training import graph_trial, warm_up
from finetune.training.graph_sizes import scored_sizes
from finetune.utils.device import GIB
from finetune.utils.errors import RunError
from tests.processes import run_ranks, training
from tests.support import (
    COMPILED_FP16,
    DEVICE,
    assert_same_losses,
    make_trainer,
    read_metrics,
    relative_error,
    save_model,
    series,
    tiny_model,
)
from tests.training.replayed import Replayed

ON, OFF = {"train.cuda_graphs": True}, {"train.cuda_graphs": False}


@pytest.fixture
def anywhere(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graph_trial, "CudaGraphs", Replayed)
        monkeypatch.setattr(support, "graphs_obstacle", lambda *_: None)


@pytest.fixture
def timed(monkeypatch):
    """`timed(eager, replayed)` sets the milliseconds that the next trial measures."""
    times, measure = [], graph_trial._milliseconds
    monkeypatch.setattr(
        graph_trial, "_milliseconds", lambda r, rows: measure(r, rows) and times.pop(0)
    )
    return lambda *pair: times.extend(pair)


def metrics(trainer, key):
    return series(trainer.history.records, key)


def rows_with_trained(counts):
    def example(count):
        labels = np.where(np.arange(1024) >= 1024 - count, 1, IGNORE_INDEX).astype(np.int32)
        return Example(np.ones(1024, np.int32), labels)

    return Rows.of([[example(count)] for count in counts])


def test_the_sizes_follow_the_trained_tokens_and_cover_any_micro_batch():
    shape, config = BatchShape(4, 1024, 1024, 1), TrainConfig()
    assert scored_sizes(rows_with_trained([1023] * 9), shape, config) == [4096]
    assert scored_sizes(rows_with_trained([50] * 9), shape, config) == [4096, 256]
    sizes = scored_sizes(rows_with_trained(range(100, 700, 10)), shape, config)
    assert len(sizes) == 4 and sizes[0] == 4096 and 1024 < sizes[-1] < 1600 < sizes[1] < 2800
    assert not any(size % TILE for size in sizes)


def test_replaying_on_static_buffers_changes_no_result(base, anywhere):
    """The loss scale, the normaliser, the rate and the trained tokens all vary between steps."""
    keys = base | {
        "train.block_precision": "fp16",
        "train.precision": "bf16",
        "data.max_length": 512,
    }
    keys |= {"train.batch_size": 2, "train.micro_batch_size": 1}
    plain, replayed = make_trainer(keys | OFF), make_trainer(keys | ON)
    for trainer in (plain, replayed):
        trainer.runner.loss_scale.value = 2.0**20
        trainer.train()
    assert replayed.runner.loss_scale == plain.runner.loss_scale
    assert replayed.runner.loss_scale.value < 2.0**20
    for key in ("train/loss", "train/grad_norm", "eval/loss", "parity/grad_cosine"):
        assert metrics(replayed, key) == pytest.approx(metrics(plain, key), rel=1e-3)
    if DEVICE.type == "cpu":
        replays = set(replayed.runner.graphs.replays)
        assert {name for name, _ in replays} == {"cast", "train", "eval", "norm", "update"}
        assert any(name == "train" and size < 512 for name, size in replays)


def test_auto_keeps_the_faster_and_a_resume_keeps_that_choice(cli, stopped, anywhere, timed):
    for output, times, kept in (("slow", (2.0, 3.0), False), ("fast", (3.0, 2.0), True)):
        timed(*times)
        stopped(2, f"output={output}")
        summary = json.loads(Path(output, "run.json").read_text())["summary"]
        reason = f"the passes take {times[1]} ms with them and {times[0]} ms without"
        assert [summary["choices"][f"cuda_graphs{end}"] for end in ("", "_reason")] == [
            kept,
            reason,
        ]
        choices = json.loads(cli("train", f"output={output}", "--json")[1])["choices"]
        assert choices["cuda_graphs"] is kept and "checkpoint" in choices["cuda_graphs_reason"]
    assert_same_losses("fast", "slow")


TWO_RANKS = """
import gc, sys
from torch.nn.parallel import DistributedDataParallel
from finetune.cli import main
from finetune.memory import support
from finetune.training import graph_trial
from tests.training.replayed import Replayed
class WithoutDDP(Replayed):
    def capture(self, *arguments):
        assert not any(type(part) is DistributedDataParallel for part in gc.get_objects())
        super().capture(*arguments)
graph_trial.CudaGraphs, support.graphs_obstacle = WithoutDDP, lambda *_: None
sys.exit(main(sys.argv[1:]))
"""


def test_two_ranks_average_their_gradients_without_ddp(cli, base):
    """Three rows leave one rank a micro-batch of padding."""
    Path("ranks.py").write_text(TWO_RANKS)
    keys = training(base, "train.cuda_graphs=true", "--json")
    status, out, err = run_ranks(["ranks.py", "train", *keys[1:]])
    assert status == 0, err
    summary = json.loads(out)
    assert (summary["choices"]["strategy"], summary["choices"]["cuda_graphs"]) == ("ddp", True)
    assert summary["parity"]["worst_grad_cosine"] > 0.9999 and not summary["parity"]["failed"]
    assert cli("train", "output=one")[0] == 0
    for key in ("train/loss", "train/grad_norm", "eval/loss"):
        expected = series(read_metrics("one"), key)
        assert series(read_metrics(), key) == pytest.approx(expected, rel=1e-4)


def test_graphs_never_cost_the_parity_check_its_length(base, anywhere, timed, monkeypatch):

    compare = ParityChecker._compare

    def short_of_memory(checker, rows):
        if checker.runner.graphs:
            raise torch.OutOfMemoryError
        return compare(checker, rows)

    def with_a_check(runner, checker, corpus, sizes, reserve_memory, *rest):
        def reserve():
            checker.check(corpus.train[:1])
            reserve_memory()

        return graph_trial.try_cuda_graphs(runner, checker, corpus, sizes, reserve, *rest)

    monkeypatch.setattr(ParityChecker, "_compare", short_of_memory)
    monkeypatch.setattr(warm_up, "try_cuda_graphs", with_a_check)  # A CPU preallocates nothing.
    timed(3.0, 2.0)
    trainer = make_trainer(base)
    assert (trainer.plan.cuda_graphs, trainer.plan.cuda_graphs_reason) == (
        False,
        GRAPHS_DO_NOT_FIT,
    )
    assert trainer.checker.max_seqlen == trainer.runner.shape.max_seqlen


def test_a_fault_of_the_replay_alone_fails_parity_and_is_named(cli, anywhere, monkeypatch):
    kind = graph_trial.CudaGraphs
    replay = kind.replay
    monkeypatch.setattr(kind, "replay", lambda *args: [replay(*args) for _ in range(2)])
    status, out, _ = cli("parity", "train.cuda_graphs=true", "--tokens=100")
    assert (status, "Culprit: graphs. Set train.cuda_graphs=false" in out) == (3, True)


@pytest.mark.parametrize(
    ("key", "reason"),
    [("distributed.strategy=fsdp", "fsdp"), ("memory.offload=all", "memory.offload")],
)
def test_what_a_graph_cannot_hold_is_refused_by_name_and_passed_over_by_auto(cli, key, reason):
    status, _, err = cli("plan", key, "train.cuda_graphs=true")
    assert (status, f"train.cuda_graphs: they cannot be used, as {reason}" in err) == (2, True)
    report = json.loads(cli("plan", key, "--json")[1])
    assert report["cuda_graphs_reason"].startswith(reason)
    assert report["estimate_gib"]["cuda_graphs"] == 0


def test_the_plan_adds_the_checks_memory_to_the_graphs_where_that_fits(cli):
    def plan(*keys):
        return json.loads(
            cli("plan", "train.micro_batch_size=3", "memory.checkpointing=0", *keys, "--json")[1]
        )

    eager, roomy = plan("train.cuda_graphs=false"), plan()
    sizes = roomy["estimate_gib"]
    parts = ("weights", "gradients", "optimizer", "activations", "parity")
    assert sizes["peak"] > sum(sizes[part] for part in parts) > eager["estimate_gib"]["peak"]
    tight = f"memory.limit_gib={eager['needed_gib'] + 0.02}"
    assert (plan(tight)["fits"], plan(tight)["estimate_gib"]["cuda_graphs"]) == (True, 0)
    demanded = plan(tight, "train.cuda_graphs=true")
    assert (
        not demanded["fits"]
        and demanded["suggestions"][0]["settings"]["train.cuda_graphs"] == "auto"
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cpu_refuses_them(cli):
    status, _, err = cli("train", "train.cuda_graphs=true")
    assert (status, "train.cuda_graphs: they cannot be used, as there is no GPU" in err) == (
        2,
        True,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "changes", "keys"),
    [
        ("gpt_neox", {}, {"train.precision": "fp16", "attention.backend": "cudnn"}),
        ("gpt_neox", {"hidden_dropout": 0.2}, {"memory.checkpointing": True}),
        ("llama", {}, {"lora.rank": 4, "lora.dropout": 0.2, "model.quantization": "nf4"}),
        ("llama", {}, {"train.weight_dtype": "bf16", "attention.backend": "flex"}),
        ("olmo2", {}, {"attention.backend": "xformers", "memory.offload": "optimizer"}),
        ("mixtral", {"num_key_value_heads": 1, "output_router_logits": True}, {}),
    ],
)
def test_a_replayed_run_follows_a_launched_one_without_the_driver(
    base, tokenizer, kind, changes, keys
):
    model = tiny_model(kind, **changes)
    for path, weight in model.named_parameters():
        if path.endswith(".gate.weight"):  # A near-tie for second place then moves no loss.
            weight.data *= 5
    name = save_model(model, tokenizer, "model")
    fast = {"train.precision": "bf16", "train.compile": True, "attention.backend": "flash"}
    steps = {"train.steps": 5, "train.batch_size": 3, "train.micro_batch_size": 2, "eval.every": 2}
    keys = base | fast | steps | keys | {"model.name": name, "data.max_length": 512}
    launched, replayed = make_trainer(keys | OFF), make_trainer(keys | ON)
    calls = []
    replayed.runner.model.register_forward_pre_hook(lambda *_: calls.append(1))
    launched.train()
    replayed.train()
    assert not calls  # Training, evaluation and the checks were all replays.
    assert (replayed.plan.cuda_graphs, replayed.history.failed_checks) == (True, 0)
    assert metrics(replayed, "memory/driver_allocations")[-1] == 0
    for key in ("train/loss", "eval/loss"):  # Other dropout masks would move these by far more.
        assert metrics(replayed, key) == pytest.approx(metrics(launched, key), abs=0.003)
    weights = (
        torch.cat([w.flatten() for w in t.runner.weights.values()]) for t in (launched, replayed)
    )
    assert relative_error(*weights) < 0.02


@pytest.mark.gpu
def test_the_memory_that_a_replay_uses_counts_as_allocated(base):
    def allocated_gib(keys):
        release()
        trainer = make_trainer(base | keys | {"parity.every": 0, "train.batch_size": 8})
        trainer.train()
        return metrics(trainer, "memory/allocated_gib")[-1]

    launched, replayed = allocated_gib(OFF), allocated_gib(ON)
    assert 0.95 * launched <= replayed <= 1.05 * (launched + CUBLAS_WORKSPACE_BYTES / GIB)


@pytest.mark.gpu
def test_a_replayed_step_that_is_not_finite_is_skipped(base):
    trainer = make_trainer(base | ON)
    first, *_, last = trainer.runner.weights.values()
    before, value = first.detach().clone(), last.data[0, 0].item()
    last.data[0, 0] = math.nan
    assert not trainer.runner.step(trainer.sampler.rows(1), 0.1).taken
    last.data[0, 0] = value
    assert trainer.runner.step(trainer.sampler.rows(1), 0.0).taken and torch.equal(first, before)
    assert trainer.runner.step(trainer.sampler.rows(1), 0.1).taken and not torch.equal(
        first, before
    )


@pytest.mark.gpu
def test_a_replayed_run_with_dropout_resumes(cli, base, tokenizer, stopped):
    base["model.name"] = save_model(tiny_model(hidden_dropout=0.2), tokenizer, "dropout")
    keys = *COMPILED_FP16, "train.cuda_graphs=true", "memory.checkpointing=true"
    stopped(3, *keys)
    assert cli("train", *keys)[0] == cli("train", *keys, "output=unbroken")[0] == 0
    assert_same_losses("run", "unbroken")
    assert min(series(read_metrics(), "parity/grad_cosine")) > 0.999


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda _: torch.cuda.synchronize()])
def test_after_a_failed_capture_auto_goes_on_without(base, tokenizer, monkeypatch, caplog, wait):
    """PyTorch refuses the first kind of wait, and the second makes CUDA invalidate the capture."""
    hidden_states = FusedCausalLM.hidden_states

    def waiting(model, batch):
        hidden = hidden_states(model, batch)
        wait(hidden)
        return hidden

    monkeypatch.setattr(FusedCausalLM, "hidden_states", waiting)
    keys = base | {"model.name": save_model(tiny_model(hidden_dropout=0.2), tokenizer, "model")}
    trainer, plain = make_trainer(keys), make_trainer(keys | OFF)
    assert not trainer.plan.cuda_graphs and "the capture failed" in caplog.text
    trainer.train()
    plain.train()
    assert metrics(trainer, "train/loss") == pytest.approx(metrics(plain, "train/loss"), abs=1e-4)
    with pytest.raises(RunError, match="cuda_graphs: the capture failed"):
        make_trainer(keys | ON)
