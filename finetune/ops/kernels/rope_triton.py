"""`rope.split_qkv_rope` as one Triton kernel, for tensors of the same shapes.

The forward pass applies RoPE to q and k in place, and touches nothing else. In the backward pass
the same kernel rotates the other way, and joins the gradients of q, k and v into one tensor.

Both are custom ops, so a compiled block calls them without a graph break. Being opaque to the
compiler also keeps the projection's bias inside its matmul, where it cancels the keys' mean before
anything is rounded to half precision.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.ops.kernels.rope import QKV, QKVLayout

ELEMENTS_PER_PROGRAM = 2048


@triton.jit
def _rotate_heads(  # type: ignore[no-untyped-def]
    source, target, cos, sin, head_mask,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COPY: tl.constexpr,
    DIM_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotate one token's heads. `source` and `target` are [HEAD_BLOCK, 1] pointers to heads."""
    if PAIRS > 0:
        pair = tl.arange(0, PAIR_BLOCK)[None, :]
        pair_mask = head_mask & (pair < PAIRS)
        first = 2 * pair if INTERLEAVED else pair
        second = first + (1 if INTERLEAVED else PAIRS)
        x1 = tl.load(source + first, pair_mask).to(tl.float32)
        x2 = tl.load(source + second, pair_mask).to(tl.float32)
        if not COPY:
            tl.debug_barrier()  # in a small block, several threads read each value
        tl.store(target + first, x1 * cos - x2 * sin, pair_mask)
        tl.store(target + second, x2 * cos + x1 * sin, pair_mask)
    if COPY and 2 * PAIRS < HEAD_DIM:
        dim = 2 * PAIRS + tl.arange(0, DIM_BLOCK)[None, :]
        copy_mask = head_mask & (dim < HEAD_DIM)
        tl.store(target + dim, tl.load(source + dim, copy_mask), copy_mask)


@triton.jit
def rotary_kernel(  # type: ignore[no-untyped-def]
    q_in, k_in, v_in, q_out, k_out, v_out, cos_table, sin_table, token_stride, head_stride,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, BACKWARD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotate one token. The strides are the outputs'; the backward pass's inputs are contiguous."""
    token = tl.program_id(0).to(tl.int64)  # offsets pass 2**31 in large batches
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    cos = tl.load(cos_table + token * PAIRS + pair, pair < PAIRS)
    sin = tl.load(sin_table + token * PAIRS + pair, pair < PAIRS) * (-1 if BACKWARD else 1)
    out_offset = token * token_stride + head * head_stride
    q_offset = (token * Q_HEADS + head) * HEAD_DIM if BACKWARD else out_offset
    kv_offset = (token * KV_HEADS + head) * HEAD_DIM if BACKWARD else out_offset
    _rotate_heads(q_in + q_offset, q_out + out_offset, cos, sin, head < Q_HEADS,
                  HEAD_DIM, PAIRS, INTERLEAVED, BACKWARD, DIM_BLOCK, PAIR_BLOCK)  # fmt: skip
    _rotate_heads(k_in + kv_offset, k_out + out_offset, cos, sin, head < KV_HEADS,
                  HEAD_DIM, PAIRS, INTERLEAVED, BACKWARD, DIM_BLOCK, PAIR_BLOCK)  # fmt: skip
    _rotate_heads(v_in + kv_offset, v_out + out_offset, cos, sin, head < KV_HEADS,
                  HEAD_DIM, 0, INTERLEAVED, BACKWARD, DIM_BLOCK, PAIR_BLOCK)  # fmt: skip


def _launch(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout, grads: Sequence[Tensor]
) -> None:
    """Rotate `qkv` in place, or fill it from `grads`, the gradients of q, k and v, if given."""
    if cos.dtype != torch.float32 or sin.dtype != torch.float32:
        raise TypeError("RoPE cos and sin must be fp32: half precision blurs far positions")
    targets = heads.views(qkv.view(-1, qkv.shape[-1]))
    dim_block = triton.next_power_of_2(heads.head_dim)
    head_block = max(ELEMENTS_PER_PROGRAM // dim_block, 1)
    head_block = min(triton.next_power_of_2(heads.num_heads), head_block)
    pairs = heads.rotary_dim // 2
    rotary_kernel[len(targets[0]), triton.cdiv(heads.num_heads, head_block)](
        *(grads or targets), *targets, cos.contiguous(), sin.contiguous(),
        qkv.shape[-1], heads.head_dim * (3 if heads.by_head else 1),
        heads.num_heads, heads.num_kv_heads, heads.head_dim, pairs, heads.interleaved, bool(grads),
        head_block, dim_block, triton.next_power_of_2(max(pairs, 1)),
    )  # fmt: skip


@torch.library.custom_op("finetune::rotate_", mutates_args=["qkv"])
def _rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: list[int]) -> None:
    _launch(qkv, cos, sin, QKVLayout.from_ints(heads), grads=())


def _rotated(qkv: Tensor, cos: Tensor, sin: Tensor, heads: list[int]) -> Tensor:
    # The compiler drops this copy, as nothing else reads `qkv`.
    rotated = qkv.clone(memory_format=torch.contiguous_format)
    _rotate(rotated, cos, sin, heads)
    return rotated


def _empty_qkv(grads: list[Tensor], *_: Any) -> Tensor:
    qkv_size = sum(grad.shape[2] * grad.shape[3] for grad in grads)
    return grads[0].new_empty(*grads[0].shape[:2], qkv_size)


@torch.library.custom_op("finetune::rotary_join", mutates_args=())
def _join(grads: list[Tensor], cos: Tensor, sin: Tensor, heads: list[int]) -> Tensor:
    qkv = _empty_qkv(grads)
    _launch(qkv, cos, sin, QKVLayout.from_ints(heads), [grad.contiguous() for grad in grads])
    return qkv


_join.register_fake(_empty_qkv)


class _SplitQKVRoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> QKV:
        ctx.save_for_backward(cos, sin)
        ctx.heads = heads.as_ints()
        return heads.views(_rotated(qkv, cos, sin, ctx.heads))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _join(list(grads), *ctx.saved_tensors, ctx.heads), None, None, None


class _RotateQKV(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.heads = heads.as_ints()
        return _rotated(qkv, cos, sin, ctx.heads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grads[0], cos, -sin, ctx.heads), None, None, None


def rotate_qkv(qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> Tensor:
    """Apply RoPE without the split. The backward pass then also touches only what it rotates."""
    return _RotateQKV.apply(qkv, cos, sin, heads)


def split_qkv_rope(qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> QKV:
    return _SplitQKVRoPE.apply(qkv, cos, sin, heads)
