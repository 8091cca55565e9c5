"""Attention as cuBLAS matmuls on a block of queries at a time, for heads too large to fuse well.

A block's scores exist only while it is computed, and are computed again in the backward pass, so
memory is linear in seq_len. Both passes are custom ops, which keeps the compiler from unrolling the
loop. Within them, the query heads that share a KV head are rows of one matrix.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from finetune.ops.attention import base
from finetune.ops.attention.base import HALF, AttentionBackend, BackendSupport

BLOCK = 256  # tokens
KEY_MULTIPLE = 64  # a block's keys start at a multiple of this, which keeps the matmuls aligned


class BlockwiseAttention(AttentionBackend):
    support = BackendSupport((7, 0), HALF, dropout=False, softcap=False, sinks=False, trees=False)
    fix = "It needs the compiler."

    def layout(self, positions: Tensor) -> Tensor:
        return base.first_visible(positions, self.spec.window)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Tensor,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        spec = self.spec
        return _forward(q, k, v, layout, spec.scale, spec.window or spec.shape.max_seqlen)


def _to_matrices(heads: Tensor, num_kv_heads: int) -> Tensor:
    """Map [batch, seq_len, heads, size] to [batch * num_kv_heads, seq_len * group size, size]."""
    grouped = heads.unflatten(2, (num_kv_heads, -1)).transpose(1, 2).contiguous()
    return grouped.flatten(2, 3).flatten(0, 1)


def _to_heads(matrices: Tensor, batch: int, seq_len: int) -> Tensor:
    """Undo `_to_matrices`."""
    grouped = matrices.unflatten(1, (seq_len, -1)).unflatten(0, (batch, -1))
    return grouped.transpose(1, 2).flatten(2, 3).contiguous()


def _blocks(seq_len: int, gqa_groups: int, reach: int) -> Iterator[tuple[slice, slice]]:
    """Yield each block's rows of q, and the keys that they can see within `reach` tokens."""
    for start in range(0, seq_len, BLOCK):
        end = min(start + BLOCK, seq_len)
        first_key = max(start + 1 - reach, 0) // KEY_MULTIPLE * KEY_MULTIPLE
        yield slice(start * gqa_groups, end * gqa_groups), slice(first_key, end)


def _fp32_product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


@torch.library.custom_op("finetune::blockwise_forward", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, firsts: Tensor, scale: float, reach: int) -> Tensor:
    """Compute attention. `firsts`, [batch, seq_len], is the first key that each query sees."""
    from finetune.ops.attention.blockwise_triton import masked_softmax

    batch, seq_len, num_kv_heads, _ = k.shape
    gqa_groups = q.shape[2] // num_kv_heads
    q, k, v = (_to_matrices(x, num_kv_heads) for x in (q, k, v))
    output = v.new_empty(*q.shape[:2], v.shape[2])
    for rows, keys in _blocks(seq_len, gqa_groups, reach):
        scores = _fp32_product(q[:, rows], k[:, keys].mT)
        weights, _ = masked_softmax(scores, None, firsts, rows, keys, gqa_groups, scale, v.dtype)
        torch.bmm(weights, v[:, keys], out=output[:, rows])
    return _to_heads(output, batch, seq_len)


@_forward.register_fake
def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty((*q.shape[:3], v.shape[3]))


@torch.library.custom_op("finetune::blockwise_backward", mutates_args=())
def _backward(tensors: list[Tensor], firsts: Tensor, scale: float, reach: int) -> list[Tensor]:
    """Return the gradients of q, k and v from [grad_output, q, k, v]."""
    from finetune.ops.attention.blockwise_triton import masked_softmax

    batch, seq_len, num_kv_heads, _ = tensors[2].shape
    gqa_groups = tensors[1].shape[2] // num_kv_heads
    grad, q, k, v = (_to_matrices(x, num_kv_heads) for x in tensors)
    q_grad = torch.empty_like(q)
    k_grad, v_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
    for rows, keys in _blocks(seq_len, gqa_groups, reach):
        weights, scores_grad = masked_softmax(
            _fp32_product(q[:, rows], k[:, keys].mT),
            _fp32_product(grad[:, rows], v[:, keys].mT),
            *(firsts, rows, keys, gqa_groups, scale, v.dtype),
        )
        torch.bmm(scores_grad, k[:, keys], out=q_grad[:, rows])
        k_grad[:, keys].add_(_fp32_product(scores_grad.mT, q[:, rows]))
        v_grad[:, keys].add_(_fp32_product(weights.mT, grad[:, rows]))
    return [_to_heads(x.to(v.dtype), batch, seq_len) for x in (q_grad, k_grad, v_grad)]


@_backward.register_fake
def _backward_fake(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors[1:]]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _autograd_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *qkv, firsts = ctx.saved_tensors
    return *_backward([grad, *qkv], firsts, *ctx.options), None, None, None


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
