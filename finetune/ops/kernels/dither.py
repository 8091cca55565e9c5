"""Round an fp32 matrix to half precision so that small changes to it count on average.

A checkpoint that was published in half precision starts on that grid. Rounding to the nearest value
would hide every update from the matmuls until it had grown to half a step. Here each weight rounds
up at a threshold of its own, which follows from its place, so nothing is random or stored.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# Over 2**16, these are the steps of a sequence that covers the plane evenly.
ROW_STEP, COLUMN_STEP = 49471, 37345


def dithered(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """A value that `dtype` has stays as it is. No gradient flows through it."""
    if matrix.dtype != torch.float32 or dtype == torch.float32:
        return matrix.to(dtype)
    rows, columns = (torch.arange(side, device=matrix.device) for side in matrix.shape)
    rows, columns = (rows * ROW_STEP & 0xFFFF).int(), (columns * COLUMN_STEP & 0xFFFF).int()
    dropped = DROPPED_BITS[dtype]
    noise = ((rows[:, None] + columns) & 0xFFFF) >> (16 - dropped)
    return rounded_by(noise, matrix, dtype)


def rounded_by(noise: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 `values` in half precision. Noise in the dropped bits carries with the right odds."""
    kept = -(1 << DROPPED_BITS[dtype])
    return ((values.view(torch.int32) + noise) & kept).view(torch.float32).to(dtype)


@cache
def compiled_dithered() -> Callable[[Tensor, torch.dtype], Tensor]:
    """As one kernel, for use outside a compiled block."""
    return torch.compile(dithered, fullgraph=True, dynamic=True)
