"""`frozen_fp8.scaled_matmul` in Triton, with the scales, LoRA and the bias in its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from finetune.ops.kernels.gelu_triton import tile_index
from finetune.utils.device import is_hopper

# These are BLOCK_M, BLOCK_N, BLOCK_K, warps and stages. Ada has under half the shared memory.
HOPPER_TILES, SMALL_TILES = (128, 256, 128, 8, 4), (128, 128, 64, 4, 3)
BLOCK_RANK = 64
TRANSPOSED_TILE = 128
PERSISTENT = False


@triton.jit
def _finish(  # type: ignore[no-untyped-def]
    acc, out, left_scales, right_scales, low_left, low_right, bias, row, column, M, N,
    RANK: tl.constexpr, BLOCK_RANK: tl.constexpr,
):  # fmt: skip
    rows, columns = row + tl.arange(0, acc.shape[0]), column + tl.arange(0, acc.shape[1])
    acc *= tl.load(left_scales + rows, rows < M)[:, None]
    if right_scales is not None:
        acc *= tl.load(right_scales + columns, columns < N)[None, :]
    for start in tl.static_range(0, RANK, BLOCK_RANK):
        acc = tl.dot(low_left.load([row, start]), low_right.load([column, start]).T, acc)
    if bias is not None:
        acc += tl.load(bias + columns, columns < N)[None, :]
    out.store([row, column], acc.to(out.dtype))


@triton.jit
def fp8_matmul_kernel(  # type: ignore[no-untyped-def]
    out, left, left_scales, right, right_scales, low_left, low_right, bias, M, N, K,
    RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_RANK: tl.constexpr, NUM_SMS: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if NUM_SMS == 0:
        i, j = tile_index(tl.program_id(0), tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            acc = tl.dot(left.load([i * BLOCK_M, k]), right.load([j * BLOCK_N, k]).T, acc)
        _finish(
            acc,
            out,
            left_scales,
            right_scales,
            low_left,
            low_right,
            bias,
            i * BLOCK_M,
            j * BLOCK_N,
            M,
            N,
            RANK,
            BLOCK_RANK,
        )
    else:
        stored = tl.program_id(0) - NUM_SMS
        for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, NUM_SMS, flatten=True):
            i, j = tile_index(tile, tiles_m, tiles_n)
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(tl.cdiv(K, BLOCK_K)):
                acc = tl.dot(
                    left.load([i * BLOCK_M, k * BLOCK_K]),
                    right.load([j * BLOCK_N, k * BLOCK_K]).T,
                    acc,
                )
            stored += NUM_SMS
            i, j = tile_index(stored, tiles_m, tiles_n)
            _finish(
                acc,
                out,
                left_scales,
                right_scales,
                low_left,
                low_right,
                bias,
                i * BLOCK_M,
                j * BLOCK_N,
                M,
                N,
                RANK,
                BLOCK_RANK,
            )


def scaled_matmul(
    out: Tensor,
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor | None,
    low_rank: list[Tensor],
    bias: Tensor | None,
) -> None:
    block_m, block_n, block_k, warps, stages = (
        HOPPER_TILES if is_hopper(out.device) else SMALL_TILES
    )
    (m, n), rank = out.shape, low_rank[0].shape[1] if low_rank else 0

    def tiled(matrix: Tensor, *tile: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix.contiguous(), list(tile))

    low = [
        tiled(x, rows, BLOCK_RANK) for x, rows in zip(low_rank, (block_m, block_n), strict=False)
    ]
    fp8_matmul_kernel[(132 if PERSISTENT else triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)](
        TensorDescriptor.from_tensor(out, [block_m, block_n]),
        tiled(left, block_m, block_k), left_scales.contiguous(),
        tiled(right, block_n, block_k), right_scales,
        *(low or (None, None)), bias, m, n, left.shape[1],
        rank, block_m, block_n, block_k, BLOCK_RANK, 132 * PERSISTENT, num_warps=warps, num_stages=stages,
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
