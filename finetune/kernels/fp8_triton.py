"""`fp8.cast_both_ways` as one Triton kernel, which can apply GELU or its slope on the way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.kernels.gelu_triton import gelu_and_slope

ROWS, COLUMNS, WARPS = 128, 64, 8  # of a tile
Casts = tuple[Tensor, Tensor, Tensor]


@triton.jit
def fp8_cast_kernel(  # type: ignore[no-untyped-def]
    matrix, before, scale, data, transposed, sums, words_a_column, columns,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, SUMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`transposed` is seen as words of four rows. Triton 3.6 loses bytes that it transposes."""
    word = tl.program_id(1).to(tl.int64) * (ROWS // 4) + tl.arange(0, ROWS // 4)[:, None]
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (word < words_a_column) & (column[None, :] < columns)
    words, total = tl.zeros(inside.shape, tl.int32), tl.zeros(inside.shape, tl.float32)
    for byte in tl.static_range(4):
        place = (4 * word + byte) * columns + column[None, :]
        values = tl.load(matrix + place, inside, 0.0).to(tl.float32)
        if before is not None:
            x = tl.load(before + place, inside, 0.0).to(tl.float32)
            values *= gelu_and_slope(x, A, B, C)[1]
        elif A != 0:
            values = gelu_and_slope(values, A, B, C)[0]
        total += values
        rounded = (values * tl.load(scale)).to(data.dtype.element_ty)  # which saturates
        tl.store(data + place, rounded, inside)
        words |= rounded.to(tl.uint8, bitcast=True).to(tl.int32) << 8 * byte
    tl.store(transposed + column[None, :] * words_a_column + word, words, inside)
    if SUMS:
        tl.store(sums + tl.program_id(1) * columns + column, tl.sum(total, 0), column < columns)


def _empty(matrix: Tensor, _: Any, dtype: torch.dtype, summed: bool, *__: Any) -> Casts:
    rows, columns = matrix.shape
    return (
        matrix.new_empty(rows, columns, dtype=dtype),
        matrix.new_empty(columns, rows, dtype=dtype),
        matrix.new_empty(-(-rows // ROWS) if summed else 0, columns, dtype=torch.float32),
    )


@torch.library.custom_op("finetune::fp8_cast", mutates_args=())
def cast_both_ways(
    matrix: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    summed: bool,
    fit: list[float] | None,
    before: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """With a `fit`, GELU of the matrix, or the matrix times GELU's slope at `before`.

    The last result has partial sums of the columns before the cast, if they are to be `summed`.
    """
    (data, transposed, sums), (rows, columns) = _empty(matrix, scale, dtype, summed), matrix.shape
    fp8_cast_kernel[triton.cdiv(columns, COLUMNS), triton.cdiv(rows, ROWS)](
        matrix.contiguous(), None if before is None else before.contiguous(), scale,
        data, transposed.view(torch.int32), sums, rows // 4, columns,
        *(fit or (0, 0, 0)), summed, ROWS, COLUMNS, num_warps=WARPS,
    )  # fmt: skip
    return data, transposed, sums


cast_both_ways.register_fake(_empty)
