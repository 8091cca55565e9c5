"""FlashAttention-4, whose kernels for Hopper and Blackwell are compiled at the first call.

The library's own entry points break a compiled graph. The custom ops here call the same forward and
backward functions. Their `layout` is a list of tensors: none for full rows, the cu_seqlens for
packed rows, which they then take end to end, or the block-sparse mask of a tree.
"""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from finetune.ops.attention import base
from finetune.ops.attention.base import HALF, AttentionBackend, AttentionSpec, BackendSupport
from finetune.ops.attention.block_mask import counts_and_indices, tree_blocks
from finetune.ops.kernels.rope import QKVLayout
from finetune.utils.files import cache_folder

INSTALL = "install this package with its flash4 extra"


class Flash4Attention(AttentionBackend):
    support = BackendSupport(
        (9, 0),
        HALF,
        head_dims=range(8, 257, 8),
        dropout=False,
        softcap=False,
        sinks=False,
        # Elsewhere, the kernels' tiles do not match the blocks of a tree's mask.
        tree_capability=(9, 0),
        max_tree_head_dim=128,
    )
    fix = f"To try it, {INSTALL}."

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        _interface()

    def layout(self, positions: Tensor) -> list[Tensor]:
        shape = self.spec.shape
        if shape.packed or shape.max_seqlen < shape.seq_len:
            return [base.cu_seqlens(positions, shape.max_segments)]
        return []

    def tree_layout(self, positions: Tensor, ends: Tensor) -> list[Tensor]:
        """List the partial and the full blocks by query, the same by key, and the mask's inputs.

        Those are each token's end, and with a window, its position and the first one that it sees.
        """
        window = self.spec.window
        partial, full = tree_blocks(positions, ends, window)
        blocks = [
            x for each in (partial, full, partial.mT, full.mT) for x in counts_and_indices(each)
        ]
        by_token = [ends, positions, positions - window + 1] if window else [ends]
        return [*blocks, *(x[0].int() for x in by_token)]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: list[Tensor],
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        spec, (q, k, v) = self.spec, base.pad_heads(q, k, v)
        qkv = [x.flatten(0, 1) if _is_varlen(layout) else x for x in (q, k, v)]
        output, _ = _forward(*qkv, layout, spec.shape.max_seqlen, spec.window or 0, spec.scale)
        return output.view(q.shape)[..., : spec.v_head_dim]

    def attend_qkvpacked(self, qkv: Tensor, heads: QKVLayout, layout: list[Tensor]) -> Tensor:
        """Run `attend` on the views of `qkv`, and write their gradients into one such tensor."""
        spec, rows = self.spec, qkv.flatten(0, 1) if _is_varlen(layout) else qkv
        options = spec.shape.max_seqlen, spec.window or 0, spec.scale
        output = _QKVPacked.apply(rows, heads, layout, *options)
        return output.view(*qkv.shape[:2], heads.num_heads, heads.head_dim)


@cache
def _interface() -> Any:
    # Without these, the library would compile its kernels again at every start.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(cache_folder() / "flash4"))
    # Its compiler gives this harmless warning for every kernel.
    warnings.filterwarnings("ignore", "Argument aux_data")
    try:
        from flash_attn.cute import interface
    except ImportError as error:
        raise ImportError(f"{error}; {INSTALL}") from error
    return interface


def _is_varlen(layout: list[Tensor]) -> bool:
    return len(layout) == 1


def _options(
    layout: list[Tensor], max_seqlen: int, window: int, scale: float, backward: bool = False
) -> dict[str, Any]:
    if len(layout) > 1:
        from finetune.ops.attention.flash4_tree import tree_options

        return {"softmax_scale": scale} | tree_options(layout, backward)
    options: dict[str, Any] = {"causal": True, "softmax_scale": scale}
    if window:
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    if _is_varlen(layout):
        options |= {"cu_seqlens_q": layout[0], "cu_seqlens_k": layout[0]}
        options |= {"max_seqlen_q": max_seqlen, "max_seqlen_k": max_seqlen}
    return options


def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, tokens, num_heads = q.shape[:-1]
    return q.new_empty(q.shape), q.new_empty(*batch, num_heads, tokens, dtype=torch.float32)


def _empty_gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors[:3]]


@torch.library.custom_op("finetune::flash4_forward", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: list[Tensor],
    max_seqlen: int,
    window: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    output, logsumexp = _empty_outputs(q)
    options = _options(layout, max_seqlen, window, scale)
    qkv = (x.detach() for x in (q, k, v))
    _interface()._flash_attn_fwd(*qkv, return_lse=True, out=output, lse=logsumexp, **options)
    return output, logsumexp


@torch.library.custom_op("finetune::flash4_backward", mutates_args=())
def _backward(
    tensors: list[Tensor], layout: list[Tensor], max_seqlen: int, window: int, scale: float
) -> list[Tensor]:
    """Return the gradients of q, k and v from [q, k, v, output, grad_output, logsumexp]."""
    gradients = _empty_gradients(tensors)
    options = _options(layout, max_seqlen, window, scale, backward=True)
    _write_gradients(tensors, gradients, options)
    return gradients


def _empty_qkv_gradient(tensors: list[Tensor], *_: Any) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape)


@torch.library.custom_op("finetune::flash4_qkvpacked_backward", mutates_args=())
def _qkvpacked_backward(
    tensors: list[Tensor],
    heads: list[int],
    layout: list[Tensor],
    max_seqlen: int,
    window: int,
    scale: float,
) -> Tensor:
    """Return the gradient of qkv from [qkv, output, grad_output, logsumexp]."""
    views, gradient = QKVLayout.from_ints(heads).views, _empty_qkv_gradient(tensors)
    options = _options(layout, max_seqlen, window, scale, backward=True)
    _write_gradients([*views(tensors[0]), *tensors[1:]], views(gradient), options)
    return gradient


def _write_gradients(
    tensors: Sequence[Tensor], gradients: Sequence[Tensor], options: dict[str, Any]
) -> None:
    dq, dk, dv = gradients
    _interface()._flash_attn_bwd(*(x.detach() for x in tensors), dq=dq, dk=dk, dv=dv, **options)


class _QKVPacked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        heads: QKVLayout,
        layout: list[Tensor],
        max_seqlen: int,
        window: int,
        scale: float,
    ) -> Tensor:
        ctx.heads, ctx.options = heads.as_ints(), (max_seqlen, window, scale)
        output, logsumexp = _forward(*heads.views(qkv), layout, *ctx.options)
        ctx.save_for_backward(qkv, output, logsumexp, *layout)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, output, logsumexp, *layout = ctx.saved_tensors
        tensors = [qkv, output, grads[0], logsumexp]
        return _qkvpacked_backward(tensors, ctx.heads, layout, *ctx.options), *[None] * 5


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3])
    ctx.options = inputs[4:]


def _autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    q, k, v, output, logsumexp, *layout = ctx.saved_tensors
    gradients = _backward([q, k, v, output, grad, logsumexp], layout, *ctx.options)
    return *gradients, [None] * len(layout), None, None, None


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_qkvpacked_backward.register_fake(_empty_qkv_gradient)
_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
