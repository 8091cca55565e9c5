"""`frozen_fp8.scaled_matmul` in Triton, with the scales, LoRA and the bias in its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from finetune.ops.kernels.tiles_triton import count_programs, tile_index, tile_product
from finetune.utils.device import is_hopper

# These are BLOCK_M, BLOCK_N and BLOCK_K. Ada has under half of Hopper's shared memory.
HOPPER_TILES, SMALL_TILES = (128, 256, 128), (128, 128, 64)
BLOCK_RANK = 16
TRANSPOSED_TILE = 128


@triton.jit
def fp8_matmul_kernel(  # type: ignore[no-untyped-def]
    out, left, left_scales, right, right_scales, low_left, low_right, bias, M, N, K,
    RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_RANK: tl.constexpr, NUM_SMS: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    # The epilogue has its own counter, so that it can overlap the next tile's first loads.
    stored_tile = tl.program_id(0) - NUM_SMS
    overlaps: tl.constexpr = RANK <= 4 * BLOCK_RANK  # More tiles would not fit in shared memory.
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, NUM_SMS, flatten=overlaps):
        i, j = tile_index(tile, tiles_m, tiles_n)
        acc = tile_product(left, right, i, j, K, BLOCK_M, BLOCK_N, BLOCK_K, "NK")
        stored_tile += NUM_SMS
        i, j = tile_index(stored_tile, tiles_m, tiles_n)
        row, column = i * BLOCK_M, j * BLOCK_N
        rows, columns = row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N)
        acc *= tl.load(left_scales + rows, rows < M)[:, None]
        if right_scales is not None:
            acc *= tl.load(right_scales + columns, columns < N)[None, :]
        if overlaps:
            for start in tl.static_range(0, RANK, BLOCK_RANK):
                acc = tl.dot(low_left.load([row, start]), low_right.load([column, start]).T, acc)
        else:
            for start in range(0, RANK, BLOCK_RANK):
                acc = tl.dot(low_left.load([row, start]), low_right.load([column, start]).T, acc)
        if bias is not None:
            acc += tl.load(bias + columns, columns < N)[None, :]
        out.store([row, column], acc.to(out.dtype))


def scaled_matmul(
    out: Tensor,
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor | None,
    low_rank: list[Tensor],
    bias: Tensor | None,
) -> None:
    block_m, block_n, block_k = HOPPER_TILES if is_hopper(out.device) else SMALL_TILES
    num_sms = count_programs(out.device)

    def tiled(matrix: Tensor, *tile: int) -> TensorDescriptor:
        is_row_major = matrix.stride(1) == 1
        return TensorDescriptor.from_tensor(
            matrix if is_row_major else matrix.contiguous(), [*tile]
        )

    low = [
        tiled(x, size, BLOCK_RANK) for x, size in zip(low_rank, (block_m, block_n), strict=False)
    ]
    fp8_matmul_kernel[(num_sms,)](
        tiled(out, block_m, block_n), tiled(left, block_m, block_k), left_scales,
        tiled(right, block_n, block_k), right_scales, *(low or (None, None)), bias,
        *out.shape, left.shape[1], low_rank[0].shape[1] if low_rank else 0,
        block_m, block_n, block_k, BLOCK_RANK, num_sms, num_warps=8, num_stages=3,
    )  # fmt: skip


@triton.jit
def transpose_kernel(  # type: ignore[no-untyped-def]
    matrix, out, num_rows, num_columns, out_stride, TILE: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    mask = (rows < num_rows) & (columns < num_columns)
    codes = tl.load(matrix + rows * num_columns + columns, mask)
    tl.store(out + columns * out_stride + rows, codes, mask)


def stacked_transpose(matrices: list[Tensor]) -> Tensor:
    """Return `torch.cat(matrices).T`, contiguous, for uint8 matrices."""
    sizes = [len(matrix) for matrix in matrices]
    out = torch.empty(
        matrices[0].shape[1], sum(sizes), dtype=torch.uint8, device=matrices[0].device
    )
    for matrix, part in zip(matrices, out.split(sizes, 1), strict=True):
        grid = tuple(triton.cdiv(side, TRANSPOSED_TILE) for side in matrix.shape)
        transpose_kernel[grid](matrix, part, *matrix.shape, out.stride(0), TRANSPOSED_TILE)
    return out
