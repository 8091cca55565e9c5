"""Check that what `finetune plan` accepts really fits, on seeded random configurations.

    python benchmarks/plan_promise.py results.jsonl [--runs 30] [--only 3,17] [KEY=VALUE ...]

Each run has a few layers of a shape, a length and a method, and draws a `memory.limit_gib` until
the plan accepts it. In a process of its own, it then trains, evaluates, checks parity and saves a
checkpoint. Runs share the GPU as far as their limits allow, so their seconds are no timings.

The exit status is 1 if an accepted run fails, or if its estimate is over 10% off its peak.
"""

import argparse
import io
import json
import math
import multiprocessing
import os
import random
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from finetune.artifacts.checkpoint.store import CheckpointStore, TrainState
from finetune.artifacts.checkpoint.writer import CheckpointWriter
from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import Workload
from finetune.cli.plan import plan_report
from finetune.config import Config, apply_overrides, with_values
from finetune.utils.console import console_log
from finetune.utils.device import GIB
from finetune.utils.errors import first_line
from finetune.utils.process import request_expandable_segments

# The runs take these shapes in turn, with a few layers that include every kind.
LAYERS = {
    "qwen3.5-0.8b": 4,
    "gemma-3-1b": 6,
    "qwen3-30b-a3b": 2,
    "olmo-2-1b": 2,
    "llama-3.1-8b": 2,
    "pythia-410m": 6,
    "gemma-4-e2b": 5,
    "gpt-oss-20b": 2,
    "llama-3.2-1b": 2,
    "qwen3-0.6b": 4,
    "phi-4-mini": 3,
}
METHODS: dict[str, dict[str, Any]] = {
    "full": {},
    "LoRA": {"lora.rank": 16},
    "QLoRA": {"lora.rank": 16, "model.quantization": "nf4"},
}
FIRST_METHODS = "full", "QLoRA", "full", "LoRA"  # Full training often has to give way to LoRA.
SEQ_LENS = 512, 65536
LIMIT_PER_NEEDED = 0.92, 2.0
STEPS, MAX_STEP_TOKENS = 2, 32768
MAX_CHECKPOINT_GIB, AMPLE_GIB = 6, 1000
CONTEXT_GIB = 1  # A process takes this much of the GPU outside its allocator.
MAX_ERROR = 0.1
CHOICES = ("micro_batch_size", "checkpointing", "tiles", "offload", "attention", "cuda_graphs")

Record = dict[str, Any]


def on_log_scale(share: float, low: float, high: float) -> float:
    return low * (high / low) ** share


def candidates(run: int, seed: int) -> Iterator[tuple[str, int]]:
    """Yield a run's method and length, and then ever smaller ones in case it is too large."""
    # Steps of the golden ratio spread any number of runs evenly over the lengths.
    share = (random.Random(seed).random() + run * (math.sqrt(5) - 1) / 2) % 1
    seq_len, methods = on_log_scale(share, *SEQ_LENS), list(METHODS)
    for method in methods[methods.index(FIRST_METHODS[run % len(FIRST_METHODS)]) :]:
        yield method, 64 * round(seq_len / 64)
    while (seq_len := seq_len / 2) >= SEQ_LENS[0]:
        yield methods[-1], 64 * round(seq_len / 64)


