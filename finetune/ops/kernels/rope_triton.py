"""`rotary.split_qkv_rope` as one Triton kernel.

Forward, it turns the queries and keys where they lie, and touches nothing else. Backward, the same
kernel turns the other way and gathers the three gradients into one.

Both are custom operators, so a compiled block calls them without a graph break. Being opaque
to the compiler also keeps the projection's bias inside its matmul, where it cancels the keys'
mean before anything is rounded to half precision.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.ops.kernels.rope import QKVLayout, Triple

ELEMENTS_PER_PROGRAM = 2048


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    source, target, cos, sin, head_exists,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COPIES: tl.constexpr,
    SIZE_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotate one token's heads. `source` and `target` are columns of pointers, one a head."""
    if PAIRS > 0:
        pair = tl.arange(0, PAIR_BLOCK)[None, :]
        rotary_dim = head_exists & (pair < PAIRS)
        first = 2 * pair if INTERLEAVED else pair
        second = first + (1 if INTERLEAVED else PAIRS)
        low = tl.load(source + first, rotary_dim).to(tl.float32)
        high = tl.load(source + second, rotary_dim).to(tl.float32)
        if not COPIES:
            tl.debug_barrier()  # in a small block, several threads read each value
        tl.store(target + first, low * cos - high * sin, rotary_dim)
        tl.store(target + second, high * cos + low * sin, rotary_dim)
    if COPIES and 2 * PAIRS < SIZE:
        dim = 2 * PAIRS + tl.arange(0, SIZE_BLOCK)[None, :]
        kept = head_exists & (dim < SIZE)
        tl.store(target + dim, tl.load(source + dim, kept), kept)


@triton.jit
def rotary_kernel(  # type: ignore[no-untyped-def]
    q_in, k_in, v_in, q_out, k_out, v_out, cos_table, sin_table, token_stride, head_stride,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, JOINS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    """The strides are the outputs'. When it joins the inputs are contiguous, and else the same."""
    token = tl.program_id(0).to(tl.int64)  # offsets pass 2**31 in large batches
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    cos = tl.load(cos_table + token * PAIRS + pair, pair < PAIRS)
    sin = tl.load(sin_table + token * PAIRS + pair, pair < PAIRS) * (-1 if JOINS else 1)
    write = token * token_stride + head * head_stride
    query = (token * QUERIES + head) * SIZE if JOINS else write
    key = (token * KEYS + head) * SIZE if JOINS else write
    _turn(q_in + query, q_out + write, cos, sin, head < QUERIES,
          SIZE, PAIRS, INTERLEAVED, JOINS, SIZE_BLOCK, PAIR_BLOCK)  # fmt: skip
    _turn(k_in + key, k_out + write, cos, sin, head < KEYS,
          SIZE, PAIRS, INTERLEAVED, JOINS, SIZE_BLOCK, PAIR_BLOCK)  # fmt: skip
    _turn(v_in + key, v_out + write, cos, sin, head < KEYS,
          SIZE, 0, INTERLEAVED, JOINS, SIZE_BLOCK, PAIR_BLOCK)  # fmt: skip


def _launch(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout, joined: Sequence[Tensor]
) -> None:
    """Fill `qkv` from the tensors that are `joined`, or with none, turn it in place."""
    if cos.dtype != torch.float32 or sin.dtype != torch.float32:
        raise TypeError("rotary tables must be fp32: half precision blurs far positions")
    targets = heads.views(qkv.view(-1, qkv.shape[-1]))
    size_block = triton.next_power_of_2(heads.head_dim)
    head_block = max(ELEMENTS_PER_PROGRAM // size_block, 1)
    head_block = min(triton.next_power_of_2(heads.num_heads), head_block)
    pairs = heads.rotary_dim // 2
    rotary_kernel[len(targets[0]), triton.cdiv(heads.num_heads, head_block)](
        *(joined or targets), *targets, cos.contiguous(), sin.contiguous(),
        qkv.shape[-1], heads.head_dim * (3 if heads.by_head else 1),
        heads.num_heads, heads.num_kv_heads, heads.head_dim, pairs, heads.interleaved, bool(joined),
        head_block, size_block, triton.next_power_of_2(max(pairs, 1)),
    )  # fmt: skip


def _heads(numbers: list[int]) -> QKVLayout:
    queries, keys, size, rotary_dim, by_head, interleaved = numbers
    return QKVLayout(queries, keys, size, rotary_dim, bool(by_head), bool(interleaved))


@torch.library.custom_op("finetune::rotate_", mutates_args=["qkv"])
def _rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: list[int]) -> None:
    _launch(qkv, cos, sin, _heads(heads), joined=())


def _empty_fused(grads: list[Tensor], *_: Any) -> Tensor:
    width = sum(grad.shape[2] * grad.shape[3] for grad in grads)
    return grads[0].new_empty(*grads[0].shape[:2], width)


@torch.library.custom_op("finetune::rotary_join", mutates_args=())
def _join(grads: list[Tensor], cos: Tensor, sin: Tensor, heads: list[int]) -> Tensor:
    qkv = _empty_fused(grads)
    _launch(qkv, cos, sin, _heads(heads), [grad.contiguous() for grad in grads])
    return qkv


_join.register_fake(_empty_fused)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> Triple:
        ctx.save_for_backward(cos, sin)
        ctx.heads = [int(number) for number in heads]
        # The compiler drops this copy, as nothing else reads the projection.
        rotary_dim = qkv.clone(memory_format=torch.contiguous_format)
        _rotate(rotary_dim, cos, sin, ctx.heads)
        return heads.views(rotary_dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _join(list(grads), *ctx.saved_tensors, ctx.heads), None, None, None


def split_qkv_rope(qkv: Tensor, cos: Tensor, sin: Tensor, heads: QKVLayout) -> Triple:
    return _Split.apply(qkv, cos, sin, heads)
