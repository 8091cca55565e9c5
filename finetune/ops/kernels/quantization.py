"""The quantized formats of frozen weights: bitsandbytes' NF4 and FP4, MXFP4, and fp8.

In 4 bits, a matrix is flattened, and stored as `codes`, uint8 [numel / 2, 1], with one of the
`scales` for each block of weights. bitsandbytes' scales are fp32. MXFP4's are uint8 exponents,
biased by 127. In fp8, the codes are e4m3 as uint8 [rows, in_features], with one fp32 scale per row.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.utils.device import has_triton

BLOCK_SIZES = {"nf4": 64, "fp4": 64, "mxfp4": 32}  # how many weights share a scale
SCALE_DTYPES = {"nf4": torch.float32, "fp4": torch.float32, "mxfp4": torch.uint8}
BYTES_PER_WEIGHT = {
    format: 1 / 2 + SCALE_DTYPES[format].itemsize / block for format, block in BLOCK_SIZES.items()
} | {"fp8": 1.0}
E4M3, E4M3_MAX = torch.float8_e4m3fn, 448.0
FP8_MULTIPLE = 16  # Every dimension of an fp8 matmul must be a multiple of this.
MIN_AMAX = 1e-30  # A row of zeros needs a scale too.
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's fourth bit is its sign.
MXFP4_BIAS = 127
ENCODED_AT_ONCE = 2**25  # weights


class StoredMatrix(NamedTuple):
    """A weight matrix, or a stack of them for experts, in whatever format it is stored."""

    values: Tensor  # the weights, of `shape`, or their codes
    scales: Tensor | None
    format: str  # a key of BYTES_PER_WEIGHT, or "" if the matrix is not quantized
    shape: list[int]  # [out_features, in_features], or [num_experts, out_features, in_features]

    def decoded(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weights, of `shape`. Only quantized ones are converted, to `dtype`."""
        if self.scales is None:
            return self.values
        return decode(self.values, self.scales, self.format, self.shape, dtype)

    @property
    def is_separable(self) -> bool:
        """True unless a block of weights that share a scale spans two matrices of a stack."""
        return not math.prod(self.shape[1:]) % BLOCK_SIZES.get(self.format, 1)

    def take(self, indices: Tensor) -> "StoredMatrix":
        """Copy these matrices of a stack that `is_separable`, in the format that they have."""
        indices, shape = indices.to(self.values.device), [len(indices), *self.shape[1:]]
        if self.scales is None:
            return StoredMatrix(self.values[indices], None, "", shape)
        codes, scales = (
            tensor.unflatten(0, (self.shape[0], -1))[indices].flatten(0, 1)
            for tensor in (self.values, self.scales)
        )
        return StoredMatrix(codes, scales, self.format, shape)


