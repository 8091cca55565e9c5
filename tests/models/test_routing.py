"""The load-balancing loss, and the parity check of a mixture of experts' routing."""

import json

import pytest
import torch

from finetune.data.batch import count_trained_tokens
from tests.models.families import family_model
from tests.support import load_stock, make_trainer, read_metrics, save_model, stock_loss


@pytest.fixture
def keys_for(base, tokenizer):
    def keys(name="qwen3-moe", **changes):
        model = family_model(name, **changes)
        return base | {"model.name": save_model(model, tokenizer, "model")}

    return keys


@pytest.mark.parametrize("keys", [{}, {"train.micro_batch_size": 3}])
def test_the_logged_aux_loss_is_each_example_s_own_without_padding(keys_for, keys):
    trainer = make_trainer(keys_for() | keys)
    rows, stock = trainer.sampler.rows(1), load_stock("model")
    expected = sum(
        stock(torch.tensor(example.input_ids, device=stock.device).long()[None]).aux_loss.item()
        * count_trained_tokens([[example]])
        for row in rows
        for example in row
    ) / count_trained_tokens(rows)
    metrics = trainer.train_step(1)
    assert metrics["train/aux_loss"] == pytest.approx(expected, rel=1e-5)
    assert metrics["train/loss"] == pytest.approx(stock_loss(stock, rows).item(), abs=1e-5)


def test_a_config_that_does_not_ask_for_the_aux_loss_gets_none(keys_for):
    assert "train/aux_loss" not in make_trainer(keys_for("mixtral")).train_step(1)


def test_recomputing_keeps_no_router_logits_alive(keys_for):
    trainer = make_trainer(keys_for() | {"memory.checkpointing": True})
    trainer.train_step(1)
    assert trainer.runner.model.blocks[0].mlp.gate.recorder.tensor is None


def test_a_run_logs_its_routing_and_exports_the_config_as_it_was(keys_for, cli):
    keys_for()
    assert cli("train", "model.name=model", "train.steps=1")[0] == 0
    record = read_metrics()[-1]
    assert record["parity/routing_errors"] == 0 < record["train/aux_loss"]
    assert load_stock("run/model").config.output_router_logits
    status, out, _ = cli("parity", "model.name=model", "--tokens=64", "--json")
    assert (status, json.loads(out)["routing_errors"]) == (0, 0)


def check(trainer):
    parity = trainer.checker.check(trainer.sampler.rows(1))
    return parity, parity.faults(trainer.config.limits)


@pytest.mark.pinned_only
def test_near_ties_pass_and_would_otherwise_look_like_an_error(keys_for, monkeypatch):
    half = {"train.precision": "bf16", "train.block_precision": "bf16"}
    trainer = make_trainer(keys_for("mixtral", num_local_experts=16) | half)
    parity, faults = check(trainer)
    assert parity.routing_ties > 0 and parity.routing_errors == 0 and not faults
    monkeypatch.setattr("finetune.parity.routing.MAX_TIE_GAP", {torch.bfloat16: 0})
    assert check(trainer)[0].worst_layer_error > 2 * parity.worst_layer_error


@pytest.mark.parametrize(
    ("misroute", "fault"),
    [
        (lambda logits: logits.roll(1, -1), "go to the wrong experts"),
        (lambda logits: logits.masked_fill(logits == logits.topk(2).values[:, 1:], -99), "experts"),
    ],
    ids=["shuffled", "next best"],
)
def test_a_router_that_chooses_wrongly_fails(keys_for, misroute, fault):
    trainer = make_trainer(keys_for("mixtral", num_local_experts=16) | {"train.precision": "bf16"})
    router = trainer.runner.model.blocks[1].mlp.gate

    def forward(hidden):
        values, chosen = misroute(logits := hidden @ router.weight.T).topk(2)
        return logits, values.softmax(-1), chosen

    router.forward = forward
    assert any(fault in each for each in check(trainer)[1])
