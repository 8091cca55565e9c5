"""Dequantize NF4, FP4 and MXFP4 in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCKS = 128  # Each program decodes this many blocks of 32 MXFP4 weights.
NF4_BLOCKS = 64  # Each program decodes this many blocks of 64 NF4 or FP4 weights.
# The value of each code, as in bitsandbytes' CUDA kernels.
NF4_LEVELS = tl.constexpr((
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
))  # fmt: skip
FP4_MAGNITUDES = tl.constexpr((0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4))


@triton.jit
def code_levels(IS_NF4: tl.constexpr):  # type: ignore[no-untyped-def]
    """Build the fp32 value of each code, [16], from constants, so no table has to be uploaded."""
    code, levels = tl.arange(0, 16), tl.zeros([16], tl.float32)
    if IS_NF4:
        for index in tl.static_range(16):
            levels = tl.where(code == index, NF4_LEVELS[index], levels)
    else:
        for index in tl.static_range(8):
            levels = tl.where(code % 8 == index, FP4_MAGNITUDES[index], levels)
        levels *= tl.where(code < 8, 1.0, -1.0)
    return levels


@triton.jit
def decode_4bit_kernel(  # type: ignore[no-untyped-def]
    codes, scales, out, num_bytes, count, COLUMNS: tl.constexpr, ROW_STRIDE: tl.constexpr,
    IS_NF4: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Decode blocks of the flattened matrix. A byte's high four bits are its first weight."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    byte = block * 32 + tl.arange(0, 32)[None, :]
    packed = tl.load(codes + byte, byte < num_bytes, 0).to(tl.int32)
    code = tl.interleave(packed >> 4, packed & 15).reshape(BLOCKS * 64)
    values = tl.gather(code_levels(IS_NF4), code, 0).reshape(BLOCKS, 64)
    values *= tl.load(scales + block, block * 64 < count, 0.0)
    index = block * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + index // COLUMNS * ROW_STRIDE + index % COLUMNS, values, index < count)


def decode_4bit(codes: Tensor, scales: Tensor, format: str, out: Tensor) -> None:
    """Fill `out` with NF4 or FP4 weights. It is contiguous, or a matrix with a row stride."""
    count = out.numel()
    layout = (64, 64) if out.is_contiguous() else (out.shape[1], out.stride(0))
    decode_4bit_kernel[(-(-count // (64 * NF4_BLOCKS)),)](
        codes, scales, out, codes.numel(), count, *layout, format == "nf4", NF4_BLOCKS
    )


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
