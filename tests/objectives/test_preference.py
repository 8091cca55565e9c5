"""DPO, SimPO, ORPO and KTO, against the papers' formulas on stock models with whole logits."""

import json
import math
import signal
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from finetune.data.batch import Example, examples_of, prompt_length
from finetune.memory import support
from finetune.models.lm_head import ChunkedLMHead
from finetune.parity.check import truncate_left
from finetune.training import graph_trial
from finetune.training.reference_pass import score_reference
from finetune.training.step import StepRunner
from tests.models.families import family_model
from tests.processes import run_ranks, training
from tests.support import (
    DEVICE,
    PYTHIA,
    SAMPLE,
    assert_as_unbroken,
    curves,
    flat_gradient,
    load_adapted,
    load_stock,
    make_trainer,
    read_metrics,
    read_page,
    relative_error,
    save_model,
    series,
    stock_loss,
    tiny_model,
)
from tests.training.replayed import Replayed

OBJECTIVES = ["dpo", "simpo", "orpo", "kto"]
LN_2 = math.log(2)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Orders whose rejected answer is another order's, and no JSON."""
    records = list(map(json.loads, SAMPLE.read_text().splitlines()[:17]))
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    with path.open("w") as file:
        for record, other in pairwise(records):
            wrong = other["completion"].replace("{", "(")
            sides = {"chosen": record["completion"], "rejected": wrong}
            print(json.dumps({"prompt": record["prompt"], **sides}), file=file)
    return path


@pytest.fixture
def base(base, pairs):
    return base | {"data.train": pairs, "train.objective": "dpo", "data.max_length": 320}


def log_prob(model, example):
    return -stock_loss(model, [[example]]) * (example.labels[1:] != -100).sum()


def mismatch(example, other):
    prompt, answer = prompt_length(example), prompt_length(other)
    return Example(
        *(
            np.concatenate([a[:prompt], b[answer:]])
            for a, b in zip(example[:2], other, strict=False)
        )
    )


def loss_by_the_paper(objective, model, reference, examples):
    def ratios(examples):
        return torch.stack([log_prob(model, e) - log_prob(reference, e).item() for e in examples])

    if objective == "kto":
        others = list(map(mismatch, examples, examples[-1:] + examples[:-1]))
        point = ratios(others).mean().detach().clamp(min=0)
        values = [
            2 * (1 - (0.1 * (ratio - point)).sigmoid())
            if example.desirable
            else 1 - (0.1 * (point - ratio)).sigmoid()
            for example, ratio in zip(examples, ratios(examples), strict=True)
        ]
        assert point > 0
        return torch.stack(values).mean()
    if objective == "dpo":
        return -logsigmoid(0.1 * (ratios(examples[::2]) - ratios(examples[1::2]))).mean()
    chosen, rejected = torch.stack([-stock_loss(model, [[e]]) for e in examples]).view(-1, 2).T
    if objective == "simpo":
        return -logsigmoid(2 * (chosen - rejected) - 0.5).mean()
    odds = [side.exp() / (1 - side.exp()) for side in (chosen, rejected)]
    return (-chosen - 0.1 * logsigmoid((odds[0] / odds[1]).log())).mean()


