"""A linear layer whose three matmuls run in fp8: torchao's recipe of one scale a tensor.

Each scale comes from its tensor's largest value at that moment, so there is no state to save.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
STEEPEST = 1.13  # GELU's slope
Pair = tuple[Tensor, Tensor]  # fp8 values, and their scale


class Cast(NamedTuple):
    """A matrix times `scale`, in both layouts: an fp8 matmul sums only along contiguous rows."""

    data: Tensor
    transposed: Tensor
    scale: Tensor
    sums: Tensor  # of a gradient's columns before the cast, in parts


def cast_both_ways(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    data = to_fp8_saturated(matrix.float() * scale, dtype)
    return data, data.T.contiguous(), matrix.sum(0, keepdim=True, dtype=torch.float32)


def cast(
    matrix: Tensor,
    dtype: torch.dtype = VALUES,
    fit: list[float] | None = None,
    before: Tensor | None = None,
) -> Cast:
    """For `fit` and `before`, which need a GPU, see `fp8_triton.cast_both_ways`."""
    # Row by row first, which the compiler can do in the kernel that makes the matrix.
    largest = matrix.abs().amax(1).amax().float()
    scale = amax_to_scale(largest if before is None else STEEPEST * largest, dtype)
    if matrix.is_cuda:
        from finetune.ops.kernels import fp8_triton

        parts = fp8_triton.cast_both_ways(matrix, scale, dtype, dtype == GRADIENTS, fit, before)
    else:
        parts = cast_both_ways(matrix, scale, dtype)
    return Cast(parts[0], parts[1], scale, parts[2])


def _product(
    left: Pair,
    right: Pair,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """left @ right, each with its scale. A `fast` sum has fewer bits than fp32."""
    (a, a_scale), (b, b_scale) = left, right
    if a.is_cuda:
        return addmm_float8_unwrapped(a, a_scale, b, b_scale, dtype, None, bias, fast)
    product = (a.float() / a_scale) @ (b.float() / b_scale)
    return (product if bias is None else product + bias).to(dtype)


def _forward(inputs: Cast, matrix: Cast, bias: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The outputs, and what `_backward` needs."""
    shift = None if bias is None else bias.bfloat16()
    pairs = (inputs.data, inputs.scale), (matrix.data.T, matrix.scale)
    # Turned only in the backward pass, they would outlive it when PyTorch 2.11 compiles them.
    kept = inputs.transposed.T, inputs.scale, matrix.transposed.T, matrix.scale
    return _product(*pairs, torch.bfloat16, shift, fast=True), kept


def _backward(grad: Cast, kept: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the inputs, of the weight in its `dtype`, and of the bias."""
    return (
        _product((grad.data, grad.scale), kept[2:], torch.bfloat16),
        _product((grad.transposed, grad.scale), kept[:2], dtype),
        grad.sums.sum(0),
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, matrix: Cast
    ) -> Tensor:
        outputs, kept = _forward(cast(inputs), matrix, bias)
        ctx.save_for_backward(*kept)
        ctx.dtype, ctx.has_bias = weight.dtype, bias is not None
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias = _backward(cast(grads[0], GRADIENTS), ctx.saved_tensors, ctx.dtype)
        return inputs, weight, bias if ctx.has_bias else None, None


class _GeluMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        up_weight: Tensor,
        up_bias: Tensor,
        down_weight: Tensor,
        down_bias: Tensor,
        up: Cast,
        down: Cast,
        fit: list[float],
    ) -> Tensor:
        before, kept_up = _forward(cast(inputs), up, up_bias)
        outputs, kept_down = _forward(cast(before, VALUES, fit), down, down_bias)
        ctx.save_for_backward(before, *kept_up, *kept_down)
        ctx.dtype, ctx.fit = up_weight.dtype, fit
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        before, *kept = ctx.saved_tensors
        after, *down = _backward(cast(grads[0], GRADIENTS), kept[4:], ctx.dtype)
        inputs_and_up = _backward(cast(after, GRADIENTS, ctx.fit, before), kept[:4], ctx.dtype)
        return *inputs_and_up, *down, None, None, None


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    matrix: Cast  # of the weight


def fp8_linear(inputs: Tensor, layer: Layer) -> Tensor:
    """As `linear` on bf16 inputs."""
    return _Linear.apply(inputs.flatten(0, -2), *layer).unflatten(0, inputs.shape[:-1])


def fp8_gelu_mlp(inputs: Tensor, up: Layer, down: Layer, fit: list[float]) -> Tensor:
    """Two of those with biases, on [tokens, width]. The GELU between them is part of the casts."""
    return _GeluMlp.apply(inputs, *up[:2], *down[:2], up.matrix, down.matrix, fit)
