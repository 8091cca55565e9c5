"""Helpers for persistent matmul kernels, in which one program per SM loops over the tiles."""

import torch
import triton
import triton.language as tl

ALIGNMENT = 8  # both sides of a weight must be multiples of this, as TMA copies 16-byte units
INTERPRETED_PROGRAMS = 3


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