@pytest.mark.parametrize("shares", [False, True], ids=["rows", "trees"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_loss_and_gradient_are_the_paper_s(base, tokenizer, objective, shares):
    name = save_model(tiny_model("llama"), tokenizer, "model")
    keys = {"model.name": name, "train.objective": objective, "data.share_prefixes": shares}
    trainer = make_trainer(base | keys | {"preference.desirable_weight": 1 + (objective == "kto")})
    runner, rows, model = trainer.runner, trainer.sampler.rows(1), load_stock(name)
    score_reference(runner, trainer.corpus, trainer.sampler)
    stock_loss(model, rows).backward()  # A step of SFT moves the model from its reference.
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.02 * weight.grad
    model.zero_grad()
    runner.model.model.load_state_dict(model.state_dict())

    expected = loss_by_the_paper(objective, model, load_stock(name), examples_of(rows))
    expected.backward()
    assert runner.backward(rows) == pytest.approx(expected.item(), abs=1e-5)
    assert relative_error(flat_gradient(runner.model.model), flat_gradient(model)) < 1e-4
    checked = trainer.checker.check(rows)
    assert checked.reference_loss == pytest.approx(expected.item(), abs=1e-5)
    assert checked.worst_layer_error < 1e-4 and abs(checked.log_prob_delta) < 1e-5


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_qlora_run_learns_reports_and_resumes_exactly(cli, stopped, pairs, objective):
    keys = f"train.objective={objective}", "lora.rank=4", "model.quantization=nf4", "train.steps=5"
    keys += ("train.lr=3e-3", f"data.eval={pairs}")
    stopped(2, *keys)
    assert_as_unbroken(cli, *keys)
    summary = json.loads(Path("run/run.json").read_text())["summary"]
    assert summary["parity"]["failed"] == 0
    assert summary["eval_loss"]["last"] < summary["eval_loss"]["first"]
    assert summary["eval_reward_margin"]["last"] > summary["eval_reward_margin"]["first"]
    assert 0 < summary["eval_reward_accuracy"]["last"] <= 1
    page = read_page("run/report.html")
    assert {"Reward margin", "Reward accuracy"} < page.charts.keys()
    assert sum("log-probability," in caption for caption in page.charts) == 2
    assert "rejected log-prob" in page.text


def test_a_resume_scores_only_what_a_longer_run_adds_and_on_the_untrained_model(cli, monkeypatch):
    scored, score = [], StepRunner.score
    monkeypatch.setattr(
        StepRunner, "score", lambda r, rows, **k: scored.append(len(rows)) or score(r, rows, **k)
    )
    keys = "train.schedule=constant", "data.packing=false", "data.eval_fraction=0"
    assert cli("train", *keys, "train.steps=2")[0] == 0
    assert cli("train", *keys, "train.steps=7")[0] == 0
    assert scored == [3, 3, 3, 3, 3, 1]  # the 16 pairs, once each
    assert cli("train", *keys, "train.steps=7", "output=unbroken")[0] == 0
    assert curves() == curves("unbroken")
    status, _, err = cli("train", *keys, "train.steps=8", "train.objective=simpo")
    assert status == 2 and "train.objective" in err


def test_a_signal_during_the_reference_pass_stops_the_run_cleanly(cli, monkeypatch):
    score = StepRunner.score

    def interrupted(runner, rows, **options):
        signal.raise_signal(signal.SIGTERM)
        return score(runner, rows, **options)

    with monkeypatch.context() as patch:
        patch.setattr(StepRunner, "score", interrupted)
        status, _, err = cli("train")
    assert status == 143 and "No checkpoint was saved" in err and "Traceback" not in err
    assert cli("train", "train.steps=1", "parity.every=0")[0] == 0
    assert series(curves(), "train/loss") == pytest.approx([LN_2])


def test_the_reference_of_an_adapter_that_is_trained_further_has_that_adapter(cli, base, orders):
    sft = f"data.train={orders}", "train.objective=sft", "lora.rank=4", "train.lr=1e-2"
    assert cli("train", *sft, "parity.every=0", "output=sft")[0] == 0
    assert cli("train", "model.name=sft", "train.steps=1")[0] == 0
    [_, step] = curves()
    chosen = examples_of(make_trainer(base).sampler.rows(1))[::2]
    adapted = load_adapted(base["model.name"], "sft/model")
    expected = np.mean([log_prob(adapted, example).item() for example in chosen])
    assert step["train/chosen_log_prob"] == pytest.approx(expected, rel=1e-5)
    assert step["train/loss"] == pytest.approx(LN_2, abs=1e-6)


@pytest.mark.parametrize(("objective", "strategy"), [("dpo", "fsdp"), ("kto", "ddp")])
def test_neither_processes_nor_micro_batches_change_the_result(cli, base, objective, strategy):
    keys = f"train.objective={objective}", "train.steps=4"
    several = f"distributed.strategy={strategy}", "data.share_prefixes=true"
    status, _, err = run_ranks(training(base, *keys, *several))
    assert status == 0 and "parity failed" not in err, err
    cli("train", *keys, "data.share_prefixes=false", "train.micro_batch_size=3", "output=one")
    for ours, theirs in zip(curves(), curves("one"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_replayed_graphs_score_the_reference_too(base, objective, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graph_trial, "CudaGraphs", Replayed)
        monkeypatch.setattr(support, "graphs_obstacle", lambda *_: None)
    keys = base | {"train.objective": objective}
    plain, replayed = (make_trainer(keys | {"train.cuda_graphs": on}) for on in (False, True))
    plain.train()
    replayed.train()
    for key in ("train/loss", "train/reward_margin", "eval/loss"):
        expected = series(plain.history.records, key)
        assert series(replayed.history.records, key) == pytest.approx(expected, abs=1e-4)


@pytest.mark.pinned_only
@pytest.mark.parametrize(
    "keys",
    [
        {"data.share_prefixes": True, "lora.rank": 4, "lora.dropout": 0.3},
        pytest.param({"data.share_prefixes": False}, marks=pytest.mark.gpu),
        pytest.param({"data.share_prefixes": True, "lora.rank": 4}, marks=pytest.mark.gpu),
    ],
    ids=["dropout", "compiled rows", "compiled trees"],
)
def test_dpo_begins_at_ln_2_in_bf16_on_pythia(base, keys):
    if "lora.dropout" not in keys:
        keys = keys | {"train.compile": True, "train.cuda_graphs": True}
        keys["attention.backend"] = "flex" if keys["data.share_prefixes"] else "flash"
    half = {"model.name": PYTHIA, "train.precision": "bf16", "train.steps": 2, "train.lr": 1e-6}
    trainer = make_trainer(base | half | {"train.batch_size": 2, "data.eval_fraction": 0.1} | keys)
    trainer.train()
    records = trainer.history.records
    assert records[0]["eval/loss"] == pytest.approx(LN_2, abs=1e-6)
    assert records[1]["train/loss"] == pytest.approx(LN_2, abs=1e-6)
    assert trainer.history.failed_checks == 0


def test_the_model_s_own_dropout_is_off(base, tokenizer):
    name = save_model(tiny_model("gpt2"), tokenizer, "model")
    trainer = make_trainer(base | {"model.name": name, "train.lr": 0})
    trainer.train()
    assert series(trainer.history.records, "train/loss") == pytest.approx([LN_2] * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("qwen3-moe", {"data.share_prefixes": True}), ("qwen3.5", {"train.fast_path": False})],
)
def test_parity_holds_with_experts_and_off_the_fast_path(base, tokenizer, family, keys):
    name = save_model(family_model(family), tokenizer, "model")
    keys = keys | {"model.name": name, "train.objective": "kto" if "moe" in family else "dpo"}
    trainer = make_trainer(base | keys | {"train.batch_size": 2})
    result = trainer.checker.check(trainer.sampler.rows(1))
    assert abs(result.loss_delta) < 1e-5 and result.worst_layer_error < 1e-3


def test_a_check_that_shortens_a_pair_cuts_both_prompts_alike(base):
    trainer = make_trainer(base | {"data.share_prefixes": True})
    [pair] = truncate_left([trainer.corpus.train[0][:2]], 70, group_size=2)
    assert max(len(side.labels) for side in pair) == 70
    assert prompt_length(pair[0]) == prompt_length(pair[1])
    trainer.checker.max_seqlen = 70
    trainer.train()
    assert min(series(trainer.history.records, "parity/grad_cosine")) > 0.99999


def test_parity_finds_an_error_that_cancels_between_the_answers(cli, monkeypatch):
    log_probs = ChunkedLMHead.log_probs

    def shifted(head, hidden, batch):
        return log_probs(head, hidden, batch) - 0.02 * (batch.targets.flatten() >= 0)

    keys = "train.precision=bf16", "data.packing=false", "data.share_prefixes=false", "--tokens=1"
    assert cli("parity", *keys)[0] == 0
    monkeypatch.setattr(ChunkedLMHead, "log_probs", shifted)
    status, out, _ = cli("parity", *keys)
    assert status == 3 and "log-probability is off by -0.0" in out and "Culprit: loss" in out


def test_compare_scores_against_the_untrained_model(cli, forked_workers):
    status, out, _ = cli("compare", "--json")
    assert status == 0
    logged = series(read_metrics("run/fast"), "eval/loss")[-1]
    assert json.loads(out)["runs"]["fast"]["held_out_loss"] == pytest.approx(logged, abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["preference.margin=1"], "preference.margin: train.objective is dpo"),
        (["train.objective=sft", "preference.beta=1"], "Set train.objective=dpo"),
        (["data.train_on=all"], "data.train_on: dpo compares answers"),
        (["train.objective=kto", "train.batch_size=1", "data.packing=false"], "train.batch_size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_settings_that_the_objective_cannot_honour_are_refused(cli, keys, message):
    status, _, err = cli("train", *keys)
    assert status == 2 and message in err
