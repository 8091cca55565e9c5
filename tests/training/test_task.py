"""`eval.metric` and `eval.patience` in a run."""

import json
import signal
from pathlib import Path

import pytest

from finetune.artifacts.history import evaluations_since_best, standings
from finetune.training.samples import SampleGenerator
from tests.models.families import family_model
from tests.processes import run_ranks, training
from tests.support import (
    MEMORY_OPTIONS,
    checkpoints,
    curves,
    read_metrics,
    save_model,
    series,
    weights,
)

# The score depends on the answer, on the record and on the caller's random numbers.
LENGTH = """
import torch
def score(answer, record):
    torch.rand(3)
    return (sum(answer.encode()) + len(str(record))) % 97 / 97
"""
SCRIPTED = """
import itertools
calls = itertools.count()
def score(answer, record):
    value = {scores}[next(calls)]
    return 1 / 0 if value is None else value
"""
KEYS = "eval.metric=m.py:score", "eval.max_new_tokens=5", "eval.every=2"


@pytest.fixture(autouse=True)
def metric(isolated):
    Path("m.py").write_text(LENGTH)


def scripted(*scores):
    """Return the keys of a run whose evaluations, one a step, get these scores."""
    Path("m.py").write_text(SCRIPTED.format(scores=scores))
    return *KEYS, "eval.every=1", "eval.max_examples=1", "checkpoint.keep=1"


def scores(folder="run"):
    return series(read_metrics(folder), "eval/score")


@pytest.mark.parametrize("option", [None, "qlora"])
def test_scoring_changes_nothing_and_ends_where_eval_does(cli, command, option):
    keys = [*MEMORY_OPTIONS.get(option, ()), "train.lr=2e-2"]
    status, out, err = cli("train", *KEYS, *keys, "--json")
    assert status == 0, err
    assert len(scores()) == 3 and scores()[0] != scores()[-1]
    assert json.loads(out)["eval_score"] == {"first": scores()[0], "last": scores()[-1]}
    assert any("do not fit in 5 tokens" in text for text in json.loads(out)["warnings"])
    assert cli("train", "eval.every=2", *keys, "output=plain")[0] == 0
    assert weights() == weights("plain")
    assert series(curves(), "eval/loss") == series(curves("plain"), "eval/loss")
    status, out, err = command("eval", "run", "--max-new-tokens=5", "--precision=fp32", "--json")
    assert json.loads(out)["score"] == scores()[-1], err


def test_an_interrupted_score_is_made_up_on_resume(cli, monkeypatch):
    unbroken = json.loads(cli("train", *KEYS, "output=unbroken", "--json")[1])
    score = SampleGenerator.scored_answers

    def interrupted(generator, must_stop):
        if len(calls := generator.__dict__.setdefault("calls", [])) == 1:
            signal.raise_signal(signal.SIGTERM)
        calls.append(1)
        return score(generator, must_stop)

    with monkeypatch.context() as patch:
        patch.setattr(SampleGenerator, "scored_answers", interrupted)
        assert cli("train", *KEYS)[0] == 143
    assert scores() == scores("unbroken")[:1]
    resumed = json.loads(cli("train", *KEYS, "--json")[1])
    assert (curves(), resumed["task"]) == (curves("unbroken"), unbroken["task"])
    _, _, err = cli("train", *KEYS, "eval.max_new_tokens=4", "train.steps=4")
    assert "eval.max_new_tokens has changed" in err and len(scores()) == 1
    assert series(read_metrics(), "eval/earlier_score") == scores("unbroken")


def test_the_score_decides_the_best_step_and_when_patience_ends(cli, command):
    keys = *scripted(0.1, 0.2, 0.9, None, 0.3), "train.steps=9", "eval.patience=2"
    status, out, err = cli("train", *keys, "--json")
    summary = json.loads(out)
    assert (status, summary["status"], summary["steps"]) == (0, "finished", 4), err
    assert "failed on 1 of 1 answers" in err and "ZeroDivisionError" in err
    assert "parity/grad_cosine" in read_metrics()[-1] and len(read_metrics()) == 5
    assert checkpoints() == ["step-2", "step-4"]
    assert json.loads(command("export", "run", "--best", "--to=best", "--json")[1])["step"] == 2
    assert "has already finished" in cli("train", *keys)[2]
    scripted(0.4)
    assert json.loads(cli("train", *keys, "eval.patience=3", "--json")[1])["steps"] == 5


def test_diverged_weights_are_not_asked(cli):
    status, _, err = cli("train", *KEYS, "train.lr=1e30")
    assert (status, "has diverged" in err, len(scores())) == (1, True, 1), err


def test_a_tie_in_the_score_goes_to_the_lower_loss():
    def records(*pairs):
        return [
            {"step": step, "eval/loss": loss} | ({} if score is None else {"eval/score": score})
            for step, (score, loss) in enumerate(pairs)
        ]

    assert standings(records((0, 3), (0.5, 2), (0.5, 1), (0, 0.5))) == {0: 3, 1: 1, 2: 0, 3: 2}
    assert evaluations_since_best(records((0, 3), (0, 2), (0, 2), (0, 2))) == 2
    assert evaluations_since_best(records((None, 3), (None, 2), (None, float("nan")))) == 1


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_score_as_one_does(cli, base, strategy):
    keys = *KEYS, "eval.max_examples=3", "train.steps=2"
    status, _, err = run_ranks(training(base, *keys, f"distributed.strategy={strategy}"))
    assert status == 0, err
    assert cli("train", *keys, "output=one")[0] == 0
    assert scores() == scores("one")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["eval.metric=exact", "data.eval_fraction=0"], "eval.metric needs held-out data"),
        (["eval.patience=2", "data.eval_fraction=0"], "eval.patience needs held-out data"),
        (["eval.metric=m.py:absent"], "eval.metric"),
        (["eval.metric=choice"], "eval.metric"),
    ],
    ids=range(4),
)
def test_what_cannot_be_scored_is_refused_before_the_weights_load(cli, keys, message):
    status, _, err = cli("train", *keys)
    assert (status, message in err, "centring" in err) == (2, True, False), err


def test_the_plan_has_room_for_one_answer(cli):
    keys = "data.max_length=2048", "eval.metric=exact", "--json"
    short, long = (
        json.loads(cli("plan", *keys, f"eval.max_new_tokens={n}")[1]) for n in (9, 10**6)
    )
    assert short["estimate_gib"]["generation"] < short["estimate_gib"]["parity"]
    assert long["estimate_gib"]["peak"] > long["estimate_gib"]["generation"] > 0.9
    assert long["estimate_gib"]["peak"] > short["estimate_gib"]["peak"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((None, keys) for keys in ([], MEMORY_OPTIONS["qlora"], ["train.cuda_graphs=true"])),
        ("qwen3.5-moe", ["distributed.strategy=fsdp"]),
        ("mixtral", [*MEMORY_OPTIONS["qlora"], "lora.targets=experts", "lora.dropout=0"]),
    ],
)
def test_scoring_in_half_precision_stays_inside_the_plan(cli, tokenizer, family, keys):
    if family:
        keys = [*keys, f"model.name={save_model(family_model(family), tokenizer, Path('model'))}"]
    fast = "train.precision=bf16", "eval.max_new_tokens=300", "memory.limit_gib=1"
    status, _, err = cli("train", *KEYS, *fast, *keys)
    assert status == 0 and "generation: fp16" in err, err
    assert series(read_metrics(), "memory/driver_allocations")[-1] == 0
