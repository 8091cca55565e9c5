"""What fp16 blocks cost beside bf16 ones, on random weights.

    python benchmarks/precision_cost.py pythia-160m fp16 [KEY=VALUE ...]

Two trainers take turns in one process. A card's clock and its host's speed drift by more than the
difference between them, so separate runs cannot be compared.
"""

import argparse
import statistics
import time

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import random_corpus, random_model
from finetune.config import apply_overrides
from finetune.distributed import join_group
from finetune.training.loop import Trainer
from finetune.training.setup import prepare
from finetune.utils.device import device_name

STEPS_A_TURN = 3  # the first is not timed: it runs at the clock that the other trainer left


def build(shape: str, blocks: str, overrides: list[str]) -> Trainer:
    values = {"train.precision": "bf16", "train.block_precision": blocks, "parity.every": 0}
    config = apply_overrides(DEFAULTS | values, overrides)
    group = join_group()
    corpus = random_corpus("full", config)
    model = random_model(shape, config, group.device)
    return Trainer(config, corpus, prepare(config, corpus, model, group))


def build_pair(shape: str, blocks: str, overrides: list[str]) -> tuple[Trainer, Trainer]:
    """In bf16 and with the cure, on the same backend and micro-batch."""
    plain = build(shape, "bf16", overrides)
    same = [
        f"attention.backend={plain.runner.model.kernels.attention}",
        f"train.micro_batch_size={plain.runner.shape.batch_size}",
    ]
    return plain, build(shape, blocks, [*overrides, *same])


def turn(trainer: Trainer) -> float:
    steps = range(1, STEPS_A_TURN + 1)
    return statistics.mean([trainer.train_step(step)["perf/tokens_per_s"] for step in steps][1:])


def race(plain: Trainer, cured: Trainer, seconds: float) -> str:
    for trainer in (plain, cured):
        turn(trainer)
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 2 or time.perf_counter() < end:
        order = -1 if len(rounds) % 2 else 1
        rounds.append([turn(trainer) for trainer in (plain, cured)[::order]][::order])
    costs = [1 - with_cure / without for without, with_cure in rounds]
    error = statistics.stdev(costs) / len(costs) ** 0.5
    without, with_cure = map(statistics.mean, zip(*rounds, strict=True))
    runner = plain.runner
    return (
        f"{device_name(runner.device)}, {runner.model.kernels.attention}, "
        f"micro-batches of {runner.shape.batch_size}: "
        f"{without:,.0f} tokens/s in bf16, {with_cure:,.0f} with the cure; cost "
        f"{statistics.mean(costs):.1%} (standard error {error:.1%}, {len(rounds)} rounds)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("blocks", choices=("fp16-attention", "fp16"))
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    print(race(*build_pair(args.shape, args.blocks, args.overrides), args.seconds))