def empty_codes(format: str, shape: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocate the codes and the scales of a matrix of `shape`."""
    count = math.prod(shape)
    if format == "fp8":
        codes = torch.empty(count // shape[-1], shape[-1], dtype=torch.uint8, device=device)
        return codes, torch.empty(len(codes), device=device)
    return (
        torch.empty(-(-count // 2), 1, dtype=torch.uint8, device=device),
        torch.empty(-(-count // BLOCK_SIZES[format]), dtype=SCALE_DTYPES[format], device=device),
    )


def encode_nf4(matrix: Tensor, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Quantize [..., in_features] to NF4 codes and scales on `device`, a few rows at a time."""
    import bitsandbytes  # noqa: F401  (registers torch.ops.bitsandbytes)

    device, block, row_size = device or matrix.device, BLOCK_SIZES["nf4"], matrix[0].numel()
    codes, scales = empty_codes("nf4", list(matrix.shape), device)
    multiple = block // math.gcd(block, row_size)  # This many rows end where a block does.
    rows = multiple * max(ENCODED_AT_ONCE // (multiple * row_size), 1)
    outputs = codes.split(rows * row_size // 2), scales.split(rows * row_size // block)
    for part, its_codes, its_scales in zip(matrix.split(rows), *outputs, strict=True):
        values = part.to(device).contiguous()
        encoded = torch.ops.bitsandbytes.quantize_4bit(values, block, "nf4", torch.uint8)
        its_codes.copy_(encoded[0])
        its_scales.copy_(encoded[1])
    return codes, scales


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return [rows, columns] in e4m3, and the fp32 scale, [rows], that each row was divided by."""
    scales = matrix.abs().amax(1).float().clamp(min=MIN_AMAX) / E4M3_MAX
    scaled = matrix.float() * scales.reciprocal()[:, None]
    return scaled.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3), scales


def encode_fp8(matrix: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Quantize [..., in_features] to fp8 codes and scales on `device`, a few rows at a time."""
    codes, scales = empty_codes("fp8", list(matrix.shape), device)
    start = 0
    for part in matrix.split(max(ENCODED_AT_ONCE // matrix[0].numel(), 1)):
        values, its_scales = quantize_rows(part.to(device).flatten(0, -2))
        end = start + len(values)
        codes[start:end], scales[start:end] = values.view(torch.uint8), its_scales
        start = end
    return codes, scales


def decode(
    codes: Tensor, scales: Tensor, format: str, shape: list[int], dtype: torch.dtype
) -> Tensor:
    """Dequantize into a new tensor of `shape`. On a GPU, that is the only memory it takes."""
    if format == "fp8":
        return codes.view(E4M3).to(dtype).mul_(scales[:, None]).view(shape)
    if format == "mxfp4":
        if not has_triton(codes.device):
            return decode_mxfp4(codes, scales, dtype).view(shape)
        from finetune.ops.kernels import quantization_triton

        return quantization_triton.decode_mxfp4(codes, scales, dtype).view(shape)
    if has_triton(codes.device):
        return decode_into(codes, scales, format, codes.new_empty(shape, dtype=dtype))
    import bitsandbytes  # noqa: F401

    # The CPU's AVX-512 kernel takes the wrong scale where a block spans two rows.
    block, count = BLOCK_SIZES[format], math.prod(shape)
    rows = [1, count] if count % block else [count // block, block]
    values = torch.ops.bitsandbytes.dequantize_4bit(codes, scales, block, format, rows, dtype)
    return values.view(shape)


def decode_into(codes: Tensor, scales: Tensor, format: str, out: Tensor) -> Tensor:
    """Dequantize into `out`, which is contiguous or some columns of a wider matrix."""
    if format in ("nf4", "fp4") and has_triton(codes.device):
        from finetune.ops.kernels import quantization_triton

        quantization_triton.decode_4bit(codes, scales, format, out)
        return out
    return out.copy_(decode(codes, scales, format, list(out.shape), out.dtype))


def decode_rows(
    codes: Tensor, scales: Tensor, format: str, shape: list[int], dtype: torch.dtype, rows: range
) -> Tensor:
    """Dequantize only the consecutive `rows` of the first dimension, such as a few experts."""
    if format == "fp8":
        per_index = math.prod(shape[1:-1])
        part = slice(rows.start * per_index, rows.stop * per_index)
        return decode(codes[part], scales[part], format, [len(rows), *shape[1:]], dtype)
    block, row_size = BLOCK_SIZES[format], math.prod(shape[1:])
    start, end = rows.start * row_size, rows.stop * row_size
    first, last = start // block, -(-end // block)
    codes = codes[first * block // 2 : last * block // 2]
    values = decode(codes, scales[first:last], format, [1, 2 * len(codes)], dtype)
    return values[0, start - first * block : end - first * block].view(len(rows), *shape[1:])


def decode_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weights, [len(scales), 32]. A byte's low four bits are its first weight."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=codes.device)
    indices = torch.cat([codes & 15, codes >> 4], 1).view(len(scales), -1).int()
    values = torch.cat([magnitudes, -magnitudes])[indices]
    return (values * torch.exp2(scales[:, None].float() - MXFP4_BIAS)).to(dtype)