def draw(run: int, args: argparse.Namespace, folder: Path) -> tuple[list[Record], Config, Workload]:
    """Draw a configuration, and limits until the plan accepts one. Return a record of each."""
    rng, shapes = random.Random(f"{args.seed} {run}"), args.shape or list(LAYERS)
    shape, rows = shapes[(run - 1) % len(shapes)], rng.choice([1, 2, 4, 8])
    workload = Workload(shape, rng.choice(["full", "mixed"]), LAYERS.get(shape, 2))
    for method, seq_len in candidates(run, args.seed):
        keys = {"model.name": str(folder), "data.max_length": seq_len, "train.steps": STEPS}
        keys["train.batch_size"] = min(rows, max(MAX_STEP_TOKENS // seq_len, 1))
        config = apply_overrides(DEFAULTS | keys | METHODS[method], args.overrides)
        workload.architecture(config).save_pretrained(folder)
        report = plan_report(with_values(config, {"memory.limit_gib": AMPLE_GIB}), 1)
        needed = report["needed_gib"]
        if needed <= args.max_gib and report["checkpoint_gib"] <= MAX_CHECKPOINT_GIB:
            break
    else:
        raise RuntimeError(f"{shape} needs more than {args.max_gib} GiB. Raise --max-gib.")
    drawn = {"run": run, "seed": args.seed, **workload._asdict(), "method": method}
    drawn |= {"rows": config.train.batch_size, "seq_len": config.data.max_length}
    records = []
    while True:
        limit = round(needed * on_log_scale(rng.random(), *LIMIT_PER_NEEDED), 2)
        report = plan_report(config := with_values(config, {"memory.limit_gib": limit}), 1)
        sizes = {"needed_gib": needed, "limit_gib": limit, "planned_gib": report["estimate_gib"]}
        records.append(drawn | sizes | {"outcome": "accepted" if report["fits"] else "refused"})
        if report["fits"]:
            return records, config, workload
        if limit >= needed:
            raise RuntimeError(f"the plan refuses {limit} GiB, yet says that it needs {needed}")


def train(config: Config, workload: Workload, folder: Path) -> Record:
    trainer = workload.trainer(config)
    trainer.train()
    runner, history = trainer.runner, trainer.history
    store = CheckpointStore(folder / "checkpoints")
    with closing(CheckpointWriter(store, 1, runner.state)) as writer:
        writer.save(TrainState({}, {}, trainer.plan, None, runner.loss_scale, history))
        writer.wait()
    if writer.failure:
        raise writer.failure
    last = history.records[-1]
    result = {key.removeprefix("memory/"): n for key, n in trainer.memory.metrics().items()}
    if peak := result.get("allocated_gib"):
        result["estimate_error"] = trainer.plan.to_json()["estimated_gib"] / peak - 1
    return result | {
        "outcome": "ran",
        "choices": trainer.plan.to_json(),
        "eval_loss": last["eval/loss"],
        "parity": {key: value for key, value in last.items() if key.startswith("parity/")},
        "parity_failures": history.failed_checks,
    }


def train_with_log(config: Config, workload: Workload, folder: Path) -> Record:
    with redirect_stderr(io.StringIO()) as log, console_log():
        try:
            result = train(config, workload, folder)
        except Exception as error:
            traceback.print_exc()
            outcome = "out of memory" if "out of memory" in str(error) else "failed"
            result = {"outcome": outcome, "error": first_line(error)}
    return result | {"retried": "plan does not fit" in log.getvalue(), "log": log.getvalue()}


class SharedGpu:
    """Admits runs while their limits fit on the GPU together, and any run that is alone."""

    def __init__(self, jobs: int) -> None:
        free = torch.cuda.mem_get_info()[0] / GIB if torch.cuda.is_available() else math.inf
        self._gib, self._limits = free - jobs * CONTEXT_GIB, list[float]()
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, gib: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._limits or sum(self._limits, gib) <= self._gib)
            self._limits.append(gib)
        try:
            yield
        finally:
            with self._changed:
                self._limits.remove(gib)
                self._changed.notify_all()


def run_one(run: int, args: argparse.Namespace, gpu: SharedGpu, deadline: float) -> list[Record]:
    """Draw and train in one new process. Nothing is returned for a run that starts too late."""
    if time.monotonic() > deadline:
        return []
    records: list[Record] = [{"run": run}]
    spawn = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawn) as process:
        try:
            records, config, workload = process.submit(draw, run, args, Path(scratch)).result()
            with gpu.holding(records[-1]["limit_gib"]), process:  # Its exit frees the memory.
                if (start := time.monotonic()) > deadline:
                    return []
                result = process.submit(train_with_log, config, workload, Path(scratch)).result()
            records[-1] |= result | {"seconds": time.monotonic() - start}
        except Exception as error:  # The planner raised, or the process died.
            log = traceback.format_exc()
            records[-1] |= {"outcome": "failed", "error": first_line(error), "log": log}
    return records


