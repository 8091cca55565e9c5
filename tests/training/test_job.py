import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from finetune.config import load_config
from finetune.training.inputs import load_inputs
from tests.support import PYTHIA, ROOT, load_stock, read_metrics, series, snapshot, stock_loss


def test_the_documented_command_trains_a_model_that_scores_the_logged_loss(orders):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1"]
    small = [
        f"data.train={orders}",
        "data.max_length=256",
        "data.eval_fraction=0.2",
        "parity.tokens=1",
        "train.precision=fp32",
        "train.compile=false",
        "attention.backend=sdpa",
    ]
    done = subprocess.run(
        [*launch, ROOT / "train.py", "--config", "neox.yaml", *small],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "tokens/s" in done.stderr and "left" in done.stderr
    assert "passed all 2 checks" in done.stdout

    first, *_, last = series(read_metrics("runs/neox"), "eval/loss")
    result = "runs/neox/model"
    corpus = load_inputs(load_config("runs/neox/config.yaml", [f"model.name={result}"])).corpus
    assert stock_loss(load_stock(PYTHIA), corpus.eval).item() == pytest.approx(first, abs=1e-3)
    assert stock_loss(load_stock(result), corpus.eval).item() == pytest.approx(last, abs=1e-4)
    assert last < first
    assert "embed_out.weight" in load_file(f"{result}/model.safetensors")
    config = json.loads(Path(result, "config.json").read_text())
    assert (config["use_cache"], config["rotary_pct"], config["rotary_emb_base"]) == (
        True,
        0.25,
        10000,
    )


def test_the_saved_config_repeats_the_run(cli):
    status, out, _ = cli("train", "--json")
    assert (status, json.loads(out)["steps"]) == (0, 3)
    assert cli("train", "--config", "run/config.yaml", "output=again")[0] == 0
    losses = [series(read_metrics(folder), "train/loss") for folder in ("run", "again")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_the_saved_config_finds_its_sources_and_template_from_any_folder(cli, orders, monkeypatch):
    shutil.copy(orders, "a.jsonl")
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    sources = "[{path: a.jsonl, weight: 2, format: chat}, {path: a.jsonl, weight: 1}]"
    assert cli("train", f"data.train={sources}", "data.chat_template=t.jinja")[0] == 0
    monkeypatch.chdir("run")
    assert cli("train", "--config", "config.yaml", "output=again")[0] == 0
    losses = [series(read_metrics(folder), "train/loss") for folder in (".", "again")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_a_finished_run_is_known_although_keys_were_added_since(cli):
    assert cli("train")[0] == 0
    state = json.loads(Path("run/run.json").read_text())
    del state["config"]["data"]["train_on"], state["summary"]["data"]
    Path("run/run.json").write_text(json.dumps(state))
    status, _, err = cli("train")
    assert (status, "already finished" in err) == (0, True)


def test_a_finished_run_is_never_overwritten(cli):
    first = cli("train")
    before = snapshot()
    status, out, err = cli("train")
    assert (status, out) == (0, first[1])
    assert "already finished" in err
    status, _, err = cli("train", "train.lr=0.5")
    assert (status, snapshot()) == (2, before)
    assert "Pass output=" in err


def test_a_folder_of_the_user_or_of_a_live_run_is_refused(cli):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "in use by another run" in cli("train")[2]
    Path("run/config.yaml").write_text("mine")
    assert cli("train")[0] == 2
    assert Path("run/config.yaml").read_text() == "mine"


def test_a_diverged_run_exits_1_and_its_records_outlive_the_next_attempt(cli):
    status, _, err = cli("train", "train.lr=1e30")
    assert status == 1
    assert "diverged" in err
    assert not Path("run/model").exists()
    assert series(read_metrics(), "train/loss")[-1] is None
    earlier = read_metrics()
    assert cli("train")[0] == 0
    assert read_metrics("run/attempt-1") == earlier
    assert [record["step"] for record in read_metrics()] == [0, 1, 2, 3]


def test_failed_parity_warns_or_saves_and_exits_3(cli):
    strict = "train.precision=bf16", "parity.max_loss_delta=0"
    status, out, err = cli("train", *strict)
    assert status == 0
    assert "warning: step 1: parity failed" in err and "FAILED 2 of 2" in out
    assert cli("train", *strict, "parity.on_fail=stop", "output=stopped")[0] == 3
    assert "parity/loss_delta" in read_metrics("stopped")[-1]
    assert load_stock("stopped/model").dtype == torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "none.yaml"], "none.yaml: no such file"),
        (["data.train=none.jsonl"], "data.train: no file at"),
        (["model.name=./none"], "model.name: cannot load the config of './none'"),
        (["model.name=no-tokenizer"], "has no tokenizer files"),
        (["model.name=no-head"], "lacks 1 of its weights"),
        (["model.name=cut-short"], "cannot load the weights"),
        (["data.train=long.txt", "data.max_length=4096"], "Set data.max_length=2048"),
        (["wandb.mode=online"], "no key was found"),
        (["attention.backend=cudnn"], "attention.backend: cannot run cudnn"),
        (["output=base.yaml"], "cannot be written"),
    ],
)
def test_bad_input_gets_a_short_message_and_exit_2(cli, tiny, arguments, message):
    shutil.copytree(tiny, "no-tokenizer", ignore=shutil.ignore_patterns("tokenizer*"))
    weights = load_file(tiny / "model.safetensors")
    del weights["embed_out.weight"]
    save_file(weights, shutil.copytree(tiny, Path("no-head")) / "model.safetensors")
    (shutil.copytree(tiny, Path("cut-short")) / "model.safetensors").write_bytes(b"123")
    Path("long.txt").write_text("red ladders " * 3000)
    status, out, err = cli("train", *arguments)
    assert (status, out) == (2, "")
    assert message in err.rpartition("error: ")[2]
    assert "Traceback" not in err
    assert snapshot() == {}


@pytest.mark.parametrize("name", ["data", "compare"])
def test_a_command_for_one_process_refuses_several(cli, monkeypatch, name):
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, _, err = cli(name)
    assert (status, f"Start it as: finetune {name}" in err) == (2, True)
