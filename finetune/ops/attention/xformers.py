"""xFormers' memory_efficient_attention with a block-diagonal causal mask.

Its mask is a Python object that lists each batch's lengths, which would recompile a block for
every batch. So the function's forward and backward halves are custom operators that take the
borders as a tensor, and build the mask inside.
"""

import ctypes
import math
from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from finetune.ops.attention.base import (
    HALF,
    AttentionBackend,
    AttentionSpec,
    BackendSupport,
    cu_seqlens,
)

INSTALL = "pip install xformers==0.0.35 nvidia-cuda-runtime-cu12"


class XformersAttention(AttentionBackend):
    support = BackendSupport((6, 0), head_dims=range(8, 257, 8), dropout=False)
    cure = f"Run: {INSTALL}"

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        _library()
        ampere = torch.cuda.get_device_capability(spec.device) >= (8, 0)
        self._flash = ampere and spec.dtype in HALF  # otherwise its CUTLASS kernel

    def layout(self, positions: Tensor) -> Tensor:
        return cu_seqlens(positions, self.spec.shape.max_segments)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor, dropout: float
    ) -> Tensor:
        spec = self.spec
        key, value = spec.repeat_kv(key), spec.repeat_kv(value)  # its backward pass has no groups
        parts = (part.flatten(0, 1).unsqueeze(0).contiguous() for part in (query, key, value))
        longest, window = spec.shape.max_seqlen, spec.window or 0
        output, _ = _forward(*parts, layout, longest, window, spec.scale, self._flash)
        return output.view(query.shape)


@cache
def _library() -> Any:
    """xformers.ops.fmha, once the CUDA 12 runtime that it links against is loaded."""
    try:
        runtime = metadata.files("nvidia-cuda-runtime-cu12") or []
    except metadata.PackageNotFoundError:
        runtime = []  # the system may have its own
    for file in runtime:
        if file.name == "libcudart.so.12":
            ctypes.CDLL(str(file.locate()))
    try:
        from xformers.ops import fmha
    except ImportError as error:
        raise ImportError(f"{error}; run: {INSTALL}") from error
    return fmha


def _mask(offsets: Tensor, longest: int, window: int) -> Any:
    masks = _library().attn_bias
    # The host's copy of the offsets only serves to check that queries and keys agree.
    info = masks._SeqLenInfo(seqstart=offsets, max_seqlen=longest, min_seqlen=0, seqstart_py=[])
    mask = masks.BlockDiagonalCausalMask(q_seqinfo=info, k_seqinfo=info)
    return mask.make_local_attention(window) if window else mask


def _kernels(flash: bool) -> Any:
    return _library().flash if flash else _library().cutlass


@torch.library.custom_op("finetune::xformers_forward", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    window: int,
    scale: float,
    flash: bool,
) -> tuple[Tensor, Tensor]:
    output, logsumexp = _library().memory_efficient_attention_forward_requires_grad(
        query, key, value, _mask(offsets, longest, window), scale=scale, op=_kernels(flash).FwOp
    )
    return output.contiguous(), logsumexp.contiguous()


@_forward.register_fake
def _forward_shapes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    window: int,
    scale: float,
    flash: bool,
) -> tuple[Tensor, Tensor]:
    _, tokens, heads, _ = query.shape
    per_segment = (offsets.shape[0] - 1, heads, math.ceil(longest / 32) * 32)
    logsumexp = query.new_empty((1, heads, tokens) if flash else per_segment, dtype=torch.float32)
    return query.new_empty(query.shape), logsumexp


@torch.library.custom_op("finetune::xformers_backward", mutates_args=())
def _backward(
    tensors: list[Tensor], offsets: Tensor, longest: int, window: int, scale: float, flash: bool
) -> list[Tensor]:
    """tensors: the output's gradient, the output, its logsumexp, query, key and value."""
    grads = _library().memory_efficient_attention_backward(
        *tensors, _mask(offsets, longest, window), scale=scale, op=_kernels(flash).BwOp
    )
    return [grad.contiguous() for grad in grads]


@_backward.register_fake
def _backward_shapes(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in tensors[3:]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, offsets = ctx.saved_tensors
    return *_backward([grad, *tensors], offsets, *ctx.options), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
