"""Split a fused QKV projection and rotate its queries and keys: the plain reference."""

from collections.abc import Callable

import torch
from torch import Tensor

RotarySplit = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def rotary_split(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each a contiguous [rows, length, heads, head_size].

    qkv: [rows, length, heads, 3, head_size].
    cos, sin: fp32 [rows, length, pairs], at each token's own position. Dimension i turns with
    dimension i + pairs, and those from 2 * pairs on pass through.
    """
    pairs = cos.shape[-1]
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)

    def rotate(x: Tensor) -> Tensor:
        low, high, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        turned = (low * cos - high * sin, high * cos + low * sin)
        return torch.cat([*(part.to(x.dtype) for part in turned), rest], -1)

    query, key, value = qkv.unbind(3)
    return rotate(query), rotate(key), value.contiguous()
