"""Helpers for persistent matmul kernels, in which one program per SM loops over the tiles."""

import torch
import triton
import triton.language as tl

INTERPRETED_PROGRAMS = 3
# These suit half-precision operands on Hopper.
BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 3}


def count_programs(device: torch.device) -> int:
    """Return the number of SMs, or a few programs for Triton's interpreter on a CPU."""
    if device.type != "cuda":
        return INTERPRETED_PROGRAMS
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def tile_index(tile, tiles_m, tiles_n):  # type: ignore[no-untyped-def]
    """Order the tiles in groups of 16 rows, so that concurrent tiles share operands in L2."""
    first = tile // (16 * tiles_n) * 16
    height = tl.minimum(tiles_m - first, 16)
    within = tile % (16 * tiles_n)
    return first + within % height, within // height


@triton.jit
def tile_product(  # type: ignore[no-untyped-def]
    left, right, i, j, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """Return tile (i, j) of the product of two tensor descriptors, in fp32. `left` is [M, K].

    `right` is [K, N] for the layout "KN", and [N, K] for "NK". For "2NK" it is two such matrices,
    and the tile's halves hold the same columns of each.
    """
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(tl.cdiv(K, BLOCK_K)):
        inputs = left.load([i * BLOCK_M, k * BLOCK_K])
        if LAYOUT == "KN":
            weights = right.load([k * BLOCK_K, j * BLOCK_N])
        elif LAYOUT == "NK":
            weights = right.load([j * BLOCK_N, k * BLOCK_K]).T
        else:
            weights = right.load([0, j * (BLOCK_N // 2), k * BLOCK_K]).reshape(BLOCK_N, BLOCK_K).T
        acc = tl.dot(inputs, weights, acc)
    return acc


@triton.jit
def halves(tile):  # type: ignore[no-untyped-def]
    """Split a tile by columns. A whole one does not fit in shared memory beside the operands."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), 0, 2, 1))
