import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from finetune.artifacts.report.charts import draw_charts
from tests.artifacts.report.runs import MARKUP, STORED, history, right, write_run
from tests.support import read_page, snapshot


@pytest.fixture
def report(command):
    def run(*runs):
        status, out, err = command("report", *runs, "--to", "page.html", "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_runs_of_every_state_and_format_are_overlaid_without_torch():
    write_run("runs/good", history(losses=(2.0, 1.0)), "train.lr=1e-4")
    write_run("runs/going", history(losses=(2.0, 0.5)), status="started")
    write_run("runs/wild", history(losses=(2.0, 1e30, math.nan)), status="failed")
    shutil.copytree(STORED / "format-1/run", "old")
    script = "import sys, finetune.cli as c; c.main(); assert 'torch' not in sys.modules"
    arguments = "report", "runs", "old", "runs/good", "--to", "new/page.html", "--json"
    result = json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))
    assert {run["name"]: run["status"] for run in result["runs"]} == {
        "runs/going": "started",
        "runs/good": "finished",
        "runs/wild": "diverged",
        "old": "stopped",
    }
    assert (result["best"]["name"], result["best"]["settings"]["train.lr"]) == ("runs/good", 1e-4)
    page = read_page("new/page.html")
    assert all(run["name"] in page.charts["Learning rate"] for run in result["runs"])
    assert "train.lr" in page.text and "train.eps" not in page.text


@pytest.mark.parametrize(
    ("first", "second", "best", "outcome", "words"),
    [
        (
            history(right(0), right(20)),
            history(right(0), right(40), (2, 1.5)),
            "b",
            "better",
            "chance",
        ),
        (history(right(0), right(22)), history(right(0), right(20)), "a", "noise", "may be noise"),
        (
            history(right(0), right(0)),
            history(right(0), right(0), (2, 0.5)),
            "b",
            "noise",
            "0 of 60",
        ),
        (history(losses=(2, 1.5)), history(losses=(2, 1.0)), "b", "untested", "not tested"),
        (history(losses=(2, 1.0)), history(losses=(2, 1.0002)), "a", "noise", "to be noise"),
    ],
)
def test_the_best_run_is_named_with_how_sure_its_lead_is(
    report, first, second, best, outcome, words
):
    write_run("a", first)
    write_run("b", second)
    result = report("a", "b")
    assert (result["best"]["name"], result["lead"]["outcome"]) == (best, outcome)
    assert result["comparable"] and words in result["verdict"]


@pytest.mark.parametrize(
    ("middle", "keys", "words"),
    [
        ({"eval/score": 0.75}, ["eval.patience=1"], "its end: 75.0% at step 1, which `finetune"),
        ({"eval/score": 0.5}, [], None),
        ({"eval/loss": 0.5}, [], "its end: 0.5000 at step 1. checkpoint.keep_best=true"),
        ({"eval/loss": 0.9999}, [], None),
    ],
)
def test_an_earlier_step_that_beats_the_best_run_is_pointed_out(report, middle, keys, words):
    first, second = (right(30), right(20)) if "eval/score" in middle else (None, None)
    write_run("a", history(right(0), first))
    (made := history(right(0), second, (2, 1.8, 1.5))).records[1] |= middle
    write_run("b", made, *keys)
    result = report("a", "b")
    assert result["best"]["name"] == "a"
    assert (f"b did better before {words or ''}" in result["verdict"]) == bool(words)


SCORED = history(right(0), right(20))


@pytest.mark.parametrize(
    ("first", "second", "override", "reason"),
    [
        (history(), history(), "train.seed=1", "held out different examples"),
        (history(), history(), "train.objective=dpo", "differ in their objective"),
        (history(), history(), "data.packing=false", None),
        (SCORED, SCORED, "train.objective=dpo", None),
        (
            SCORED,
            history(right(0), right(20), metric="exact"),
            "train.lr=1",
            "differ in eval.metric",
        ),
        (
            SCORED,
            history(right(0), right(50), question="other"),
            "train.lr=1",
            "different examples",
        ),
    ],
)
def test_runs_that_cannot_be_compared_say_why(report, first, second, override, reason):
    write_run("a", first)
    write_run("b", second, override, rows="other rows")
    result = report("a", "b")
    assert result["comparable"] == (reason is None)
    assert not reason or reason in read_page("page.html").text


def test_names_and_settings_stay_text(command):
    name = MARKUP.replace("/", "") + "#?\x1b[2J"
    write_run(name, history(), f"eval.prompts={MARKUP}")
    Path(name, "report.html").touch()
    write_run("_plain", history())
    status, out, _ = command("report", name, "_plain", "--to", "page.html")
    page = read_page("page.html")
    assert (status, "\x1b" in out + page.text, page.tags & {"script", "img"}) == (0, False, set())
    assert MARKUP in page.text and "_plain" in page.charts["Training loss"]
    [link] = set(page.links)
    assert link.startswith("./%3Cdiv%3E") and link.endswith("%23%3F%1B%5B2J/report.html")


def test_a_page_replaces_only_an_earlier_page_of_several_runs(command, report):
    write_run("a", history())
    report("a")
    report("a")
    Path("mine.html").write_text("<!doctype html>\nmine")
    Path("empty").mkdir()
    before = snapshot(".")
    for run, to, words in [
        ("a", "mine.html", "is not a page of several runs"),
        ("a", "empty", "is not a page of several runs"),
        ("a", "a/report.html", "writes report.html itself"),
        ("a", "mine.html/page.html", "cannot make"),
        ("empty", "other.html", "holds no run.json"),
        ("missing", "other.html", "is not a folder"),
    ]:
        status, _, err = command("report", run, "--to", to)
        assert (status, words in err) == (2, True), err
    assert snapshot(".") == before


def test_many_runs_get_lines_of_their_own_and_a_wild_one_is_cut_off():
    runs = {str(run): history(losses=(2.0, 1.0)).records for run in range(19)}
    runs["wild"] = history(losses=(2.0, 2592.0)).records
    [chart] = [chart for chart in draw_charts(runs, None) if chart.title.startswith("Held-out")]
    assert chart.title == "Held-out loss, cut off at 4"
    assert len({pen for _, pen in chart.legend}) == 20
