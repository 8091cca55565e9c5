"""The summary and the page open with whether the model got better at its task."""

import re
from pathlib import Path

import pytest

from finetune.artifacts.report.page import write_run_report
from finetune.artifacts.report.summary import render
from finetune.artifacts.report.verdict import conclude, list_warnings
from tests.artifacts.report.runs import MARKUP, config_with, history, right, summary_of
from tests.support import read_page


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    monkeypatch.setattr("finetune.artifacts.report.charts._draw", lambda *_: "<svg></svg>")


def page_of(made, summary=None):
    write_run_report(Path("report.html"), config_with(), summary or summary_of(made), made, "")
    return read_page("report.html")


@pytest.mark.parametrize(
    ("made", "tone", "got_worse", "opening"),
    [
        (history(right(0), right(0)), "bad", False, "0 of 60 held-out answers right, although"),
        (history(right(2), right(0)), "bad", False, "0 of 60 held-out answers right"),
        (history([], right(0)), "bad", False, "0 of 60 held-out answers right"),
        (history(right(10), right(13)), "neutral", False, "21.7%, which is no better than noise"),
        (history(right(30), right(10)), "bad", True, "fell from 50.0% to 16.7%, although"),
        (history(right(10), right(13), (2, 9)), "bad", True, "held-out loss rose"),
        (
            history(right(5), right(40), unfinished=30),
            "neutral",
            False,
            "30 of its 60 answers never",
        ),
        (history(right(0), [*right(40, 58), None, None]), "neutral", False, "failed on 2 of 60"),
        (history(right(5), right(40), unfinished=1), "good", False, "rose from 8.3% to 66.7%"),
        (history(right(5), right(40), (2, 2.5)), "good", False, "rose from 8.3% to 66.7%"),
        (history([-3.0] * 20, [0.0] * 20, metric="m.py:f"), "good", False, "from -3.000 to 0.000"),
        (history([], right(40)), "neutral", False, "not scored before training"),
        (history(right(5), []), "neutral", False, "has not been scored since"),
        (history(), "neutral", False, "Set eval.metric"),
    ],
)
def test_the_first_line_and_the_top_of_the_page_give_the_outcome(made, tone, got_worse, opening):
    summary = summary_of(made)
    assert (conclude(summary).tone, summary["got_worse"]) == (tone, got_worse)
    assert opening in render(summary).splitlines()[0]
    page_of(made)
    html = Path("report.html").read_text()
    assert opening in re.search(f'(?s)<div class="verdict {tone}">.*?</div>', html)[0]


def test_the_summary_has_both_scores_with_their_counts_and_an_end_by_patience():
    made = history(right(6), [*right(30, 59), None], unfinished=3)
    made.ran_out_of_patience = True
    summary = summary_of(made)
    assert summary["eval_score"] == {"first": 0.1, "last": 0.5}
    after, verdict = summary["task"]["after"], summary["task"]["verdict"]
    assert (after["score"], after["unfinished"], after["failed"]) == (0.5, 3, 1)
    assert (verdict["outcome"], verdict["improved"], verdict["worsened"]) == ("better", 24, 0)
    assert "10.0% -> 50.0%" in render(summary) and "eval.patience" in render(summary)


def test_a_model_that_got_worse_is_not_also_told_to_train_harder():
    warning = summary_of(history(right(0), right(0), (2.0, 2592.0), unfinished=60))["warning"]
    assert "Lower train.lr" in warning and "0 of 60" in warning
    assert "higher train.lr" not in warning and "more training" not in warning


def test_without_a_metric_the_last_samples_that_never_stopped_come_first():
    made = history()
    made.samples = [
        {"step": step, "prompt": prompt, "answer": "and on", "finished": (step, prompt) == (1, "a")}
        for step in (0, 1)
        for prompt in "ab"
    ]
    assert render(summary_of(made)).startswith("1 of the 2 answers to eval.prompts never stopped")


def test_a_score_that_ended_far_below_its_peak_names_the_peak():
    made = history(right(0), right(20), (2.0, 1.5, 1.0))
    made.records[1]["eval/score"] = 0.9
    assert "higher at step 1: 90.0%" in summary_of(made)["warning"]
    made.records[1]["eval/score"] = 0.35
    assert "warning" not in summary_of(made)


def test_each_warning_shows_once_and_keeps_a_better_score_from_looking_clean():
    made, leak = history(right(5), right(40)), "2 of the 60 eval examples also occur in training"
    made.warnings = [leak, "a data note", *(f"step {step} skipped" for step in (3, 4, 9))]
    summary = summary_of(made) | {
        "data": [summary_of(made)["data"][0] | {"notes": ["a data note"]}]
    }
    assert list_warnings(summary)[2:] == ["step 3 skipped (and likewise at 2 more, up to step 9)"]
    assert conclude(summary)[:2] == ("neutral", "Yes, but read the warnings")
    for text in (render(summary), page_of(made, summary).text):
        assert (text.count(leak), text.count("a data note")) == (1, 1)


def test_answers_stand_side_by_side_with_those_that_got_worse_first():
    text = page_of(history([0.0, 0.0, 1.0, 1.0, 0.0], [0.0, 1.0, 1.0, 0.0, None])).text
    assert re.findall(r"question (\d)", text) == list("45213")
    assert re.search(
        r"answer 4 with 1\.0\s+.*wrong\s+answer 4 with 0\.0\s+reference\s+reference 4", text
    )
    assert "KeyError: 'total'" in text


def test_markup_and_escapes_in_answers_and_warnings_stay_text():
    made = history([1.0], [None], metric=f"{MARKUP}.py:f")
    made.task["after"][0] |= dict.fromkeys(("prompt", "reference", "answer", "error"), MARKUP)
    made.samples = [{"step": 0, "prompt": MARKUP, "answer": MARKUP, "finished": True}]
    made.warnings = [f"{MARKUP}\x1b[2J\nforged line"]
    page = page_of(made)
    assert not page.tags & {"script", "img"} and page.text.count(MARKUP) == 9
    assert "\\x1b[2J\\nforged line" in render(summary_of(made))
