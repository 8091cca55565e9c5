import json
import re
import shutil
from pathlib import Path

import torch

from finetune.artifacts.report.charts import draw_charts
from finetune.config.schema import ParityLimits
from finetune.ops.attention import BACKENDS
from tests.support import read_page


def test_a_run_s_report_has_its_figures_and_choices_and_needs_no_other_file(cli):
    summary = json.loads(cli("train", "--json", "attention.backend=auto")[1])
    page = read_page(summary["report"])
    assert "matched the reference in every parity check" in page.text
    assert f"{summary['eval_loss']['last']:.4f}" in page.text
    rule = "fastest" if torch.cuda.is_available() else f"first of {', '.join(BACKENDS)}"
    assert f"{summary['choices']['attention']}, the {rule} whose values" in page.text
    assert summary["choices"]["attention_trials"][0]["failure"] in page.text
    assert len(page.charts) == (8 if torch.cuda.is_available() else 7)
    assert {"Learning rate", "Gradient norm, before clipping"} < page.charts.keys()
    assert "the task was not scored" in page.text and "Set eval.metric" in page.text
    assert page.links and all(link.startswith("#") for link in page.links)
    assert not page.tags & {"script", "link", "img", "iframe"}


def test_markup_in_a_user_s_text_is_escaped(cli, orders):
    name = "<script>alert(1)<script> & {{ 7 * 7 }} $x^$ é"
    shutil.copy(orders, f"{name}.jsonl")
    assert cli("train", f"data.train={name}.jsonl", f"output={name}", "parity.every=0")[0] == 0
    page = read_page(Path(name, "report.html"))
    assert "script" not in page.tags
    assert f"Run {name}" in page.text and f"on {name}.jsonl" in page.text
    assert "Parity was not checked" in page.text


def test_a_run_that_fails_still_gets_a_report_that_says_why(cli):
    assert cli("train", "train.lr=1e30")[0] == 1
    assert "has diverged" in read_page("run/report.html").text
    strict = "train.precision=bf16", "parity.max_loss_delta=0", "parity.on_fail=stop"
    assert cli("train", *strict, "output=stopped")[0] == 3
    assert "step 1: parity failed" in read_page("stopped/report.html").text


def test_memory_is_drawn_as_allocated_against_reserved():
    records = [
        {"step": step, "memory/allocated_gib": 40.0, "memory/reserved_gib": 50.0}
        for step in (1, 2, 3)
    ]
    [(title, svg, legend)] = draw_charts({"": records}, ParityLimits())
    assert "memory" in title and [label for label, _ in legend] == ["allocated", "reserved"]
    lines = re.findall(r'<path d="M \S+ (\S+) \nL [^"]*\nL [^"]*" clip-path[^>]*#0072b2', svg)
    allocated, reserved = map(float, lines)
    assert reserved < allocated  # an SVG's y runs downwards
