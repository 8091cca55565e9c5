"""Kill runs at random moments, resume them, and compare them with an uninterrupted run.

    python benchmarks/faults.py [--runs 100] [--processes 1] [--seed 0] [KEY=VALUE ...]

It runs on the CPU, where the weights and every logged loss must be the same bit for bit. Each start
is forked from this process, which has done the imports.
"""

import argparse
import importlib
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune.artifacts.history import read_metrics
from finetune.cli import main

SAMPLE = Path(__file__).resolve().parents[1] / "data" / "orders.jsonl"
EXAMPLES = 24
# These give more than three epochs, each with a short last step.
SETTINGS = (
    *("data.max_length=128", "data.eval_fraction=0.2", "train.batch_size=5", "train.steps=10"),
    *("checkpoint.every=2", "checkpoint.keep=1", "eval.every=3", "parity.tokens=1"),
    "wandb.mode=disabled",
)
SIGNALS = (*[signal.SIGKILL] * 6, signal.SIGTERM, signal.SIGINT)
DURING_SAVE = 0.35  # This fraction of the kills waits for a save to begin.
KILL_AGAIN = 0.25  # This fraction of the restarts is killed too.
TIMEOUT_S = 300


class Launch:
    """One start of a run, with all its processes."""

    def __init__(self, arguments: list[str], processes: int, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.started = time.monotonic()
        self.statuses: dict[int, int] = {}
        self.pids = [
            os.fork() or _train(arguments, r, processes, port, log) for r in range(processes)
        ]

    def running(self) -> bool:
        for pid in set(self.pids) - set(self.statuses):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                self.statuses[pid] = os.waitstatus_to_exitcode(ended[1])
        return len(self.statuses) < len(self.pids)

    def wait(self, until: Callable[[], bool] = bool) -> bool:
        """Wait for `until` or the run's end, and return whether it is still running."""
        while self.running() and not until():
            if time.monotonic() - self.started > TIMEOUT_S:
                self.send(signal.SIGKILL)
                raise TimeoutError("a run hangs")
            time.sleep(0.001)
        return self.running()

    def send(self, signum: int) -> None:
        for pid in set(self.pids) - set(self.statuses):
            os.kill(pid, signum)


def _train(arguments: list[str], rank: int, processes: int, port: int, log: Path) -> int:
    status = 1
    try:
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        if processes > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            os.environ.update(WORLD_SIZE=str(processes), LOCAL_WORLD_SIZE=str(processes))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        status = main(arguments)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def outcome(folder: Path) -> dict[str, Any]:
    curves = [
        {key: value for key, value in record.items() if key.startswith(("step", "train/", "eval/"))}
        for record in read_metrics(folder)
    ]
    return {
        "weights": (folder / "model" / "model.safetensors").read_bytes(),
        "metrics": curves,
        "checkpoints": sorted(path.name for path in (folder / "checkpoints").iterdir()),
    }


def kill(launch: Launch, folder: Path, seconds: float, rng: random.Random) -> str | None:
    """Signal the run at a random time. Return what was sent and when, or None if it had ended."""

    def saving() -> list[str]:
        parts = {"a checkpoint": "checkpoints/*.partial", "the export": "model*.partial"}
        return [name for name, pattern in parts.items() if any(folder.glob(pattern))]

    signum, moment = rng.choice(SIGNALS), launch.started + rng.uniform(0, seconds)
    during_save, delay_s = rng.random() < DURING_SAVE, rng.expovariate(100)
    if during_save and launch.wait(lambda: time.monotonic() > moment and bool(saving())):
        moment = time.monotonic() + delay_s
    if not launch.wait(lambda: time.monotonic() > moment):
        return None
    launch.send(signum)
    during = saving()
    launch.wait()
    return f"{signum.name}{f' during {during[0]}' if during else ''}"


def run(runs: int, processes: int, seed: int, overrides: list[str], scratch: Path) -> bool:
    data, folder, log = scratch / "data.jsonl", scratch / "run", scratch / "log"
    data.write_text("".join(SAMPLE.read_text().splitlines(keepends=True)[:EXAMPLES]))
    keys = [*SETTINGS, f"data.train={data}", *overrides, f"output={folder}"]
    os.environ["FINETUNE_CACHE"] = str(scratch / "cache")

    def start() -> Launch:
        return Launch(["train", "--config", "neox.yaml", *keys], processes, log)

    def finish() -> float:
        (launch := start()).wait()
        if any(launch.statuses.values()):
            sys.exit(f"{log.read_text()}\na start ended with {list(launch.statuses.values())}")
        return time.monotonic() - launch.started

    seconds, expected = finish(), outcome(folder)
    rng, kills, matched, done = random.Random(seed), Counter[str](), 0, 0
    while done < runs:
        shutil.rmtree(folder, ignore_errors=True)
        log.unlink()
        sent = [kill(start(), folder, seconds, rng)]
        if not sent[0]:
            continue
        while rng.random() < KILL_AGAIN:
            sent.append(kill(start(), folder, seconds / 2, rng))
        finish()
        actual = outcome(folder)
        wrong = [name for name in expected if actual[name] != expected[name]]
        kills.update(filter(None, sent))
        matched, done = matched + (not wrong), done + 1
        verdict = f"OTHER {' and '.join(wrong)}\n{log.read_text()}" if wrong else "the same"
        print(f"{done}: {', '.join(filter(None, sent))}: {verdict}", flush=True)
    for kind, count in sorted(kills.items()):
        print(f"{count:4} {kind}")
    print(
        f"{matched} of {runs} runs ended on the unbroken run's weights, after {kills.total()} kills"
    )
    return matched == runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    importlib.import_module("finetune.training.job")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not run(args.runs, args.processes, args.seed, args.overrides, Path(scratch)))
