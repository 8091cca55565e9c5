import pytest

from finetune.optim.loss_scale import STEPS_TO_GROW, LossScale
from tests.support import make_trainer, series, spoil_gradients

FP16_BLOCKS = {"train.precision": "bf16", "train.block_precision": "fp16", "parity.every": 1}


def test_an_overflow_repeats_the_step_and_loses_none(base, caplog):
    plain, overflowing = make_trainer(base | FP16_BLOCKS), make_trainer(base | FP16_BLOCKS)
    overflowing.runner.loss_scale.value = 2.0**20
    plain.train()
    with caplog.at_level("INFO"):
        overflowing.train()
    assert "the step was repeated" in caplog.text
    assert 1 < overflowing.runner.loss_scale.value < 2.0**20
    assert (overflowing.history.skipped_steps, overflowing.history.failed_checks) == (0, 0)
    for key in ("train/loss", "train/grad_norm"):
        ours, expected = (series(t.history.records, key) for t in (overflowing, plain))
        assert ours == pytest.approx(expected, rel=2e-3)


def test_a_step_that_overflows_at_every_scale_is_skipped_and_keeps_the_scale(base):
    trainer = make_trainer(base | FP16_BLOCKS)
    spoil_gradients(trainer)
    trainer.train_step(1)
    assert (trainer.history.skipped_steps, trainer.runner.loss_scale) == (1, LossScale())


def test_the_scale_grows_back():
    scale = LossScale()
    scale.accept(0.25)
    for _ in range(STEPS_TO_GROW):
        assert scale.value == 0.25
        scale.accept(scale.value)
    assert scale.value == 0.5
