"""A trained MLP with GELU or SwiGLU fused into its matmuls, for Hopper GPUs.

The up projection's epilogue writes the activations and their slopes, which are their derivatives
by that projection's outputs. The epilogue of the down projection's backward matmul multiplies by
the slopes. So no [tokens, intermediate_size] tensor is read only to be written again.

The references are `gelu(linear(x))` and `silu(gate) * up`. Each library in `LIBRARIES` has the same
four kernels.
"""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.ops.kernels.matmul import linear

# A fit is [a, b, c] in gelu(x) = x * sigmoid(x (a + b x^2 + c x^4)). That defines the tanh form.
# It approximates the exact form to 3e-5 in value and 1e-4 in slope, and is much cheaper than erf.
GELU_FITS = {
    "gelu": [1.5949674, 0.07397666, -0.00069426],
    "gelu_tanh": [1.5957691, 0.07135482, 0.0],
}

LIBRARIES = {"Triton": "mlp_triton", "quack": "epilogues_quack"}


class FusedMLP(NamedTuple):
    """The two halves of an MLP. Neither gives its weight a gradient, and the biases are fp32."""

    gelu_fit: list[float] | None  # None for SwiGLU
    library: str

    def up(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Map [tokens, hidden_size] to the slopes and to activations, [tokens, intermediate_size].

        For SwiGLU, `weight` is the gate and up matrices, stacked, and there is no bias. For GELU
        there must be one. The slopes have the shape of `linear(inputs, weight)`, for which they
        stand in the autograd graph.
        """
        bias = None if bias is None else bias.detach()
        slopes, activations = _Up.apply(inputs, weight, bias, self.gelu_fit, self.library)
        return slopes, activations.detach()

    def down(
        self,
        slopes: Tensor,
        activations: Tensor,
        up_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """Return `linear(activations, weight, bias)`, [tokens, hidden_size]."""
        return _Down.apply(slopes, up_bias, bias, activations, weight, self.library)


def _kernels(library: str) -> Any:
    return import_module(f"{__package__}.{LIBRARIES[library]}")


def _empty_up_outputs(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    tokens, size = len(inputs), len(weight)
    intermediate_size = size // 2 if bias is None else size
    return inputs.new_empty(tokens, size), inputs.new_empty(tokens, intermediate_size)


@torch.library.custom_op("finetune::mlp_up", mutates_args=())
def _up(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, gelu_fit: list[float] | None, library: str
) -> tuple[Tensor, Tensor]:
    outputs = _empty_up_outputs(inputs, weight, bias)
    operands = inputs.contiguous(), weight.contiguous()
    if bias is None:
        _kernels(library).swiglu_up(*operands, *outputs)
    else:
        _kernels(library).gelu_up(*operands, bias.contiguous(), gelu_fit, *outputs)
    return outputs


def _empty_gradients(_: Tensor, weight: Tensor, slopes: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    return slopes.new_empty(slopes.shape), slopes.new_empty(weight.shape[1], dtype=torch.float32)


@torch.library.custom_op("finetune::mlp_down_backward", mutates_args=())
def _down_backward(
    grad: Tensor, weight: Tensor, slopes: Tensor, library: str
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the up projection's outputs and, for GELU only, of its bias."""
    up_grad, bias_grad = _empty_gradients(grad, weight, slopes)
    operands, kernels = (grad.contiguous(), weight.contiguous()), _kernels(library)
    if slopes.shape[1] == weight.shape[1]:
        return up_grad, kernels.gelu_down_backward(*operands, slopes, up_grad)
    kernels.swiglu_down_backward(*operands, slopes, up_grad)
    return up_grad, bias_grad


_up.register_fake(_empty_up_outputs)
_down_backward.register_fake(_empty_gradients)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gelu_fit: list[float] | None,
        library: str,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weight)
        return _up(inputs, weight, bias, gelu_fit, library)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grads[0], ctx.saved_tensors[0].T), None, None, None, None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        slopes: Tensor,
        up_bias: Tensor | None,
        bias: Tensor | None,
        activations: Tensor,
        weight: Tensor,
        library: str,
    ) -> Tensor:
        ctx.save_for_backward(weight, slopes)
        ctx.library, ctx.has_up_bias, ctx.has_bias = library, up_bias is not None, bias is not None
        return linear(activations, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        up_grad, up_bias_grad = _down_backward(grads[0], *ctx.saved_tensors, ctx.library)
        bias_grad = grads[0].sum(0, dtype=torch.float32) if ctx.has_bias else None
        return up_grad, up_bias_grad if ctx.has_up_bias else None, bias_grad, None, None, None
