"""The matmuls of `grouped` in Triton, for fp16 and for GPUs that PyTorch has no kernel for."""

import triton
import triton.language as tl
from torch import Tensor

# Three stages of these tiles take 48 KiB of shared memory, which every supported GPU has.
BLOCK, BLOCK_K, WARPS, STAGES = 128, 32, 4, 3


@triton.jit
def grouped_mm_kernel(  # type: ignore[no-untyped-def]
    rows, matrices, outputs, bounds, group_stride, k_stride, n_stride,
    GROUPS: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile, column_tile = tl.program_id(0) // tl.cdiv(N, BLOCK), tl.program_id(0) % tl.cdiv(N, BLOCK)
    # Each group has whole tiles of its own. Find this tile's group, and its place in the group.
    groups = tl.arange(0, PADDED_GROUPS)
    all_ends = tl.load(bounds + groups + 1, groups < GROUPS, 0)
    all_starts = tl.load(bounds + groups, groups < GROUPS, 0)
    tiles = (all_ends - all_starts + BLOCK - 1) // BLOCK
    is_before = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_before.to(tl.int32))
    if group < GROUPS:
        start = tl.sum(tl.where(groups == group, all_starts, 0))
        start += (tile - tl.sum(tl.where(is_before, tiles, 0))) * BLOCK
        m = (start + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        n = (column_tile * BLOCK + tl.arange(0, BLOCK))[None, :]
        in_group = m < tl.load(bounds + group + 1)
        matrix = matrices + group.to(tl.int64) * group_stride + n * n_stride
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        for first in range(0, K, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)
            left = tl.load(rows + m * K + k[None, :], in_group & (k[None, :] < K), 0.0)
            right = tl.load(matrix + k[:, None] * k_stride, (k[:, None] < K) & (n < N), 0.0)
            total = tl.dot(left, right, total)
        tl.store(outputs + m * N + n, total, in_group & (n < N))


@triton.jit
def grouped_products_kernel(  # type: ignore[no-untyped-def]
    totals, left, right, ends,
    M: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2)
    m = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    n = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    start, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(start, end, BLOCK_K):
        k = (first + tl.arange(0, BLOCK_K)).to(tl.int64)
        a = tl.load(left + k[None, :] * M + m, (k[None, :] < end) & (m < M), 0.0)
        b = tl.load(right + k[:, None] * N + n, (k[:, None] < end) & (n < N), 0.0)
        total = tl.dot(a, b, total)
    tile, in_tile = totals + group.to(tl.int64) * M * N + m * N + n, (m < M) & (n < N)
    tl.store(tile, tl.load(tile, in_tile).to(tl.float32) + total, in_tile)


def grouped_mm_into(outputs: Tensor, rows: Tensor, matrices: Tensor, bounds: Tensor) -> None:
    """Multiply each group of the contiguous `rows`, [rows, k], by its matrix, [groups, k, n]."""
    groups, k, n = matrices.shape
    max_tiles = triton.cdiv(len(rows), BLOCK) + groups
    grouped_mm_kernel[(max_tiles * triton.cdiv(n, BLOCK),)](
        *(rows, matrices, outputs, bounds, *matrices.stride()),
        *(groups, k, n, triton.next_power_of_2(groups), BLOCK, BLOCK_K),
        num_warps=WARPS,
        num_stages=STAGES,
    )


def add_grouped_products(total: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """Add each group's `left.T @ right` to `total`, [groups, m, n]. All three are contiguous."""
    groups, m, n = total.shape
    assert total.is_contiguous()
    grouped_products_kernel[(triton.cdiv(n, BLOCK), triton.cdiv(m, BLOCK), groups)](
        total, left, right, ends, m, n, BLOCK, BLOCK_K, num_warps=WARPS, num_stages=STAGES
    )
