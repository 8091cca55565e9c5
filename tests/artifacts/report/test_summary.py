"""A run whose model got worse says so, and gives advice."""

import json
import math
from pathlib import Path

import pytest

from finetune.artifacts.history import History
from finetune.artifacts.report.regression import find_regression
from finetune.artifacts.report.summary import describe, summarize
from tests.support import read_page


@pytest.mark.parametrize(
    ("key", "losses", "got_worse", "advice"),
    [
        ("eval/loss", [5.8, 2592], True, "Lower train.lr"),
        ("eval/loss", [2.0, 2.01], True, "Lower train.lr"),
        ("eval/loss", [2.0, math.nan], True, "Lower train.lr"),
        ("eval/loss", [2.0, 1.5, 2.2], True, "fewer steps"),
        ("eval/loss", [2.0, 1.5, 1.8], False, "export --best"),
        ("eval/loss", [2.0, 1.5, 1.51], None, None),
        ("eval/loss", [2.0, 9.0, 1.5], None, None),
        ("eval/loss", [2.0, 2.0001], None, None),
        ("train/loss", [3.0, 40, 90, 60], True, "Lower train.lr"),
        ("train/loss", [3.0, 2.7, 3.4, 2.5, 9.0, 3.2], None, None),
        ("train/loss", [3.0], None, None),
    ],
)
def test_a_loss_curve_gets_the_right_verdict_and_advice(key, losses, got_worse, advice):
    regression = find_regression(History([{"step": i, key: loss} for i, loss in enumerate(losses)]))
    assert (regression and regression.got_worse) == got_worse
    assert not regression or advice in regression.advice


@pytest.mark.parametrize("held_out", [0.2, 0])
def test_the_summary_log_report_and_card_all_warn_of_a_worse_model(cli, held_out):
    keys = "train.lr=5", f"data.eval_fraction={held_out}", "parity.every=0"
    status, out, err = cli("train", *keys)
    assert status == 0
    for text in (out, err, read_page("run/report.html").text):
        assert "The model got worse" in text and "Lower train.lr" in text
    assert 'class="verdict bad"' in Path("run/report.html").read_text()
    assert "The model got worse" in Path("run/model/README.md").read_text()
    assert json.loads(cli("train", *keys, "--json")[1])["got_worse"] is True


def test_a_model_that_got_better_gets_no_warning(cli):
    summary = json.loads(cli("train", "--json", "parity.every=0")[1])
    assert (summary["got_worse"], "warning" in summary) == (False, False)


def test_the_summary_says_what_a_run_did_not_get():
    choices = {"device": "CPU", "strategy": "single", "attention": "sdpa"}
    choices |= {"precision": "bf16", "block_precision": "bf16"}
    summary = summarize(History()) | {"choices": choices}
    assert describe(summary)[-1] == ("path", "CPU, bf16, blocks in bf16, sdpa attention")
    choices |= {"fast_path": False, "left_out": {"chunked loss": "its head is unusual"}}
    assert describe(summary)[-2:] == [
        ("path", "CPU, bf16, blocks in bf16, sdpa attention, off the fast path"),
        ("left out", "chunked loss: its head is unusual"),
    ]
