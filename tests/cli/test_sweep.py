import json
import os
from pathlib import Path

import pytest
from filelock import FileLock

from finetune.cli.sweep.devices import find_devices
from finetune.cli.sweep.folder import folder_name
from finetune.cli.sweep.grid import split_values
from finetune.config import load_config
from tests.forks import fork_python
from tests.support import assert_same_losses, read_page, snapshot

QUICK = "parity.every=0"
# A run that sends the sweep a SIGTERM during step 2, and waits for the sweep to pass it on.
STOPPING_RUN = """
import os, signal, sys, time
from finetune.cli import main
from finetune.training.loop import Trainer
from finetune.utils.signals import Signals

def train_step(trainer, step, original=Trainer.train_step):
    if step == 2:
        os.kill({pid}, signal.SIGTERM)
        deadline = time.monotonic() + 60
        while not Signals.latest.stop and time.monotonic() < deadline:
            time.sleep(0.01)
    return original(trainer, step)

Trainer.train_step = train_step
sys.exit(main())
"""


class Launches(list):
    """Each started run's config and environment. `scripts` replace the next runs' programs."""

    def __init__(self):
        super().__init__()
        self.scripts, self.processes, self.neighbours = [], [], []

    def start(self, arguments, environment, log):
        self.append((load_config(arguments[arguments.index("--config") + 1]), dict(environment)))
        running = [
            env for (_, env), p in zip(self, self.processes, strict=False) if p.poll() is None
        ]
        self.neighbours.append([env.get("CUDA_VISIBLE_DEVICES") for env in running])
        if self.scripts and (script := self.scripts.pop(0)):
            Path("script.py").write_text(script)
            arguments = ["script.py", *arguments[2:]]
        on_cpu = environment | {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
        self.processes.append(fork_python(arguments, on_cpu, log, log))
        return self.processes[-1]

    def names(self):
        return [Path(config.output).name for config, _ in self]


@pytest.fixture
def launches(monkeypatch, driver):
    driver(0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("finetune.cli.sweep.worker.start_python", (made := Launches()).start)
    return made


@pytest.fixture
def sweep(cli, launches):
    def run(*grid, keys=()):
        status, out, err = cli("sweep", "--json", QUICK, *keys, *(f"--grid={g}" for g in grid))
        assert out, err
        return status, json.loads(out)

    return run


def statuses(report):
    return [run["status"] for run in report["runs"]]


def test_a_sweep_outlives_divergence_names_the_best_and_grows(cli, sweep, launches, driver):
    driver(2)
    status, report = sweep("train.lr=1e30,1e-3,1e-6")
    assert (status, statuses(report)) == (0, ["diverged", "finished", "finished"])
    best = report["best"]
    assert (best["settings"], best["output"]) == (
        {"train.lr": 1e-3},
        str(Path.cwd() / "run/lr=0.001"),
    )
    assert (
        best["eval_loss"]["last"]
        == json.loads(Path("run/lr=0.001/run.json").read_text())["summary"]["eval_loss"]["last"]
    )
    assert "Lower train.lr" in report["runs"][0]["error"]
    gpus = [environment["CUDA_VISIBLE_DEVICES"] for _, environment in launches]
    assert (gpus[:2], launches.neighbours[1]) == (["0", "1"], ["0"])
    assert gpus[2] not in launches.neighbours[2]
    assert len(list(Path("cache/tokens").glob("*.tokens"))) == 1
    assert "from the token cache" in Path(report["runs"][2]["log"]).read_text()
    page = read_page("run/report.html")
    assert "./lr%3D0.001/report.html" in page.links and "lr=1e-06" in page.charts["Held-out loss"]

    # The same values in another order and spelling, and a new key at the value that they had.
    status, again = sweep("train.weight_decay=0", "train.lr=0.001,1e-4,1e+30")
    assert (status, launches.names()[3:]) == (0, ["weight_decay=0,lr=0.0001"])
    assert (again["best"]["output"], again["runs"][2]["status"]) == (best["output"], "diverged")
    assert {config.wandb.group for config, _ in launches} == {report["group"]}
    status, out, _ = cli("sweep", QUICK, "--grid=train.lr=1e30")
    assert (status, out.startswith("No run has finished."), len(launches)) == (1, True, 4)


def test_a_signal_saves_the_run_and_the_same_command_resumes(cli, sweep, launches):
    launches.scripts = [STOPPING_RUN.format(pid=os.getpid())]
    status, report = sweep("train.lr=1e-3,1e-4")
    assert (status, report["status"], statuses(report)) == (143, "stopped", ["stopped", "waiting"])
    assert Path("run/lr=0.001/checkpoints/step-2").is_dir() and len(launches) == 1
    status, report = sweep("train.lr=1e-3,1e-4")
    assert (status, statuses(report)) == (0, ["finished"] * 2)
    assert "resume: from" in Path(report["runs"][0]["log"]).read_text()
    assert cli("train", QUICK, "output=alone")[0] == 0
    assert_same_losses("run/lr=0.001", "alone")


def test_a_failed_run_is_tried_again_and_a_stale_result_never_wins(sweep, launches, orders):
    Path("data.jsonl").write_text(orders.read_text())
    keys, grid = (
        ["data.train=data.jsonl", "eval.metric=json", "eval.max_new_tokens=2"],
        "lora.rank=2,4",
    )
    launches.scripts = ["import os; os.kill(os.getpid(), 9)"]
    status, report = sweep(grid, keys=keys)
    assert (status, statuses(report)) == (1, ["failed", "finished"])
    assert "was killed" in report["runs"][0]["error"]
    assert report["ranked_by"] == "eval/score" and "has not learned the task" in report["verdict"]

    Path("data.jsonl").write_text(orders.read_text().partition("\n")[2])
    status, report = sweep(grid, keys=keys)
    assert (status, statuses(report)) == (2, ["finished", "failed"])
    stale = report["runs"][1]
    assert "the data has changed" in stale["error"] and "eval_loss" not in stale


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--grid=train.lr"], "write KEY=A,B"),
        (["--grid=learning_rate=1,2"], "train.lr"),
        (["--grid=train.lr=1e-3,fast"], "the run with 'train.lr=fast'"),
        (["--grid=train.lr=1e-3,"], "an empty value"),
        (["--grid=train.lr=1e-3,0.001"], "comes twice"),
        (["--grid=train.lr=1", "--grid=train.lr=2"], "given twice"),
        (["--grid=train.lr=1,2", "train.lr=3"], "also set"),
        (["--grid=train={lr: 1}"], "is a section"),
        (["--grid=output=a,b"], "share output"),
        (["--grid=lora.targets=[a,b],[c"], "brackets"),
        (["--grid=train.objective=dpo,sft", "preference.beta=0.2"], "does not use it"),
        (["--grid=data.train=base.yaml,missing.jsonl"], "no file at"),
        (["--grid=eval.metric=exact,missing.py:f"], "no file at"),
        (["--grid=data.eval_fraction=0.1,0"], "needs held-out data"),
        (["--grid=train.lr=1,2", "data.train=."], "lies inside"),
        (
            [f"--grid=train.{key}={','.join('123456')}" for key in ("lr", "eps", "seed", "steps")],
            "1,296",
        ),
    ],
)
def test_a_bad_grid_is_refused_before_any_run_starts(cli, launches, arguments, words):
    status, _, err = cli("sweep", *arguments)
    assert (status, words in err, launches, Path("run").exists()) == (2, True, [], False), err


