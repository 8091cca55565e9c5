"""A linear layer whose three matmuls run in fp8: torchao's recipe of one scale a tensor.

Each scale comes from its tensor's largest value at that moment, so there is no state to save.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


class Cast(NamedTuple):
    """A matrix times `scale`, in both layouts: an fp8 matmul sums only along contiguous rows."""

    data: Tensor
    transposed: Tensor
    scale: Tensor


def cast_both_ways(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    data = to_fp8_saturated(matrix.float() * scale, dtype)
    return data, data.T.contiguous()


def cast(matrix: Tensor, dtype: torch.dtype = VALUES) -> Cast:
    # Row by row first, which the compiler can do in the kernel that makes the matrix.
    scale = amax_to_scale(torch.linalg.vector_norm(matrix, torch.inf, dim=1).amax(), dtype)
    if matrix.is_cuda:
        from finetune.kernels import fp8_triton

        data, transposed = fp8_triton.cast_both_ways(matrix, scale, dtype)
    else:
        data, transposed = cast_both_ways(matrix, scale, dtype)
    return Cast(data, transposed, scale)


def _product(
    left: tuple[Tensor, Tensor],
    right: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """left @ right.T, each with its scale. A `fast` sum has fewer bits than fp32."""
    (a, a_scale), (b, b_scale) = left, right
    if a.is_cuda:
        return addmm_float8_unwrapped(a, a_scale, b.T, b_scale, dtype, None, bias, fast)
    product = (a.float() / a_scale) @ (b.float() / b_scale).T
    return (product if bias is None else product + bias).to(dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, matrix: Cast
    ) -> Tensor:
        data, transposed, scale = cast(inputs)
        ctx.save_for_backward(transposed, scale, matrix.transposed, matrix.scale)
        ctx.weight_dtype, ctx.has_bias = weight.dtype, bias is not None
        shift = None if bias is None else bias.to(inputs.dtype)
        return _product((data, scale), (matrix.data, matrix.scale), inputs.dtype, shift, fast=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad], saved = grads, ctx.saved_tensors
        data, transposed, scale = cast(grad, GRADIENTS)
        return (
            _product((data, scale), saved[2:], grad.dtype),
            _product((transposed, scale), saved[:2], ctx.weight_dtype),
            grad.sum(0, dtype=torch.float32) if ctx.has_bias else None,
            None,
        )


def fp8_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, matrix: Cast) -> Tensor:
    """As `linear`, in the dtype of `inputs`. `matrix` is the cast of `weight`."""
    outputs = _Linear.apply(inputs.flatten(0, -2), weight, bias, matrix)
    return outputs.unflatten(0, inputs.shape[:-1])
