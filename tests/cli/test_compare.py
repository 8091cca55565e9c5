import json
from pathlib import Path

import pytest

from finetune.artifacts.ownership import is_foreign
from finetune.cli.compare import RESULT_FILES, judge
from finetune.config import load_config
from finetune.training.inputs import load_inputs
from tests.support import (
    load_adapted,
    load_stock,
    make_trainer,
    read_metrics,
    read_page,
    read_wandb,
    series,
    stock_loss,
)

NAMES = ["fast", "fp32", "stock-bf16"]


@pytest.mark.usefixtures("forked_workers")
def test_the_runs_share_batches_keys_and_a_group_and_are_scored_in_fp32(cli, tokenizer):
    arguments = "--stock-half", "train.precision=bf16", "wandb.mode=offline"
    status, out, _ = cli("compare", "--json", *arguments)
    report = json.loads(out)
    assert (status, report["passed"], list(report["runs"])) == (0, True, NAMES)
    paths = [
        [run["choices"][k] for k in ("precision", "attention")] for run in report["runs"].values()
    ]
    assert paths == [["bf16", "sdpa"], ["fp32", "eager"], ["bf16", "sdpa"]]
    stock = ["own forward" in run["choices"]["kernels"] for run in report["runs"].values()]
    assert stock == [False, True, True]

    held_out = load_inputs(load_config("base.yaml")).corpus.eval
    fast = read_metrics("run/fast")
    for name in NAMES:
        records = read_metrics(f"run/{name}")
        assert [r.keys() - {"perf/mfu"} for r in records] == [r.keys() - {"perf/mfu"} for r in fast]
        assert series(records, "train/tokens") == series(fast, "train/tokens")
        assert series(records, "train/loss") == pytest.approx(series(fast, "train/loss"), abs=0.01)
        scored = stock_loss(load_stock(f"run/{name}/model"), held_out).item()
        assert report["runs"][name]["held_out_loss"] == pytest.approx(scored, abs=1e-5)
        [run] = [record["run"] for record in read_wandb(f"run/{name}") if "run" in record][:1]
        assert (run["run_group"], run["display_name"]) == (report["group"], name)

    page = read_page("run/report.html")
    assert report["verdict"] in page.text
    assert all(name in chart for name in NAMES for chart in page.charts.values())
    assert json.loads(Path("run/compare.json").read_text()) == report
    assert not any(is_foreign(Path("run", name)) for name in RESULT_FILES)  # so it can be run again


def test_a_comparison_that_cannot_be_made_is_refused_before_any_training(cli):
    status, _, err = cli("compare", "data.eval_fraction=0")
    assert (status, Path("run").exists()) == (2, False)
    assert "needs held-out data" in err
    assert cli("train")[0] == 0
    page = Path("run/report.html").read_text()
    assert cli("compare")[0] == 2
    assert Path("run/report.html").read_text() == page


def test_bad_input_in_one_variant_is_a_short_error(cli):
    status, _, err = cli("compare", "attention.backend=cudnn")
    assert status == 2
    assert "error: attention.backend: cannot run cudnn" in err


@pytest.mark.parametrize(
    ("loss", "failed_checks", "passed"),
    [(2.005, 0, True), (1.9, 0, True), (2.02, 0, False), (float("nan"), 0, False), (2, 1, False)],
)
def test_the_verdict_needs_a_close_loss_and_no_failed_parity_check(loss, failed_checks, passed):
    baseline = {"held_out_loss": 2, "tokens_per_s": 100, "memory": {"reserved_gib": 10}}
    fast = {"held_out_loss": loss, "tokens_per_s": 250, "memory": {"reserved_gib": 4}}
    outcome = judge(fast | {"parity": {"failed": failed_checks}}, baseline, 0.01)
    assert (outcome["passed"], "NOT" in outcome["verdict"]) == (passed, not passed)
    assert outcome["verdict"].endswith("2.50x the speed of stock fp32, in 6.00 GiB less memory.")


@pytest.mark.usefixtures("forked_workers")
def test_qlora_is_compared_with_plain_lora_and_scored_on_the_published_weights(cli, base):
    keys = ("lora.rank=4", "model.quantization=nf4", "output=both")
    runs = json.loads(cli("compare", *keys, "--json")[1])["runs"]
    assert ["nf4" in run["choices"]["storage"] for run in runs.values()] == [True, False]
    rows = make_trainer(base).corpus.eval
    for run in runs.values():
        expected = stock_loss(load_adapted(base["model.name"], run["model"]), rows).item()
        assert run["held_out_loss"] == pytest.approx(expected, abs=1e-5)
