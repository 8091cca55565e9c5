"""`rotary.rotary_split` as one Triton kernel.

Forward, it reads the fused projection where it lies and writes the three tensors that
attention takes. Backward, the same kernel turns the other way and writes one fused gradient.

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

ELEMENTS_PER_PROGRAM = 2048


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    source, target, cos, sin, head_exists,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr,
    SIZE_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotate one token's heads. `source` and `target` are columns of pointers, one a head."""
    if PAIRS > 0:
        pair = tl.arange(0, PAIR_BLOCK)[None, :]
        turned = head_exists & (pair < PAIRS)
        low = tl.load(source + pair, turned).to(tl.float32)
        high = tl.load(source + PAIRS + pair, turned).to(tl.float32)
        tl.store(target + pair, low * cos - high * sin, turned)
        tl.store(target + PAIRS + pair, high * cos + low * sin, turned)
    if 2 * PAIRS < HEAD_SIZE:
        dim = 2 * PAIRS + tl.arange(0, SIZE_BLOCK)[None, :]
        kept = head_exists & (dim < HEAD_SIZE)
        tl.store(target + dim, tl.load(source + dim, kept), kept)


@triton.jit
def rotary_kernel(  # type: ignore[no-untyped-def]
    q_in, k_in, v_in, q_out, k_out, v_out, cos_table, sin_table,
    in_token_stride, in_head_stride, out_token_stride, out_head_stride, table_stride,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, DIRECTION: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)  # offsets pass 2**31 in large batches
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    exists = head < HEADS
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    cos = tl.load(cos_table + token * table_stride + pair, pair < PAIRS)
    sin = tl.load(sin_table + token * table_stride + pair, pair < PAIRS) * DIRECTION
    read = token * in_token_stride + head * in_head_stride
    write = token * out_token_stride + head * out_head_stride
    _turn(q_in + read, q_out + write, cos, sin, exists, HEAD_SIZE, PAIRS, SIZE_BLOCK, PAIR_BLOCK)
    _turn(k_in + read, k_out + write, cos, sin, exists, HEAD_SIZE, PAIRS, SIZE_BLOCK, PAIR_BLOCK)
    _turn(v_in + read, v_out + write, cos, sin, exists, HEAD_SIZE, 0, SIZE_BLOCK, PAIR_BLOCK)


def _launch(
    sources: Sequence[Tensor], targets: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: int
) -> None:
    """Three [rows, length, heads, head_size] tensors on each side, of one layout a side."""
    if cos.dtype != torch.float32 or sin.dtype != torch.float32:
        raise TypeError("rotary tables must be fp32: half precision blurs far positions")
    rows, length, heads, head_size = sources[0].shape
    pairs = cos.shape[-1]
    cos, sin = (table.contiguous().view(rows * length, pairs) for table in (cos, sin))
    sources, targets = (
        [part.view(rows * length, heads, head_size) for part in side] for side in (sources, targets)
    )
    size_block = triton.next_power_of_2(head_size)
    head_block = min(triton.next_power_of_2(heads), max(ELEMENTS_PER_PROGRAM // size_block, 1))
    rotary_kernel[rows * length, triton.cdiv(heads, head_block)](
        *sources, *targets, cos, sin,
        *sources[0].stride()[:2], *targets[0].stride()[:2], pairs,
        heads, head_size, pairs, direction,
        head_block, size_block, triton.next_power_of_2(max(pairs, 1)),
    )  # fmt: skip


def _empty_parts(qkv: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*qkv.shape[:3], qkv.shape[4])
    return qkv.new_empty(shape), qkv.new_empty(shape), qkv.new_empty(shape)


def _empty_fused(query: Tensor, *_: Tensor) -> Tensor:
    return query.new_empty(*query.shape[:3], 3, query.shape[3])


@torch.library.custom_op("finetune::rotary_split", mutates_args=())
def rotary_split(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    parts = _empty_parts(qkv)
    _launch(qkv.contiguous().unbind(3), parts, cos, sin, direction=1)
    return parts


@torch.library.custom_op("finetune::rotary_join", mutates_args=())
def _rotary_join(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    qkv = _empty_fused(query)
    parts = [part.contiguous() for part in (query, key, value)]
    _launch(parts, qkv.unbind(3), cos, sin, direction=-1)
    return qkv


def _save_tables(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
    return _rotary_join(*grads, *ctx.saved_tensors), None, None


rotary_split.register_fake(_empty_parts)
_rotary_join.register_fake(_empty_fused)
rotary_split.register_autograd(_backward, setup_context=_save_tables)
