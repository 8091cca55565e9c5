import math

import pytest
import torch

from finetune.config.schema import TrainConfig
from finetune.optim.adamw import learning_rate
from finetune.utils.errors import RunError
from tests.support import (
    PYTHIA,
    load_stock,
    make_trainer,
    relative_error,
    series,
    spoil_gradients,
    stock_loss,
)


def plain_loop(name, steps, rates, weight_decay=0.0):
    """Return the losses and gradient norms of a textbook loop over the stock model."""
    model = load_stock(name)
    groups = [
        {
            "params": [w for w in model.parameters() if (w.ndim > 1) == decays],
            "weight_decay": weight_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups)
    losses, norms = [], []
    for rows, rate in zip(steps, rates, strict=True):
        loss = stock_loss(model, rows)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def test_real_pythia_follows_a_plain_loop_for_any_micro_batch(base):
    keys = base | {
        "model.name": PYTHIA,
        "data.max_length": 160,
        "train.steps": 5,
        "train.lr": 1e-4,
        "train.warmup_steps": 2,
        "train.schedule": "linear",
        "train.weight_decay": 0.1,
        "parity.every": 0,
        "data.eval_fraction": 0,
    }
    trainers = [make_trainer(keys | {"train.micro_batch_size": size}) for size in (1, 2, 3)]
    steps = [trainers[0].sampler.rows(step) for step in range(1, 6)]
    losses, norms = plain_loop(PYTHIA, steps, [0.5e-4, 1e-4, 1e-4, 2e-4 / 3, 1e-4 / 3], 0.1)
    assert losses[-1] < losses[0] - 0.5
    for trainer in trainers:
        trainer.train()
        assert series(trainer.history.records, "train/loss") == pytest.approx(losses, abs=1e-3)
        assert series(trainer.history.records, "train/grad_norm") == pytest.approx(norms, rel=0.01)


@pytest.mark.parametrize("micro_batch_size", [1, 3])
def test_evaluation_counts_each_token_once(base, micro_batch_size):
    trainer = make_trainer(
        base | {"train.micro_batch_size": micro_batch_size, "data.packing": False}
    )
    metrics = trainer.runner.evaluate(trainer.corpus.eval)
    expected = stock_loss(load_stock(base["model.name"]), trainer.corpus.eval).item()
    assert metrics["eval/loss"] == pytest.approx(expected, abs=1e-5)
    assert metrics["eval/perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


def test_bf16_loses_no_small_update(base):
    def movement(precision):
        trainer = make_trainer(base | {"train.precision": precision, "train.lr": 1e-6})
        weight = trainer.runner.model.model.gpt_neox.layers[0].mlp.dense_h_to_4h.weight
        before = weight.detach().clone()
        trainer.train()
        return weight.detach() - before

    half, full = movement("bf16"), movement("fp32")
    assert (half != 0).float().mean() > 0.99
    assert relative_error(half, full) < 0.15  # bf16 weights would not move, which gives 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys",
    [
        {"train.precision": "fp16"},
        {"train.block_precision": "fp16-attention"},
        {"memory.checkpointing": True},
        {"train.precision": "fp32"},
    ],
)
def test_the_compiled_gpu_path_follows_a_plain_loop(base, keys):
    fast = {"train.precision": "auto", "train.compile": "auto", "attention.backend": "xformers"}
    trainer = make_trainer(base | fast | keys | {"train.schedule": "constant"})
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    losses, norms = plain_loop(base["model.name"], map(trainer.sampler.rows, (1, 2, 3)), [1e-3] * 3)
    assert series(trainer.history.records, "train/loss") == pytest.approx(losses, abs=0.01)
    assert series(trainer.history.records, "train/grad_norm") == pytest.approx(norms, rel=0.02)
    assert trainer.history.failed_checks == 0


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_the_schedule_warms_up_and_wastes_no_step(schedule, expected):
    config = TrainConfig(lr=1, warmup_steps=2, schedule=schedule)
    assert [learning_rate(step, 5, config) for step in range(1, 6)] == pytest.approx(expected)


def test_evaluation_and_parity_come_first_last_and_at_their_intervals(base):
    trainer = make_trainer(base | {"train.steps": 5, "eval.every": 2, "parity.every": 3})
    trainer.train()
    records = trainer.history.records
    assert [r["step"] for r in records if "eval/loss" in r] == [0, 2, 4, 5]
    assert [r["step"] for r in records if "parity/loss" in r] == [1, 3, 5]


def test_a_step_that_is_not_finite_is_skipped_and_many_end_the_run(base, caplog):
    trainer = make_trainer(base | {"train.steps": 40, "parity.every": 0})
    weight = next(trainer.runner.model.parameters())
    before = weight.detach().clone()
    hook = spoil_gradients(trainer)
    with pytest.raises(RunError, match="step 12: the run has diverged"):
        trainer.train()
    assert "step 1 skipped" in caplog.text
    assert torch.equal(weight, before)
    hook.remove()
    assert math.isfinite(trainer.train_step(13)["train/grad_norm"])
    assert not torch.equal(weight, before)


@pytest.mark.gpu
def test_the_host_waits_for_the_gpu_once_a_step(base):
    trainer = make_trainer(base | {"train.precision": "bf16", "train.micro_batch_size": 1})
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as caught:
            trainer.runner.step(trainer.sampler.rows(1), 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1


def test_every_micro_batch_arrives_in_the_same_buffer(base):
    trainer, inputs = make_trainer(base), []
    trainer.runner.model.register_forward_pre_hook(
        lambda _, arguments: inputs.append(arguments[0].input_ids)
    )
    trainer.train()
    assert len(inputs) > 3
    assert len({input_ids.data_ptr() for input_ids in inputs}) == 1
