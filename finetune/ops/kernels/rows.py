"""Gather or scatter the rows of a matrix, and shift, scale and cast them in the same pass."""

import torch
from torch import Tensor

from finetune.utils.device import has_triton


def copy_rows(
    source: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
    offset: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Set `out[scatter] = (source[gather] - offset) * factors`, and return `out`.

    `gather`, `scatter` and `factors` are [rows], and `offset` is [columns]. Each may be left out.
    The indices in `scatter` must be distinct.
    """
    if has_triton(source.device):
        from finetune.ops.kernels import rows_triton

        rows_triton.copy_rows(source, out, gather, scatter, offset, factors)
        return out
    rows = source if gather is None else source.index_select(0, gather)
    if offset is not None and factors is None and scatter is None:
        return torch.sub(rows, offset, out=out)  # The source may be too large to copy.
    rows = rows if offset is None else rows - offset
    rows = rows if factors is None else rows * factors[:, None]
    return out.copy_(rows) if scatter is None else out.index_copy_(0, scatter, rows.to(out.dtype))
