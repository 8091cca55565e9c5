import logging

import pytest
import torch

from finetune.memory.allocator import release
from finetune.memory.estimate import MemoryEstimate
from finetune.memory.planner import Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.training import warm_up
from finetune.utils.errors import RunError
from tests.support import DEVICE, make_trainer, save_model, series, tiny_model


def test_the_warm_up_leaves_weights_optimizer_and_random_state_untouched(base, tokenizer, tmp_path):
    folder = save_model(tiny_model(hidden_dropout=0.2), tokenizer, tmp_path / "model")
    keys = base | {"model.name": folder, "train.weight_decay": 0.1, "memory.preallocate": False}
    plain, warmed_up = make_trainer(keys), make_trainer(keys)
    random = torch.get_device_module(DEVICE) if DEVICE.type == "cuda" else torch
    before = random.get_rng_state()
    warm_up.warm_up(warmed_up.runner, warmed_up.checker, warmed_up.corpus)

    assert torch.equal(random.get_rng_state(), before)
    weights = list(warmed_up.runner.model.parameters())
    assert all(map(torch.equal, weights, plain.runner.model.parameters()))
    for weight in weights:
        state = warmed_up.runner.optimizer.state[weight]
        assert len(state) == 3
        assert not any(tensor.any() for tensor in (weight.grad, *state.values()))
    plain.train()
    warmed_up.train()
    losses = [series(trainer.history.records, "train/loss") for trainer in (plain, warmed_up)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


def test_a_run_is_planned_again_if_its_attention_needs_more(base, monkeypatch, caplog):
    base |= {"attention.backend": "eager", "train.micro_batch_size": 3, "parity.every": 0}
    monkeypatch.setattr("finetune.memory.allocator.enforce_limit", lambda *_: None)
    limit = 1.02 * make_trainer(base).plan.estimated_gib
    monkeypatch.setattr("finetune.memory.settings.expected_backend", lambda *_: "blockwise")
    with caplog.at_level(logging.INFO):
        plan = make_trainer(base | {"memory.limit_gib": limit}).plan
    assert "planning again, as eager attention needs more" in caplog.text
    assert plan.checkpointing > 0 and plan.estimated_gib < limit


@pytest.mark.gpu
@pytest.mark.parametrize(("scratch_mib", "passes"), [(0, 1), (512, 2)])
def test_long_rows_warm_up_once_unless_that_leaves_scratch_memory(
    base, monkeypatch, scratch_mib, passes
):
    original, calls = warm_up.warm_up, []

    def with_scratch(*arguments):
        torch.empty(0 if calls else scratch_mib * 2**20, dtype=torch.uint8, device=DEVICE)
        calls.append(original(*arguments))

    release()
    monkeypatch.setattr(warm_up, "warm_up", with_scratch)
    monkeypatch.setattr("finetune.data.batch.LONG_SEQ_LEN", 1)
    allowed = torch.cuda.memory_reserved() + 256 * 2**20
    monkeypatch.setattr(MemoryEstimate, "peak", allowed)
    make_trainer(base | {"train.cuda_graphs": False})
    assert len(calls) == passes
    assert torch.cuda.memory_reserved() < 1.03 * allowed


@pytest.mark.gpu
def test_a_plan_that_runs_out_of_memory_gives_way_to_the_next(base, monkeypatch):
    original = warm_up.warm_up

    def out_of_memory(runner, *rest, **options):
        original(runner, *rest, **options)
        if runner.shape.batch_size > 1:
            torch.empty(2**40, device=DEVICE)

    monkeypatch.setattr(warm_up, "warm_up", out_of_memory)
    trainer = make_trainer(base | {"train.compile": True})
    trainer.train()
    assert (trainer.runner.shape.batch_size, trainer.history.failed_checks) == (1, 0)
    monkeypatch.setattr(Planner, "plans", lambda _: iter([MicroBatchPlan(3, 0)]))
    with pytest.raises(RunError, match="out of memory"):
        make_trainer(base)
