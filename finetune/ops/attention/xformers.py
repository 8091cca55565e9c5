"""xFormers' memory_efficient_attention with a block-diagonal causal mask.

That mask is a Python object that lists each batch's lengths, so it would recompile a block for
every batch. The forward and backward passes are therefore custom ops that build the mask from
cu_seqlens, [max_segments + 1]. They take q, k and v as [1, batch * seq_len, num_heads, head_dim].
"""

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from finetune.ops.attention import base
from finetune.ops.attention.base import AttentionBackend, AttentionSpec, BackendSupport, cu_seqlens

INSTALL = "pip install xformers==0.0.35 nvidia-cuda-runtime-cu12"


class XformersAttention(AttentionBackend):
    support = BackendSupport(
        (6, 0), head_dims=range(8, 257, 8), dropout=False, softcap=False, sinks=False, trees=False
    )
    fix = f"Run: {INSTALL}"

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        _fmha()
        is_ampere = torch.cuda.get_device_capability(spec.device) >= (8, 0)
        self._flash = is_ampere and spec.dtype in base.HALF  # otherwise use the CUTLASS kernel

    def layout(self, positions: Tensor) -> Tensor:
        return cu_seqlens(positions, self.spec.shape.max_segments)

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
        q, k, v = base.pad_heads(q, k, v)
        k, v = spec.repeat_kv(k), spec.repeat_kv(v)  # xFormers' backward pass has no GQA
        qkv = (x.flatten(0, 1).unsqueeze(0).contiguous() for x in (q, k, v))
        max_seqlen, window = spec.shape.max_seqlen, spec.window or 0
        output, _ = _forward(*qkv, layout, max_seqlen, window, spec.scale, self._flash)
        return output.view(q.shape)[..., : spec.v_head_dim]


@cache
def _fmha() -> Any:
    """Import xformers.ops.fmha, after loading the CUDA 12 runtime that it links against."""
    try:
        runtime = metadata.files("nvidia-cuda-runtime-cu12") or []
    except metadata.PackageNotFoundError:
        runtime = []  # the system may have its own
    for file in runtime:
        if file.name == "libcudart.so.12":
            ctypes.CDLL(str(file.locate()))
    try:
        with _hiding_flash4():
            from xformers.ops import fmha
    except ImportError as error:
        raise ImportError(f"{error}; run: {INSTALL}") from error
    return fmha


@contextmanager
def _hiding_flash4() -> Iterator[None]:
    """Make `flash_attn` unimportable inside this context, unless it is FlashAttention-2.

    FlashAttention-4 installs under that name too, and xFormers fails to import if it finds it.
    """
    if not find_spec("flash_attn") or find_spec("flash_attn.flash_attn_interface"):
        yield
        return
    package = import_module("flash_attn")
    sys.modules["flash_attn"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.modules["flash_attn"] = package


def _mask(seqstart: Tensor, max_seqlen: int, window: int) -> Any:
    masks = _fmha().attn_bias
    # seqstart is xFormers' name for cu_seqlens. Its host copy only checks that q and k agree.
    info = masks._SeqLenInfo(seqstart=seqstart, max_seqlen=max_seqlen, min_seqlen=0, seqstart_py=[])
    mask = masks.BlockDiagonalCausalMask(q_seqinfo=info, k_seqinfo=info)
    return mask.make_local_attention(window) if window else mask


def _kernels(flash: bool) -> Any:
    return _fmha().flash if flash else _fmha().cutlass


@torch.library.custom_op("finetune::xformers_forward", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqstart: Tensor,
    max_seqlen: int,
    window: int,
    scale: float,
    flash: bool,
) -> tuple[Tensor, Tensor]:
    output, logsumexp = _fmha().memory_efficient_attention_forward_requires_grad(
        q, k, v, _mask(seqstart, max_seqlen, window), scale=scale, op=_kernels(flash).FwOp
    )
    return output.contiguous(), logsumexp.contiguous()


@_forward.register_fake
def _forward_fake(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqstart: Tensor,
    max_seqlen: int,
    window: int,
    scale: float,
    flash: bool,
) -> tuple[Tensor, Tensor]:
    _, tokens, num_heads, _ = q.shape
    per_segment = (seqstart.shape[0] - 1, num_heads, math.ceil(max_seqlen / 32) * 32)
    logsumexp = q.new_empty((1, num_heads, tokens) if flash else per_segment, dtype=torch.float32)
    return q.new_empty(q.shape), logsumexp


@torch.library.custom_op("finetune::xformers_backward", mutates_args=())
def _backward(
    tensors: list[Tensor], seqstart: Tensor, max_seqlen: int, window: int, scale: float, flash: bool
) -> list[Tensor]:
    """Return the gradients of q, k and v from [grad_output, output, logsumexp, q, k, v]."""
    grads = _fmha().memory_efficient_attention_backward(
        *tensors, _mask(seqstart, max_seqlen, window), scale=scale, op=_kernels(flash).BwOp
    )
    return [grad.contiguous() for grad in grads]


@_backward.register_fake
def _backward_fake(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors[3:]]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]


def _autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, seqstart = ctx.saved_tensors
    return *_backward([grad, *tensors], seqstart, *ctx.options), *[None] * 5


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
