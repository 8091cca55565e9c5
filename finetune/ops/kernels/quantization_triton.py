"""Dequantize MXFP4 in one pass. bitsandbytes' FP4 has other values, so its kernel cannot."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCKS = 128  # Each program decodes this many blocks of 32 weights.


@triton.jit
def decode_mxfp4_kernel(  # type: ignore[no-untyped-def]
    codes, scales, out, num_blocks, BLOCKS: tl.constexpr
):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    mask = block < num_blocks
    packed = tl.load(codes + block * 16 + tl.arange(0, 16)[None, :], mask, 0).to(tl.int32)
    code = tl.interleave(packed & 15, packed >> 4)
    # Both factors are assembled as the bits of an fp32. E2M1's 0.5 and the scale 2^-127 are
    # subnormal, in their own format and in fp32.
    magnitude = code & 7
    bits = tl.where(magnitude < 2, magnitude * (126 << 23), (magnitude + 252) << 22)
    value = (bits | ((code & 8) << 28)).to(tl.float32, bitcast=True)
    exponent = tl.load(scales + block, mask, 0).to(tl.int32)
    scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    tl.store(out + block * 32 + tl.arange(0, 32)[None, :], value * scale, mask)


def decode_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weights, [len(scales), 32]. `codes` and `scales` must be contiguous."""
    out = codes.new_empty(len(scales), 32, dtype=dtype)
    decode_mxfp4_kernel[(triton.cdiv(len(scales), BLOCKS),)](
        codes, scales, out, len(scales), BLOCKS
    )
    return out
