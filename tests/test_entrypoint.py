"""Run the Docker image's entry point as a real process."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from finetune.entrypoint import expand
from tests.processes import (
    ENDLESS,
    ENTRYPOINT,
    ON_CPU,
    ONE,
    TIMEOUT_S,
    assert_saved_its_last_step,
    run,
    running_command,
    training,
)
from tests.support import ROOT, read_metrics, series

DOCKERFILE = (ROOT / "Dockerfile").read_text()
KEY = "k" * 40
# As Docker starts it: with 64 MB of shared memory, as process 1, and as a user without a name.
CONTAINED = [
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"',
    *("-", "unshare", "--map-user=54321", "--map-group=54321", "--pid", "--fork", "--mount-proc"),
]


def image_environment(volume):
    lines = re.findall(r"^ENV (.*)", DOCKERFILE.replace("\\\n", ""), re.MULTILINE)
    pairs = (pair.split("=") for line in lines for pair in line.split())
    variables = {name: value.replace("/workspace", str(volume)) for name, value in pairs}
    return variables | {
        name: os.environ[name] for name in ("PATH", "PYTHONPATH", "WANDB_ERROR_REPORTING")
    }


def test_the_images_entry_point_trains_stops_and_resumes_on_its_volume(base):
    assert f"ENTRYPOINT {json.dumps(['python', *ENTRYPOINT[1:]])}" in DOCKERFILE
    if subprocess.run(["sh", "-c", 'exec "$@"', "-", *CONTAINED, "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    environment = image_environment(Path.cwd()) | {"WANDB_API_KEY": KEY, "WANDB_MODE": "offline"}
    line = [*CONTAINED, *ENTRYPOINT, "train", *training(base, "wandb.mode=auto")[1:]]
    with running_command([*line, ENDLESS], environment) as (process, _):
        [first] = psutil.Process(process.pid).children()
        assert f"NSpid:\t{first.pid}\t1\n" in Path(f"/proc/{first.pid}/status").read_text()
        first.terminate()
        assert process.wait(TIMEOUT_S) == 143
    assert_saved_its_last_step()
    steps = read_metrics()[-1]["step"] + 1
    done = subprocess.run(
        [*line, f"train.steps={steps}"], env=environment | ON_CPU, capture_output=True
    )
    assert (done.returncode, b"resume: from" in done.stderr) == (0, True), done.stderr
    assert len(series(read_metrics(), "train/loss")) == steps
    assert list(Path(".cache/finetune/tokens").glob("*.tokens"))
    assert not [p for p in Path().rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


def test_a_volume_that_cannot_be_written_is_named():
    status, _, err = run([*ENTRYPOINT, "train"], {"FINETUNE_VOLUME": "absent"})
    assert (status, "cannot write to absent" in err, "--user" in err) == (2, True, True)


def test_training_gets_a_process_for_each_gpu_and_sigterm_reaches_both(base, driver):
    driver(2)
    line = [*ENTRYPOINT, "train", *training(base, ENDLESS)[1:]]
    with running_command(["env", "CUDA_VISIBLE_DEVICES=0,1", *line]) as (process, trainers):
        assert sorted(trainer.environ()["RANK"] for trainer in trainers) == ["0", "1"]
        process.terminate()
        assert process.wait(TIMEOUT_S) == 143
    assert_saved_its_last_step()


@pytest.mark.parametrize(
    ("visible", "processes"),
    [(None, 4), ("", 1), ("2", 1), ("0, 3", 2), ("0,1,-1,2", 2), ("0,7", 1), ("GPU-a,GPU-b", 2)],
)
def test_only_visible_gpus_count(driver, monkeypatch, visible, processes):
    driver(4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    asked = [word for word in expand(["train"]) if word.startswith("--num_processes")]
    assert asked == [f"--num_processes={processes}"] * (processes > 1)
    assert expand(["generate", "run"]) == [sys.executable, "-m", "finetune", "generate", "run"]


def test_sigterm_bypasses_the_launcher_and_a_missing_train_py_is_replaced(base):
    line = [*ENTRYPOINT, *ONE, "train.py", *training(base, ENDLESS)[1:]]
    with running_command(line) as (process, _):
        process.terminate()
        assert process.wait(TIMEOUT_S) == 143
    assert_saved_its_last_step()
    Path("train.py").touch()
    assert expand(["python", "train.py"]) == ["python", "train.py"]


def test_the_entry_point_waits_for_the_save_after_a_terminals_ctrl_c(base):
    with running_command([*ENTRYPOINT, *ONE, *training(base, ENDLESS)]) as (process, _):
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(TIMEOUT_S) == 130
        assert_saved_its_last_step()


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -9 $$"], 137),
        (["true"], 0),
        (["no-such-program"], 127),
        ([], 2),
    ],
)
def test_the_entry_point_runs_any_command(command, status):
    assert run([*ENTRYPOINT, *command])[0] == status


def test_the_entry_point_gives_the_status_that_the_launcher_hides(base):
    assert run([*ENTRYPOINT, *ONE, *training(base, "train.lr=fast")])[0] == 2
