"""One AdamW update of weights or moments that are stored in fewer bits than fp32.

It is computed in fp32, and whatever is stored is rounded up or down at random, by its distance to
either. Rounding to the nearest would swallow any change under half a step: in bf16, every update
at a small learning rate, and the second moment's decay of 0.1%.
"""

import math

import torch
from torch import Tensor

from finetune.ops.kernels.dither import rounded_by

MAX_BLOCK, MIN_BLOCK = 256, 16
CODES_PER_OCTAVE = 8  # of the second moment, so its 255 codes span 32 octaves
_TINY = torch.finfo(torch.float32).tiny


def block_size(columns: int) -> int:
    """How many 8-bit moments share a scale. No block spans rows, as processes split by rows."""
    block = math.gcd(columns, MAX_BLOCK)
    return block if block >= MIN_BLOCK else columns


def update(
    weight: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    factors: Tensor,
    key: Tensor,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """In place. The tensors are [blocks, block size], and scales are [blocks, 1].

    moments: the first and the second; in 8 bits, followed by the scales of each.
    factors: what weight decay leaves, the rate over the first moment's bias correction, and the
        root of the second's.
    key: an int32 from which the rounding follows, so that it is the same in every process and
        after a resume.
    """
    index = torch.arange(weight.numel(), dtype=torch.int32, device=weight.device)
    bits = _hash(index.view(weight.shape) + key)
    more = _hash(~bits)
    noises = more & 0xFFFF, (more >> 16) & 0xFFFF

    first, second = _decode(moments)
    grad = grad.float()
    first = first.lerp(grad, 1 - betas[0])
    second = second.lerp(grad.square(), 1 - betas[1])
    moved = weight.float() * factors[0] - factors[1] * first / (second.sqrt() / factors[2] + eps)
    _store(weight, moved, bits & 0xFFFF)
    if len(moments) == 2:
        _store(moments[0], first, noises[0])
        _store(moments[1], second, noises[1])
    else:
        _encode(moments, first, second, noises)


def _hash(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer. The masks make the shifts unsigned."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return bits ^ ((bits >> 16) & 0xFFFF)


def _store(target: Tensor, values: Tensor, noise: Tensor) -> None:
    is_narrow = target.dtype == torch.bfloat16
    target.copy_(rounded_by(noise, values, target.dtype) if is_narrow else values)


def _decode(moments: list[Tensor]) -> tuple[Tensor, Tensor]:
    first, second = moments[0].float(), moments[1].float()
    if len(moments) == 2:
        return first, second
    return (first / 127) ** 3 * moments[2], torch.exp2(-second / CODES_PER_OCTAVE) * moments[3]


def _encode(
    moments: list[Tensor], first: Tensor, second: Tensor, noises: tuple[Tensor, Tensor]
) -> None:
    """Relative to its block's largest: the first moment's cube root, and the second's logarithm.

    The second's scale lies on its codes' grid, or each change of it would round the whole block
    again. One under the range is stored too large, never as zero, which would blow an update up.
    """
    largest = first.abs().amax(1, keepdim=True)
    cube = first.abs() / largest.clamp(min=_TINY) * 127**3
    root = (cube ** (1 / 3)).floor()
    # The odds go by the values, not by the codes, or rounding would add to every moment.
    root = root + ((cube - root**3) / (3 * root * (root + 1) + 1) * 2**16 > noises[0])
    moments[0].copy_(root.clamp(max=127) * first.sign())

    exact = second.clamp(min=_TINY).log2() * CODES_PER_OCTAVE
    level, top = exact.floor(), exact.amax(1, keepdim=True).ceil()
    above = torch.exp2((exact - level) / CODES_PER_OCTAVE) - 1
    level = level + (above / (2 ** (1 / CODES_PER_OCTAVE) - 1) * 2**16 > noises[1])
    moments[1].copy_((top - level).clamp(0, 255))
    moments[2].copy_(largest)
    moments[3].copy_(torch.exp2(top / CODES_PER_OCTAVE))
