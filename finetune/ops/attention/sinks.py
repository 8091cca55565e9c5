"""Attention sinks on the cuDNN and FlashAttention kernels, which have none of their own.

A sink adds exp(sink) to the softmax's denominator. That scales the kernel's output by
sigmoid(logsumexp - sink), and turns its logsumexp into logaddexp(logsumexp, sink). The kernel's
backward pass rebuilds the attention weights from those two tensors, so with the corrected ones it
gives the exact gradients of q, k and v.

Both passes are custom ops, because the kernels assume strides that the compiler need not keep. They
take q, k and v as `attend` does, and the logsumexp is [batch, num_heads, seq_len].
"""

from typing import Any

import torch
from torch import Tensor

from finetune.ops.attention.base import AttentionSpec

_aten = torch.ops.aten


def attend_with_sinks(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    layout: Tensor | None,
    spec: AttentionSpec,
) -> Tensor:
    """Run `attend` on the `kernel` "cudnn" or "flash", with the layout of that backend."""
    options = kernel, spec.scale, spec.shape.max_seqlen, spec.window or 0
    return _forward(q, k, v, sinks, layout, *options)[0]


def _flash_options(scale: float, window: int) -> dict[str, Any]:
    sides = {"window_size_left": window - 1, "window_size_right": 0}  # -1 is no limit
    return {"dropout_p": 0.0, "is_causal": not window, "scale": scale, **sides}


@torch.library.custom_op("finetune::sink_attention_forward", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    layout: Tensor | None,
    kernel: str,
    scale: float,
    max_seqlen: int,
    window: int,
) -> tuple[Tensor, Tensor]:
    batch, seq_len, num_heads, _ = q.shape
    if kernel == "cudnn":
        output, logsumexp, *_ = _aten._scaled_dot_product_cudnn_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), layout, True, is_causal=True, scale=scale
        )
        output, logsumexp = output.transpose(1, 2), logsumexp.view(batch, num_heads, seq_len)
    else:
        output, logsumexp, *_ = _aten._flash_attention_forward(
            *(x.flatten(0, 1) for x in (q, k, v)),
            *(layout, layout, max_seqlen, max_seqlen),
            return_debug_mask=False,
            **_flash_options(scale, window),
        )
        output = output.unflatten(0, (batch, seq_len))
        logsumexp = logsumexp.view(num_heads, batch, seq_len).transpose(0, 1)
    output *= (logsumexp - sinks[:, None]).sigmoid().mT.unsqueeze(-1)
    return output.contiguous(), torch.logaddexp(logsumexp, sinks[:, None]).contiguous()


@_forward.register_fake
def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, seq_len, num_heads = q.shape[:3]
    logsumexp = q.new_empty((batch, num_heads, seq_len), dtype=torch.float32)
    return q.new_empty((batch, seq_len, num_heads, v.shape[-1])), logsumexp


@torch.library.custom_op("finetune::sink_attention_backward", mutates_args=())
def _backward(
    tensors: list[Tensor],
    logsumexp: Tensor,
    layout: Tensor | None,
    kernel: str,
    scale: float,
    max_seqlen: int,
    window: int,
) -> list[Tensor]:
    """Return the gradients of q, k and v from [grad_output, q, k, v, output]."""
    tensors = [tensors[0].contiguous(), *tensors[1:4], tensors[4].contiguous()]
    batch, _, seq_len = logsumexp.shape
    # Without dropout, neither kernel reads its random state.
    if kernel == "cudnn":
        seed = logsumexp.new_empty((), dtype=torch.int64)
        grads = _aten._scaled_dot_product_cudnn_attention_backward(
            *(x.transpose(1, 2) for x in tensors),
            logsumexp.contiguous().unsqueeze(-1),
            *(seed, seed, layout, None, None, seq_len, seq_len),
            dropout_p=0.0,
            is_causal=True,
            scale=scale,
        )
        return [grad.transpose(1, 2).contiguous() for grad in grads]
    grads = _aten._flash_attention_backward(
        *(x.flatten(0, 1) for x in tensors),
        logsumexp.transpose(0, 1).flatten(1).contiguous(),
        *(layout, layout, max_seqlen, max_seqlen),
        rng_state=logsumexp.new_empty(2, dtype=torch.uint64),
        unused=logsumexp.new_empty(0),
        **_flash_options(scale, window),
    )
    return [grad.unflatten(0, (batch, seq_len)).contiguous() for grad in grads]


@_backward.register_fake
def _backward_fake(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors[1:4]]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:]


def _autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, layout, output, logsumexp = ctx.saved_tensors
    grads = _backward([grad, q, k, v, output], logsumexp, layout, *ctx.options)
    sinks_grad = None
    if ctx.needs_input_grad[3]:
        sink_weights = (sinks[:, None] - logsumexp).exp()
        sinks_grad = -(sink_weights * (grad.float() * output).sum(-1).mT).sum((0, 2))
    return *grads, sinks_grad, *[None] * 5


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
