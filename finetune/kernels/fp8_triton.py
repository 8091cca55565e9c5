"""`fp8.cast_both_ways` as one Triton kernel, which reads the matrix once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

SIDE = 128  # of a tile


@triton.jit
def fp8_cast_kernel(  # type: ignore[no-untyped-def]
    matrix, scale, data, transposed, rows, columns, SIDE: tl.constexpr
):
    row = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    column = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(matrix + row * columns + column, inside).to(tl.float32) * tl.load(scale)
    values = values.to(data.dtype.element_ty)  # which saturates
    tl.store(data + row * columns + column, values, inside)
    tl.store(transposed + column * rows + row, values, inside)


def _empty(matrix: Tensor, _: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = matrix.shape
    return (
        matrix.new_empty(rows, columns, dtype=dtype),
        matrix.new_empty(columns, rows, dtype=dtype),
    )


@torch.library.custom_op("finetune::fp8_cast", mutates_args=())
def cast_both_ways(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    casts, (rows, columns) = _empty(matrix, scale, dtype), matrix.shape
    grid = triton.cdiv(columns, SIDE), triton.cdiv(rows, SIDE)
    fp8_cast_kernel[grid](matrix.contiguous(), scale, *casts, rows, columns, SIDE, num_warps=8)
    return casts


cast_both_ways.register_fake(_empty)
