"""Measure how long saving a checkpoint stalls training, on random weights.

    python benchmarks/checkpoint_stall.py pythia-1.4b FOLDER [--saves 3] [KEY=VALUE ...]

The stall is the time from the save's start to the end of the first step after the write, less what
those steps take without one. FOLDER should be on the disk that runs will use.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from finetune.artifacts.checkpoint.store import CheckpointStore, TrainState
from finetune.artifacts.checkpoint.tensors import state_bytes
from finetune.artifacts.checkpoint.writer import CheckpointWriter, restore
from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import Workload
from finetune.config import apply_overrides
from finetune.utils.device import GIB, device_name
from finetune.utils.process import request_expandable_segments

BASELINE_STEPS = 5


def measure(shape: str, folder: Path, saves: int, overrides: list[str]) -> None:
    config = apply_overrides(DEFAULTS | {"parity.every": 0}, overrides)
    trainer = Workload(shape, "full").trainer(config)
    runner, history = trainer.runner, trainer.history
    store = CheckpointStore(folder / "checkpoints")
    writer = CheckpointWriter(store, 1, runner.state)

    def step() -> float:
        start = time.perf_counter()
        trainer.train_step(1)
        history.step = history.tokens  # Checkpoints only need a step number that rises.
        return time.perf_counter() - start

    def time_stall(label: str, job: Callable[[], None]) -> None:
        baseline_s = statistics.median(step() for _ in range(BASELINE_STEPS))
        start = time.perf_counter()
        job()
        steps = [step()]
        while writer.busy:
            steps.append(step())
        stall_s = time.perf_counter() - start - len(steps) * baseline_s
        writer.prune({})
        writer.wait()
        if writer.failure:
            raise writer.failure
        print(
            f"{label}: stall {stall_s:.2f} s over {len(steps)} steps, usually of {baseline_s:.3f} s"
        )

    def save(label: str) -> None:
        state = TrainState({}, {}, trainer.plan, None, runner.loss_scale, history)
        time_stall(label, partial(writer.save, state))
        print(f"  written in {writer.write_s:.1f} s")

    size = state_bytes(runner.state) / GIB
    print(f"{device_name(runner.device)}, {shape}: a checkpoint has {size:.1f} GiB")
    trainer.memory.metrics()
    save("straight from the device")
    time_stall("allocating the host's copy", writer.allocate_snapshot)
    for _ in range(saves):
        save("beside training")
    start = time.perf_counter()
    checkpoint = store.newest_intact()
    assert checkpoint
    verified = time.perf_counter()
    restore(checkpoint, runner.state)
    restored = time.perf_counter()
    print(f"verified in {verified - start:.1f} s, restored in {restored - verified:.1f} s")
    print(trainer.memory.metrics())
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--saves", type=int, default=3)
    args = parser.parse_intermixed_args()
    request_expandable_segments()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        measure(args.shape, Path(scratch), args.saves, args.overrides)
