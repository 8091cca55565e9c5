import math

import pytest
import torch

from finetune.config.schema import ParityConfig
from finetune.parity import Parity, check_parity
from tests.support import (
    PYTHIA,
    flat_gradient,
    load_stock,
    make_trainer,
    save_model,
    series,
    stock_loss,
    tiny_model,
)


def leak(model):
    model.backend.layout = lambda positions: None


def wrong_rotary_base(model):
    model.model.gpt_neox.rotary_emb.inv_freq.sqrt_()


def wrong_backward(model):
    attend = model.backend.attend
    model.backend.attend = lambda query, key, *rest: attend(query, 2 * key.detach() - key, *rest)


def check(trainer):
    return check_parity(trainer.engine, trainer.reference, trainer.sampler.rows(1))


@pytest.mark.parametrize("plant", [leak, wrong_rotary_base, wrong_backward])
def test_a_planted_fault_fails_the_check(base, plant):
    trainer = make_trainer(base | {"model.name": PYTHIA})
    assert check(trainer).faults(ParityConfig()) == []
    plant(trainer.engine.model)
    assert "cosine" in " ".join(check(trainer).faults(ParityConfig()))


def test_the_figures_are_those_of_a_separately_loaded_stock_model(base):
    trainer = make_trainer(base)
    leak(trainer.engine.model)
    parity = check(trainer)
    rows, stock = trainer.sampler.rows(1), load_stock(base["model.name"])
    loss, reference_loss = trainer.engine.backward(rows), stock_loss(stock, rows)
    reference_loss.backward()
    ours, theirs = (flat_gradient(model).double() for model in (trainer.engine.model.model, stock))
    cosine, ratio = torch.cosine_similarity(ours, theirs, 0), ours.norm() / theirs.norm()
    expected = (loss, reference_loss, loss - reference_loss, cosine, ratio)
    assert list(parity) == pytest.approx([value.item() for value in expected], abs=1e-4)


def test_the_check_follows_the_weights_and_does_not_change_the_run(base, tokenizer, tmp_path):
    model = tiny_model(hidden_dropout=0.2, attention_dropout=0.2)
    keys = base | {"model.name": save_model(model, tokenizer, tmp_path / "m"), "train.lr": 0.01}
    checked, unchecked = (make_trainer(keys | {"parity.every": every}) for every in (1, 0))
    checked.train()
    unchecked.train()
    deltas = series(checked.history.records, "parity/loss_delta")
    assert deltas == pytest.approx([0, 0, 0], abs=1e-5)
    assert series(unchecked.history.records, "parity/loss") == []
    # GPU kernels add in no fixed order; on a CPU the runs agree bit for bit.
    slack = 1e-5 if torch.cuda.is_available() else 0
    losses = [series(trainer.history.records, "train/loss") for trainer in (checked, unchecked)]
    assert losses[0] == pytest.approx(losses[1], rel=0, abs=slack)


def test_nan_fails_every_limit():
    assert len(Parity(*[math.nan] * 5).faults(ParityConfig())) == 3
