"""Measure the speed that fp16 blocks lose against bf16 ones, on random weights.

    python benchmarks/precision_cost.py pythia-160m fp16 [KEY=VALUE ...]

Two trainers take turns in one process. A card's clock and its host's speed drift by more than the
difference between them, so separate runs cannot be compared.
"""

import argparse
import statistics
import time

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import Workload
from finetune.config import apply_overrides
from finetune.training.loop import Trainer
from finetune.utils.device import device_name

STEPS_PER_TURN = 3  # The first is not timed: the other trainer set the GPU's clock speed.


def build(shape: str, blocks: str, overrides: list[str]) -> Trainer:
    values = {"train.precision": "bf16", "train.block_precision": blocks, "parity.every": 0}
    return Workload(shape, "full").trainer(apply_overrides(DEFAULTS | values, overrides))


def build_pair(shape: str, blocks: str, overrides: list[str]) -> tuple[Trainer, Trainer]:
    """Build a bf16 trainer and an fp16 one, with the same backend and micro-batch size."""
    bf16 = build(shape, "bf16", overrides)
    same = [
        f"attention.backend={bf16.runner.model.kernels.attention}",
        f"train.micro_batch_size={bf16.runner.shape.batch_size}",
    ]
    return bf16, build(shape, blocks, [*overrides, *same])


def time_turn(trainer: Trainer) -> float:
    steps = range(1, STEPS_PER_TURN + 1)
    return statistics.mean([trainer.train_step(step)["perf/tokens_per_s"] for step in steps][1:])


def compare(bf16: Trainer, fp16: Trainer, seconds: float) -> str:
    for trainer in (bf16, fp16):
        time_turn(trainer)
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 2 or time.perf_counter() < end:
        order = -1 if len(rounds) % 2 else 1
        rounds.append([time_turn(trainer) for trainer in (bf16, fp16)[::order]][::order])
    costs = [1 - fp16_rate / bf16_rate for bf16_rate, fp16_rate in rounds]
    error = statistics.stdev(costs) / len(costs) ** 0.5
    bf16_rate, fp16_rate = map(statistics.mean, zip(*rounds, strict=True))
    runner = bf16.runner
    return (
        f"{device_name(runner.device)}, {runner.model.kernels.attention}, "
        f"micro-batches of {runner.shape.batch_size}: "
        f"{bf16_rate:,.0f} tokens/s in bf16, {fp16_rate:,.0f} in fp16; cost "
        f"{statistics.mean(costs):.1%} (standard error {error:.1%}, {len(rounds)} rounds)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("blocks", choices=("fp16-attention", "fp16"))
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    print(compare(*build_pair(args.shape, args.blocks, args.overrides), args.seconds))