@pytest.mark.parametrize("name", ["report.html", "sweep.json", "run.json", "logs"])
def test_a_folder_with_other_files_is_left_as_it_is(cli, launches, name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    before = snapshot()
    status, _, err = cli("sweep", "--grid=train.lr=1,2")
    assert (status, "output=ANOTHER_FOLDER" in err, snapshot(), launches) == (2, True, before, [])


def test_a_second_sweep_in_a_folder_is_refused(cli, launches):
    with FileLock("run/.lock"):
        status, _, err = cli("sweep", "--grid=train.lr=1,2")
    assert (status, "in use by another sweep" in err, launches) == (2, True, [])


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        ("train.betas", "[0.9,0.95], [0.9, 0.999]", ["[0.9,0.95]", "[0.9, 0.999]"]),
        (
            "data.train",
            "'a,b.csv',it's.csv,{path: 'c]', weight: 1}",
            ["a,b.csv", "it's.csv", "{path: 'c]', weight: 1}"],
        ),
        ("data.template_kwargs.mode", "'true',true", ["'true'", "true"]),
    ],
)
def test_values_are_split_outside_brackets_and_quotes(key, text, values):
    assert split_values(key, text) == values


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"model.name": "../../org/model/", "lora.rank": 8}, "model.name=model,rank=8"),
        ({"lora.targets": ["q", "v"], "train.steps": None}, "targets=q+v,steps=null"),
        ({"eval.prompts": ["$(ls) <b>\n" + "x" * 99]}, f"prompts=ls_b_{'x' * 35}"),
    ],
)
def test_a_run_s_folder_has_a_plain_name(settings, name):
    assert folder_name(settings) == name


@pytest.mark.parametrize(
    ("visible", "used", "expected"),
    [
        (None, (0, 0, 0), ["0", "1", "2"]),
        (None, (0, 30_000, 4), ["0", "2"]),
        ("2,0,7,1", (0, 0, 0), ["2", "0"]),
        ("GPU-a1,GPU-a2", (0, 30_000, 0), ["GPU-a2"]),
        (None, (9000, 3000, 5000), ["1"]),
        ("", (0, 0, 0), [None]),
    ],
)
def test_a_run_goes_to_each_visible_gpu_that_is_free(
    launches, monkeypatch, visible, used, expected
):
    rows = "".join(f"echo '{index}, GPU-a{index}-b, {mib}'\n" for index, mib in enumerate(used))
    Path("bin/nvidia-smi").write_text(f"#!/bin/sh\n{rows}")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [device.environment.get("CUDA_VISIBLE_DEVICES") for device in find_devices()] == expected


def test_a_run_gets_the_grid_s_values_and_no_key_that_the_user_left_out(sweep, launches, orders):
    launches.scripts = ["raise SystemExit(1)"]
    source = f"data.train={{path: {orders}, weight: 2}}"
    _, report = sweep("lora.targets=[a,b]", "data.template_kwargs.mode='1e5'", source)
    [(config, _)] = launches
    assert (config.lora.targets, config.data.template_kwargs) == (["a", "b"], {"mode": "1e5"})
    assert (config.data.train[0].weight, config.lora.model_fields_set) == (2, {"targets"})
    assert report["runs"][0]["settings"]["data.template_kwargs.mode"] == "1e5"


@pytest.mark.gpu
def test_runs_take_turns_on_a_real_gpu(cli):
    keys = "train.precision=bf16", "eval.metric=json", "eval.max_new_tokens=8"
    status, out, err = cli("sweep", "--json", *keys, "--grid=train.lr=1e30,1e-3")
    assert (status, statuses(report := json.loads(out))) == (0, ["diverged", "finished"]), err
    assert "started on GPU" in err
    assert "generation: fp16" in Path(report["best"]["log"]).read_text()
