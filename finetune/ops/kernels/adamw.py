"""An AdamW update with stochastic rounding, for bf16 weights and bf16 or 8-bit moments.

The update is computed in fp32. Rounding it to the nearest stored value would lose any change under
half an ulp: in bf16, every update at a small learning rate, and the second moment's decay of 0.1%.
Tensors here are [num_blocks, block_size], and the scales of 8-bit moments are [num_blocks, 1].
"""

import math

import torch
from torch import Tensor

from finetune.ops.kernels.dither import stochastic_round

MAX_BLOCK, MIN_BLOCK = 256, 16
CODES_PER_OCTAVE = 8  # so the second moment's 255 codes span a factor of 2**32
_TINY = torch.finfo(torch.float32).tiny


def block_size(columns: int) -> int:
    """Return how many 8-bit moments share a scale. No block spans rows, which FSDP shards."""
    block = math.gcd(columns, MAX_BLOCK)
    return block if block >= MIN_BLOCK else columns


def update(
    weight: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    factors: Tensor,
    seed: Tensor,
    betas: tuple[float, float],
    eps: float,
    grad_scale: Tensor,
) -> None:
    """Update `weight` and `moments` in place, on `grad` divided by the scalar `grad_scale`.

    moments: m and v (exp_avg and exp_avg_sq), followed by the scales of each if they are 8-bit.
    factors: [3], which are 1 - lr * weight_decay, lr / (1 - beta1**t) and sqrt(1 - beta2**t).
    seed: an int32 scalar that fixes the rounding, so that all ranks and a resumed run agree.
    """
    index = torch.arange(weight.numel(), dtype=torch.int32, device=weight.device)
    bits = _hash(index.view(weight.shape) + seed)
    more_bits = _hash(~bits)
    noises = more_bits & 0xFFFF, (more_bits >> 16) & 0xFFFF

    m, v = _decode(moments)
    grad = (grad / grad_scale).float()
    m = m.lerp(grad, 1 - betas[0])
    v = v.lerp(grad.square(), 1 - betas[1])
    updated = weight.float() * factors[0] - factors[1] * m / (v.sqrt() / factors[2] + eps)
    _store(weight, updated, bits & 0xFFFF)
    if len(moments) == 2:
        _store(moments[0], m, noises[0])
        _store(moments[1], v, noises[1])
    else:
        _encode(moments, m, v, noises)


def _hash(bits: Tensor) -> Tensor:
    """Apply MurmurHash3's finalizer to each int32. The masks make the shifts unsigned."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return bits ^ ((bits >> 16) & 0xFFFF)


def _store(target: Tensor, values: Tensor, noise: Tensor) -> None:
    is_bf16 = target.dtype == torch.bfloat16
    target.copy_(stochastic_round(noise, values, target.dtype) if is_bf16 else values)


def _decode(moments: list[Tensor]) -> tuple[Tensor, Tensor]:
    m, v = moments[0].float(), moments[1].float()
    if len(moments) == 2:
        return m, v
    return (m / 127) ** 3 * moments[2], torch.exp2(-v / CODES_PER_OCTAVE) * moments[3]


def _encode(moments: list[Tensor], m: Tensor, v: Tensor, noises: tuple[Tensor, Tensor]) -> None:
    """Quantize the cube root of m and the logarithm of v to 8 bits, relative to each block's max.

    The scale of v lies on the grid of its codes, or each new scale would round the whole block
    again. A v below the range is stored too large, never as zero, which would blow an update up.
    """
    absmax = m.abs().amax(1, keepdim=True)
    cube = m.abs() / absmax.clamp(min=_TINY) * 127**3
    root = (cube ** (1 / 3)).floor()
    # The probability of rounding up follows the values, not the codes, so that it is unbiased.
    root = root + ((cube - root**3) / (3 * root * (root + 1) + 1) * 2**16 > noises[0])
    moments[0].copy_(root.clamp(max=127) * m.sign())

    exact = v.clamp(min=_TINY).log2() * CODES_PER_OCTAVE
    level, max_level = exact.floor(), exact.amax(1, keepdim=True).ceil()
    excess = torch.exp2((exact - level) / CODES_PER_OCTAVE) - 1
    level = level + (excess / (2 ** (1 / CODES_PER_OCTAVE) - 1) * 2**16 > noises[1])
    moments[1].copy_((max_level - level).clamp(0, 255))
    moments[2].copy_(absmax)
    moments[3].copy_(torch.exp2(max_level / CODES_PER_OCTAVE))
