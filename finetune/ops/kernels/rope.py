"""Split a fused QKV projection and rotate its queries and keys: the plain reference."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Triple = tuple[Tensor, Tensor, Tensor]


class QKVLayout(NamedTuple):
    """How the queries, keys and values of one token lie in a fused projection."""

    num_heads: int
    num_kv_heads: int  # and as many values
    head_dim: int
    rotary_dim: int  # a head's first dimensions, which rotary turns
    by_head: bool = False  # a query, key and value for each head in turn; else all queries first
    interleaved: bool = False  # dimension 2i turns with 2i + 1; else i with i + turned / 2

    def views(self, qkv: Tensor) -> Triple:
        """From [..., all of them] to three of [..., heads, size]."""
        if self.by_head:
            query, key, value = qkv.unflatten(-1, (self.num_heads, 3, self.head_dim)).unbind(-2)
        else:
            counts = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
            query, key, value = qkv.unflatten(-1, (-1, self.head_dim)).split(counts, -2)
        return query, key, value


SplitQKVRoPE = Callable[[Tensor, Tensor, Tensor, QKVLayout], Triple]


def split_qkv_rope(qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> Triple:
    """Queries, keys and values, each [rows, length, heads, size].

    cos, sin: fp32 [rows, length, turned / 2], at each token's own position.
    """
    query, key, value = heads.views(qkv)
    return rotate(query, cos, sin, heads), rotate(key, cos, sin, heads), value


def rotate(part: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> Tensor:
    """part: [rows, length, heads, size]. It is turned in fp32, and keeps its dtype."""
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    shape, across = ((-1, 2), -1) if heads.interleaved else ((2, -1), -2)
    low, high = part[..., : heads.rotary_dim].unflatten(-1, shape).unbind(across)
    rotary_dim = torch.stack([low * cos - high * sin, high * cos + low * sin], across)
    return torch.cat([rotary_dim.flatten(-2).to(part.dtype), part[..., heads.rotary_dim :]], -1)
