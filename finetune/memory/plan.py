"""The micro-batches worth trying, best first. A rehearsal has the last word."""

import math
from typing import NamedTuple

from finetune.config import Config

# Tokens times width that keep a GPU busy while the host launches the next kernels. More are no
# faster. The bounds are in tokens.
BUSY_ELEMENTS = 2**25
FEWEST_BUSY_TOKENS, MOST_TOKENS = 16384, 65536
# What a block keeps for backward, per token and unit of width, in half precision.
BYTES_PER_ACTIVATION = 36
BYTES_PER_CHECKPOINT = 4


class Plan(NamedTuple):
    micro_batch_size: int
    checkpointing: bool


class Footprint(NamedTuple):
    weight_bytes: int  # of all that does not grow with the batch
    layers: int
    width: int
    row_length: int
    half_precision: bool

    @property
    def busy_rows(self) -> int:
        tokens = min(max(BUSY_ELEMENTS // self.width, FEWEST_BUSY_TOKENS), MOST_TOKENS)
        return max(tokens // self.row_length, 1)

    def estimate_bytes(self, plan: Plan) -> int:
        block = BYTES_PER_ACTIVATION * (1 if self.half_precision else 2)
        kept = (
            self.layers * BYTES_PER_CHECKPOINT + block
            if plan.checkpointing
            else self.layers * block
        )
        tokens = plan.micro_batch_size * self.row_length
        return self.weight_bytes + tokens * self.width * kept

    def fits(self, plan: Plan, available_bytes: int) -> bool:
        return self.estimate_bytes(plan) <= 0.9 * available_bytes


def candidate_plans(
    config: Config, step_rows: int, footprint: Footprint, available_bytes: int | None
) -> list[Plan]:
    """`step_rows` is the most that a step gives one process. `available_bytes` is None on a CPU."""
    size, checkpointing = config.train.micro_batch_size, config.memory.checkpointing
    if available_bytes is None:
        return [Plan(1 if size == "auto" else min(size, step_rows), checkpointing is True)]
    if size == "auto":
        # Even splits, since a short last micro-batch is padded and costs as much as a full one.
        fewest = math.ceil(step_rows / footprint.busy_rows)
        splits = range(fewest, step_rows + 1)
        sizes = sorted({math.ceil(step_rows / parts) for parts in splits}, reverse=True)
        sizes = [rows for rows in sizes if -step_rows % rows <= step_rows / 10]
    else:
        sizes = [min(size, step_rows)]
    options = (False, True) if checkpointing == "auto" else (checkpointing,)
    plans = [Plan(rows, option) for option in options for rows in sizes]
    fitting = [plan for plan in plans if footprint.fits(plan, available_bytes)]
    return fitting or plans[-1:]
