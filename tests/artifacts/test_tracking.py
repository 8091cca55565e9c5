import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import wandb

import finetune
from finetune.artifacts import tracking
from finetune.artifacts.tracking import resolve_mode
from finetune.config import apply_overrides
from tests.mock_wandb import MockWandb
from tests.processes import TIMEOUT_S, training
from tests.support import read_metrics, series, snapshot, wandb_history

KEY = "0123456789abcdef" * 2 + "01234567"
SIX_STEPS = ("train.steps=6", "checkpoint.every=2")


@pytest.fixture(autouse=True)
def fresh_client():
    """Reset the W&B client, which reads its environment only once."""
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def server(monkeypatch):
    mock = MockWandb()
    monkeypatch.setenv("WANDB_BASE_URL", mock.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(tracking, "INIT_TIMEOUT_S", 5)
    yield mock
    wandb.teardown()
    mock.shutdown()


def crash_after_5(stopped, *keys):
    """Simulate a crash that leaves W&B at step 5 and the newest checkpoint at step 4."""
    stopped(5, *keys)
    shutil.rmtree("run/checkpoints/step-5")


def sync():
    subprocess.run([sys.executable, "-m", "wandb", "sync", "--yes", "run/wandb"], check=True)


def test_with_no_key_every_metric_is_in_an_offline_run(cli):
    assert cli("train", "wandb.mode=auto")[0] == 0
    logged = wandb_history("run")
    assert logged == read_metrics()
    assert {"parity/grad_cosine", "eval/accuracy", "perf/tokens_per_s"} <= logged[-1].keys()


@pytest.mark.parametrize("modes", [("online",) * 2, ("offline",) * 2, ("disabled", "online")])
def test_a_resumed_run_is_one_curve_with_each_step_once(cli, stopped, server, modes):
    crash_after_5(stopped, *SIX_STEPS, f"wandb.mode={modes[0]}")
    assert cli("train", *SIX_STEPS, f"wandb.mode={modes[1]}")[0] == 0
    if modes[1] == "offline":
        sync()
    [rows] = server.runs.values()
    assert series(rows, "step") == list(range(7))
    assert series(rows, "train/loss") == pytest.approx(series(read_metrics(), "train/loss"))


def test_a_run_that_resumes_in_an_outage_goes_on_offline_under_its_id(cli, stopped, server):
    stopped(4, *SIX_STEPS, "wandb.mode=online")
    server.status = 503
    status, _, err = cli("train", *SIX_STEPS, "wandb.mode=online")
    assert (status, "cannot go online" in err) == (0, True)
    server.status = 200
    sync()
    [rows] = server.runs.values()
    assert series(rows, "step") == list(range(7))


def test_an_outage_in_a_run_does_not_keep_it_from_ending(cli, during, server, monkeypatch):
    monkeypatch.setattr(tracking, "FINISH_TIMEOUT_S", 1)
    during(2, lambda _: setattr(server, "status", 503))
    status, _, err = cli("train", "wandb.mode=online")
    assert (status, len(read_metrics())) == (0, 4)
    assert "the run was not closed" in err


def test_a_wrong_key_is_an_error_and_not_an_outage(cli, server):
    server.status = 401
    status, _, err = cli("train", "wandb.mode=online")
    assert (status, "W&B refuses an online run" in err) == (2, True)
    assert not Path("run/metrics.jsonl").exists()


def test_no_key_reaches_the_log_the_folder_or_the_uploads(cli, server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "aB3" * 12)
    status, out, err = cli("train", "wandb.mode=online")
    seen = [(out + err + json.dumps(server.runs)).encode(), *snapshot().values(), *server.uploads]
    assert (status, len(server.runs), bool(server.uploads)) == (0, 1, True)
    assert not [text for text in seen if KEY.encode() in text or token.encode() in text]


def test_auto_goes_online_with_a_key_unless_the_environment_says_not_to(monkeypatch):
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: not prompt)
    assert resolve_mode("auto") == "online"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert resolve_mode("auto") == "offline"


