import pytest
import torch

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
