"""Start real processes, as a user does."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.forks import fork_python
from tests.support import ROOT, checkpoints, read_metrics

TIMEOUT_S = 240
ENDLESS = "train.steps=1000000"
PYTHON = [sys.executable]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
ONE = [*ACCELERATE, "--num_processes=1"]
ENTRYPOINT = [sys.executable, "-m", "finetune.entrypoint"]
ON_CPU = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
# With these and a different NCCL_HOSTID each, two NCCL ranks can share one GPU.
ON_ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
BACKENDS = {"gloo": ON_CPU, "nccl": ON_ONE_GPU}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_ranks(processes=2, port=None):
    """Return the `accelerate launch` command line for several processes."""
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port or free_port()}"]
    return [*ACCELERATE, "--multi_gpu", f"--num_processes={processes}", *address]


def training(keys, *overrides):
    """Write `keys` to a config file, and return the script and arguments that train with it."""
    Path("keys.yaml").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    return [str(ROOT / "train.py"), "--config", "keys.yaml", *overrides]


def run(command, environment=ON_CPU):
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    return done.returncode, done.stdout, done.stderr


def run_forked(command):
    """Do what `run` does, in a fork."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = fork_python(command[1:], ON_CPU, out, err)
        try:
            status = process.wait(TIMEOUT_S)
        finally:
            process.terminate()  # A launcher passes this on to its ranks.
        out.seek(0)
        err.seek(0)
        return status, out.read(), err.read()


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def has_stepped_twice():
    metrics = Path("run/metrics.jsonl")
    return metrics.exists() and '"step": 2,' in metrics.read_text()


@contextmanager
def running_command(
    command, environment=None, device=ON_CPU, until=has_stepped_twice, forked=False, **streams
):
    """Start a command, wait for `until`, and yield its process and its ranks.

    It is a fork if `forked` is set, and otherwise a new program in a new session.
    """
    with Path("log").open("w") as log:
        if forked:
            process = fork_python(command[1:], device, log, log)
        else:
            process = subprocess.Popen(
                command,
                env=(environment or os.environ) | device,
                start_new_session=True,
                **{"stdout": log, "stderr": log} | streams,
            )
    tree = [psutil.Process(process.pid)]
    try:
        wait_for(lambda: process.poll() is not None or until())
        assert process.poll() is None, Path("log").read_text()
        tree += tree[0].children(recursive=True)
        yield process, [member for member in tree if not member.children()]
    finally:
        with suppress(psutil.NoSuchProcess):
            tree += tree[0].children(recursive=True)
        for member in tree:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def _ranks(backend, count, arguments, stdout, stderr):
    """Run Python as several ranks, without a launcher. Yield a list that gets their statuses."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    shared |= BACKENDS[backend]

    def start(rank):
        if backend == "gloo":
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(count)}
            return fork_python(arguments, shared | own, stdout, stderr)
        own = {"RANK": str(rank), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        environment = os.environ | shared | own | {"NCCL_HOSTID": f"host{rank}"}
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr)

    ranks, statuses = list(map(start, range(count))), []
    try:
        yield statuses
        with suppress(AssertionError):  # The ranks' output says more than a timeout would.
            wait_for(lambda: None not in [rank.poll() for rank in ranks])
        statuses += [rank.poll() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@contextmanager
def two_ranks(backend, *arguments):
    """Run Python as two ranks while the body runs. Both must exit with 0."""
    with Path("log").open("w") as log, _ranks(backend, 2, arguments, log, log) as statuses:
        yield
    assert statuses == [0, 0], Path("log").read_text()


def run_ranks(arguments, count=2):
    """Run Python as several ranks on the CPU, and return their worst status, stdout and stderr."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        with _ranks("gloo", count, arguments, out, err) as statuses:
            pass
        out.seek(0)
        err.seek(0)
        assert None not in statuses, err.read()
        return max(statuses, key=abs), out.read(), err.read()


def assert_saved_its_last_step():
    step = read_metrics()[-1]["step"]
    record = json.loads(Path("run/run.json").read_text())
    assert (record["status"], record["summary"]["steps"]) == ("stopped", step)
    assert checkpoints() == [f"step-{step}"]
