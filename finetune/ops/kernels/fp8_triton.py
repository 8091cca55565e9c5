"""`fp8.cast_transpose` as one Triton kernel, which can fuse GELU's forward or backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.ops.kernels.mlp_triton import gelu_and_slope

BLOCK_M, BLOCK_N, NUM_WARPS = 128, 64, 8  # one program casts a BLOCK_M x BLOCK_N tile
FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
# This PTX packs four fp8 values into an int32. Triton 3.6 gets single bytes of a cast wrong.
PACK = """{ .reg .b16 low, high;
cvt.rn.satfinite.FORMATx2.f32 low, $2, $1;
cvt.rn.satfinite.FORMATx2.f32 high, $4, $3;
mov.b32 $0, {low, high}; }"""
Casts = tuple[Tensor, Tensor, Tensor]


@triton.jit
def _cast_row(  # type: ignore[no-untyped-def]
    matrix, gelu_in, scale, data, index, mask, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr
):
    """Store the values at `index` scaled and in fp8, and return them unscaled."""
    values = tl.load(matrix + index, mask, 0.0).to(tl.float32)
    if gelu_in is not None:
        values *= gelu_and_slope(tl.load(gelu_in + index, mask, 0.0).to(tl.float32), A, B, C)[1]
    elif A != 0:
        values = gelu_and_slope(values, A, B, C)[0]
    tl.store(data + index, (values * scale).to(data.dtype.element_ty), mask)  # the cast saturates
    return values


@triton.jit
def fp8_cast_kernel(  # type: ignore[no-untyped-def]
    matrix, gelu_in, scales, data, transposed, sums, column_words, columns,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, SUMS: tl.constexpr, PACK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Cast one tile. `transposed` is addressed in int32 words, each of four rows of `matrix`."""
    word = tl.program_id(1).to(tl.int64) * (BLOCK_M // 4) + tl.arange(0, BLOCK_M // 4)[:, None]
    column = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (word < column_words) & (column[None, :] < columns)
    index, scale = 4 * word * columns + column[None, :], tl.load(scales)
    a = _cast_row(matrix, gelu_in, scale, data, index, mask, A, B, C)
    b = _cast_row(matrix, gelu_in, scale, data, index + columns, mask, A, B, C)
    c = _cast_row(matrix, gelu_in, scale, data, index + 2 * columns, mask, A, B, C)
    d = _cast_row(matrix, gelu_in, scale, data, index + 3 * columns, mask, A, B, C)
    words = tl.inline_asm_elementwise(
        PACK, "=r,r,r,r,r", [a * scale, b * scale, c * scale, d * scale], tl.int32, True, 1
    )
    tl.store(transposed + column[None, :] * column_words + word, words, mask)
    if SUMS:
        total = tl.sum(a + b + c + d, 0)
        tl.store(sums + tl.program_id(1) * columns + column, total, column < columns)


def _empty(matrix: Tensor, _: Any, dtype: torch.dtype, do_sum: bool, *__: Any) -> Casts:
    rows, columns = matrix.shape
    return (
        matrix.new_empty(rows, columns, dtype=dtype),
        matrix.new_empty(columns, rows, dtype=dtype),
        matrix.new_empty(-(-rows // BLOCK_M) if do_sum else 0, columns, dtype=torch.float32),
    )


@torch.library.custom_op("finetune::fp8_cast", mutates_args=())
def cast_transpose(
    matrix: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    do_sum: bool,
    gelu_fit: list[float] | None,
    gelu_input: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return [rows, columns] times a scalar in fp8, its transpose, and per-tile column sums.

    Given `gelu_fit`, cast `gelu(matrix)` instead. Given also `gelu_input`, [rows, columns], cast
    `matrix * gelu'(gelu_input)`. The sums are taken before scaling, and only if `do_sum` is set.
    """
    (data, transposed, sums), (rows, columns) = (_empty(matrix, scale, dtype, do_sum), matrix.shape)
    fp8_cast_kernel[triton.cdiv(columns, BLOCK_N), triton.cdiv(rows, BLOCK_M)](
        matrix.contiguous(), None if gelu_input is None else gelu_input.contiguous(), scale,
        data, transposed.view(torch.int32), sums, rows // 4, columns,
        *(gelu_fit or (0, 0, 0)), do_sum, PACK.replace("FORMAT", FORMATS[dtype]),
        BLOCK_M, BLOCK_N, num_warps=NUM_WARPS,
    )  # fmt: skip
    return data, transposed, sums


cast_transpose.register_fake(_empty)