def test_an_outage_does_not_end_the_run(cli, monkeypatch):
    init = wandb.init

    def unreachable(**options):
        if options["mode"] == "online":
            raise wandb.errors.CommError("timed out")
        return init(**options)

    def broken(*_, **__):
        raise BrokenPipeError("the service has gone")

    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", unreachable)
    monkeypatch.setattr(wandb.Run, "log", broken)
    status, _, err = cli("train", "wandb.mode=auto")
    assert (status, len(read_metrics())) == (0, 4)
    assert "cannot go online" in err and "logging has stopped" in err


@pytest.mark.parametrize(
    ("variable", "named", "expected"),
    [("", [], "finetune"), ("ours", [], "ours"), ("ours", ["wandb.project=finetune"], "finetune")],
)
def test_wandb_project_counts_unless_the_config_names_one(monkeypatch, variable, named, expected):
    monkeypatch.setenv("WANDB_PROJECT", variable)
    config = apply_overrides({"model.name": "m", "data.train": "d"}, named)
    assert config.wandb.project == expected


def test_a_resume_stays_in_the_project_of_its_run(cli, stopped, server, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "first")
    stopped(2, "wandb.mode=online")
    monkeypatch.setenv("WANDB_PROJECT", "second")
    wandb.teardown()
    [(run_id, created)] = server.created.items()
    server.created.clear()
    assert cli("train", "wandb.mode=online")[0] == 0
    assert created["project"] == server.created[run_id]["project"] == "first"


def test_a_run_that_never_reached_wandb_takes_the_project_on_resuming(stopped, monkeypatch):
    stopped(2, "wandb.mode=disabled")
    monkeypatch.setenv("WANDB_PROJECT", "ours")
    config = apply_overrides({"model.name": "m", "data.train": "d", "output": "run"})
    assert config.wandb.project == "ours"


def test_the_python_api_passes_on_the_project_and_a_sweeps_folder(base, command, monkeypatch):
    for name, value in {"PROJECT": "ours", "SWEEP_ID": "sweep", "RUN_ID": "abc"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    logs = []
    monkeypatch.setattr(
        "finetune.api._run_command", lambda *line, **_: logs.append(command(*line)[2])
    )
    run = finetune.train(overrides=base)
    assert (Path(run.folder), run.summary["status"]) == (Path("run/abc").absolute(), "finished")
    assert json.loads(Path("run/abc/run.json").read_text())["config"]["wandb"]["project"] == "ours"
    assert "its sweep will not see its metrics" in logs[0]


def test_an_agents_values_are_read_as_python_prints_them(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "abc")
    values = {"train": {"lr": 1e-5, "steps": None}, "lora.alpha": None, "lora.targets": ["a", "b"]}
    overrides = [f"{key}={value}" for key, value in values.items()]
    config = apply_overrides({"model.name": "m", "data.train": "d", "train.steps": 3}, overrides)
    assert (config.train.lr, config.train.steps) == (1e-5, None)
    assert (config.lora.alpha, config.lora.targets) == (None, ["a", "b"])


def test_the_runs_of_wandb_agent_each_get_a_folder_and_report_to_the_sweep(base, server):
    Path("length.py").write_text("def score(answer, record):\n    return len(answer)\n")
    scoring = {"eval.metric": "length.py:score", "eval.max_new_tokens": 3}
    script, *options = training(
        base | scoring | {"wandb.mode": "auto", "train.schedule": "constant"}
    )
    server.sweep = {"command": [sys.executable, "${program}", *options, "${args}"]}
    rates = {"first": 1e-5, "second": 1e-3}
    server.commands = [
        {"type": "run", "run_id": name, "program": script, "args": {"train.lr": {"value": rate}}}
        for name, rate in rates.items()
    ]
    agent = [sys.executable, "-m", "wandb", "agent", "--count=2", "team/tuning/sweep"]
    done = subprocess.run(agent, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert server.exit_codes == dict.fromkeys(rates, 0), done.stderr
    for name, rate in rates.items():
        created, metrics = server.created[name], read_metrics(f"run/{name}")
        assert (created["project"], created["sweep"]) == ("tuning", "sweep")
        assert json.loads(created["config"])["train.lr"]["value"] == metrics[-1]["train/lr"] == rate
        for key in ("eval/loss", "eval/score"):
            assert series(server.runs[name], key) == pytest.approx(series(metrics, key))
            assert server.summaries[name][key] == pytest.approx(metrics[-1][key])
