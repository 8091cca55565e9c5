"""`fp8.cast_both_ways` as one Triton kernel, which can apply GELU or its slope on the way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.ops.kernels.gelu_triton import gelu_and_slope

ROWS, COLUMNS, WARPS = 128, 64, 8  # of a tile
FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
# Four numbers to one word. With Triton 3.6, bytes that are taken singly from a cast come out wrong.
PACK = """{ .reg .b16 low, high;
cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
mov.b32 $0, {low, high}; }"""
Casts = tuple[Tensor, Tensor, Tensor]


@triton.jit
def _row(  # type: ignore[no-untyped-def]
    matrix, before, scale, data, place, inside, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr
):
    """Store the values at `place` in fp8, and give them as they were before the scale."""
    values = tl.load(matrix + place, inside, 0.0).to(tl.float32)
    if before is not None:
        values *= gelu_and_slope(tl.load(before + place, inside, 0.0).to(tl.float32), A, B, C)[1]
    elif A != 0:
        values = gelu_and_slope(values, A, B, C)[0]
    tl.store(data + place, (values * scale).to(data.dtype.element_ty), inside)  # which saturates
    return values


@triton.jit
def fp8_cast_kernel(  # type: ignore[no-untyped-def]
    matrix, before, scales, data, transposed, sums, words_a_column, columns,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, SUMS: tl.constexpr, PACK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`transposed` is seen as words of four rows."""
    word = tl.program_id(1).to(tl.int64) * (ROWS // 4) + tl.arange(0, ROWS // 4)[:, None]
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (word < words_a_column) & (column[None, :] < columns)
    place, scale = 4 * word * columns + column[None, :], tl.load(scales)
    a = _row(matrix, before, scale, data, place, inside, A, B, C)
    b = _row(matrix, before, scale, data, place + columns, inside, A, B, C)
    c = _row(matrix, before, scale, data, place + 2 * columns, inside, A, B, C)
    d = _row(matrix, before, scale, data, place + 3 * columns, inside, A, B, C)
    words = tl.inline_asm_elementwise(
        PACK, "=r,r,r,r,r", [a * scale, b * scale, c * scale, d * scale], tl.int32, True, 1
    )
    tl.store(transposed + column[None, :] * words_a_column + word, words, inside)
    if SUMS:
        total = tl.sum(a + b + c + d, 0)
        tl.store(sums + tl.program_id(1) * columns + column, total, column < columns)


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
        *(fit or (0, 0, 0)), summed, PACK.replace("FORMAT", FORMATS[dtype]),
        ROWS, COLUMNS, num_warps=WARPS,
    )  # fmt: skip
    return data, transposed, sums


cast_both_ways.register_fake(_empty)
