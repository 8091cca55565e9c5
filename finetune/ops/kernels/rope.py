"""Split a fused QKV projection and rotate its queries and keys: the plain reference."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Triple = tuple[Tensor, Tensor, Tensor]


class Heads(NamedTuple):
    """How the queries, keys and values of one token lie in a fused projection."""

    queries: int
    keys: int  # and as many values
    size: int
    turned: int  # a head's first dimensions, which rotary turns
    by_head: bool = False  # a query, key and value for each head in turn; else all queries first
    interleaved: bool = False  # dimension 2i turns with 2i + 1; else i with i + turned / 2

    def views(self, qkv: Tensor) -> Triple:
        """From [..., all of them] to three of [..., heads, size]."""
        if self.by_head:
            query, key, value = qkv.unflatten(-1, (self.queries, 3, self.size)).unbind(-2)
        else:
            counts = [self.queries, self.keys, self.keys]
            query, key, value = qkv.unflatten(-1, (-1, self.size)).split(counts, -2)
        return query, key, value


RotarySplit = Callable[[Tensor, Tensor, Tensor, Heads], Triple]


def rotary_split(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Triple:
    """Queries, keys and values, each [rows, length, heads, size].

    cos, sin: fp32 [rows, length, turned / 2], at each token's own position.
    """
    query, key, value = heads.views(qkv)
    return rotate(query, cos, sin, heads), rotate(key, cos, sin, heads), value


def rotate(part: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    """part: [rows, length, heads, size]. It is turned in fp32, and keeps its dtype."""
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    shape, across = ((-1, 2), -1) if heads.interleaved else ((2, -1), -2)
    low, high = part[..., : heads.turned].unflatten(-1, shape).unbind(across)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], across)
    return torch.cat([turned.flatten(-2).to(part.dtype), part[..., heads.turned :]], -1)
