"""Stochastic rounding from fp32 to half precision, so that small updates count on average.

A checkpoint that was published in half precision starts on that grid. Rounding to the nearest value
would hide every update from the matmuls until it had grown to half an ulp. Dithering gives each
weight its own threshold for rounding up, fixed by its index, so nothing is random or stored.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# Divided by 2**16, these are the steps of a two-dimensional low-discrepancy sequence.
ROW_STEP, COLUMN_STEP = 49471, 37345


def dithered(matrix: Tensor, dtype: torch.dtype, first_row: int = 0) -> Tensor:
    """Round [rows, columns] to `dtype`, with no gradient. Representable values stay as they are.

    A shard that starts at `first_row` is rounded as it would be in the whole matrix.
    """
    if matrix.dtype != torch.float32 or dtype == torch.float32:
        return matrix.to(dtype)
    rows, columns = (torch.arange(side, device=matrix.device) for side in matrix.shape)
    rows = ((rows + first_row) * ROW_STEP & 0xFFFF).int()
    columns = (columns * COLUMN_STEP & 0xFFFF).int()
    dropped = DROPPED_BITS[dtype]
    noise = ((rows[:, None] + columns) & 0xFFFF) >> (16 - dropped)
    return stochastic_round(noise, matrix, dtype)


def stochastic_round(noise: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 `values` by adding uniform int `noise` of the same shape to the dropped bits."""
    kept_bits = -(1 << DROPPED_BITS[dtype])
    return ((values.view(torch.int32) + noise) & kept_bits).view(torch.float32).to(dtype)


@cache
def compiled_dithered() -> Callable[..., Tensor]:
    """Return `dithered` compiled into one kernel, for use outside a compiled block."""
    return torch.compile(dithered, fullgraph=True, dynamic=True)