def describe(record: Record) -> str:
    parts = ["{run}: {outcome}" + ", RETRIED" * record.get("retried", False)]
    if "shape" in record:
        parts.append("{shape} x{layers}, {method}, {rows} {lengths} rows of {seq_len}")
        parts.append("limit {limit_gib:.2f}, needs {needed_gib:.2f}")
    if choices := record.get("choices"):
        parts.append(" ".join(f"{key}={{choices[{key}]}}" for key in CHOICES if key in choices))
        if "estimate_error" in record:
            parts.append(
                "{choices[estimated_gib]:.2f} GiB estimated ({estimate_error:+.1%}), "
                "{allocated_gib:.2f} allocated, {reserved_gib:.2f} reserved, "
                "{driver_allocations} driver allocations"
            )
        parts.append("parity FAILED" if record["parity_failures"] else "parity holds")
    parts += ["{error:.200}"] * ("error" in record) + ["{seconds:.0f} s"] * ("seconds" in record)
    return "; ".join(parts).format(**record)


def summarize(records: list[Record], wanted: int) -> bool:
    """Print the totals, and return True if the plan kept its promise."""
    accepted = [record for record in records if record["outcome"] != "refused"]
    ran = [record for record in accepted if record["outcome"] == "ran"]
    print(
        f"{len(ran)} ran, {len(accepted) - len(ran)} failed, {wanted - len(accepted)} were not "
        f"started, and {len(records) - len(accepted)} draws were refused; "
        f"{sum(record['retried'] for record in ran)} were retried, and "
        f"{sum(record['parity_failures'] > 0 for record in ran)} failed parity"
    )
    errors = {r["run"]: r["estimate_error"] for r in ran if "estimate_error" in r}
    too_far = sorted(run for run, error in errors.items() if abs(error) > MAX_ERROR)
    if errors:
        worst = max(errors, key=lambda run: abs(errors[run]))
        print(f"worst estimate: {errors[worst]:+.1%} in run {worst}; too far off: {too_far}")
    return bool(ran) and len(ran) == len(accepted) and not too_far


def main(args: argparse.Namespace) -> bool:
    request_expandable_segments()
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    runs, records = args.only or range(1, args.runs + 1), list[Record]()
    jobs, deadline = min(args.jobs, len(runs)), time.monotonic() + args.seconds
    gpu, printing = SharedGpu(jobs), threading.Lock()

    def run_and_report(run: int) -> None:
        for record in run_one(run, args, gpu, deadline):
            with printing:
                records.append(record)
                print(json.dumps(record), file=results, flush=True)
                print(describe(record), flush=True)

    with args.results.open("a") as results, ThreadPoolExecutor(jobs) as threads:
        list(threads.map(run_and_report, runs))
    return summarize(records, len(runs))


def run_numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=Path, help="a JSONL file, to which each draw is appended with its log")
    add("overrides", nargs="*", metavar="KEY=VALUE")
    add("--runs", type=int, default=30, help="how many accepted configurations to run")
    add("--only", type=run_numbers, metavar="LIST", help="repeat these runs")
    add("--seed", type=int, default=0)
    add("--shape", action="append", choices=SHAPES, help="draw only this shape; may be repeated")
    add("--max-gib", type=float, default=9, help="shrink a configuration that needs more")
    add("--jobs", type=int, default=max((os.cpu_count() or 1) - 2, 1), help="processes at once")
    add("--seconds", type=float, default=math.inf, help="start no run after this time")
    args = parser.parse_intermixed_args()
    if min(args.runs, args.jobs) < 1:
        parser.error("--runs and --jobs must be at least 1")
    sys.exit(0 if main(args) else 1)
