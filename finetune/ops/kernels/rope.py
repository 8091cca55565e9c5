"""Split a fused QKV projection and apply RoPE to q and k: the PyTorch reference."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

QKV = tuple[Tensor, Tensor, Tensor]


class QKVLayout(NamedTuple):
    """Where one token's queries, keys and values lie in the output of a fused QKV projection."""

    num_heads: int
    num_kv_heads: int  # fewer than num_heads with GQA
    head_dim: int
    rotary_dim: int  # RoPE rotates this many of a head's leading dimensions
    by_head: bool = False  # q, k and v alternate head by head (NeoX); else all q come first
    interleaved: bool = False  # RoPE pairs 2i with 2i + 1 (GPT-J); else i with i + rotary_dim / 2

    def views(self, qkv: Tensor) -> QKV:
        """Split [..., qkv_size] into views of q, k and v, each [..., its heads, head_dim]."""
        if self.by_head:
            q, k, v = qkv.unflatten(-1, (self.num_heads, 3, self.head_dim)).unbind(-2)
        else:
            counts = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
            q, k, v = qkv.unflatten(-1, (-1, self.head_dim)).split(counts, -2)
        return q, k, v

    def as_ints(self) -> list[int]:
        """Return the fields as a list, which a custom op can take."""
        return [int(field) for field in self]

    @classmethod
    def from_ints(cls, fields: list[int]) -> "QKVLayout":
        q_heads, kv_heads, head_dim, rotary_dim, by_head, interleaved = fields
        return cls(q_heads, kv_heads, head_dim, rotary_dim, bool(by_head), bool(interleaved))


SplitQKVRoPE = Callable[[Tensor, Tensor, Tensor, QKVLayout], QKV]


def split_qkv_rope(qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> QKV:
    """Return q and k with RoPE applied, and v, each [batch, seq_len, its heads, head_dim].

    `qkv` is [batch, seq_len, (num_heads + 2 * num_kv_heads) * head_dim]. `cos` and `sin` are fp32
    [batch, seq_len, rotary_dim / 2], taken at each token's position id.
    """
    q, k, v = heads.views(qkv)
    return rotate(q, cos, sin, heads), rotate(k, cos, sin, heads), v


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> Tensor:
    """Apply RoPE to `x`, [batch, seq_len, heads, head_dim], in fp32, and return it in its dtype."""
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    shape, pair_dim = ((-1, 2), -1) if heads.interleaved else ((2, -1), -2)
    x1, x2 = x[..., : heads.rotary_dim].unflatten(-1, shape).unbind(pair_dim)
    rotated = torch.stack([x1 * cos - x2 * sin, x2 * cos + x1 * sin], pair_dim)
    return torch.cat([rotated.flatten(-2).to(x.dtype), x[..., heads.rotary_dim :]], -1)
