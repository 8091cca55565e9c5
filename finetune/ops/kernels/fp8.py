"""A linear layer whose three matmuls run in fp8, with torchao's tensorwise dynamic scaling.

Each scale comes from its tensor's current amax, so there is no state to checkpoint.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchao.float8.float8_ops import addmm_float8_unwrapped
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

from finetune.ops.kernels.quantization import E4M3

E5M2 = torch.float8_e5m2  # Gradients have this format, and values E4M3.
MAX_GELU_SLOPE = 1.13
Scaled = tuple[Tensor, Tensor]  # fp8 values, and their scale


class Fp8Matrix(NamedTuple):
    """A matrix times `scale`, and its transpose: an fp8 matmul reduces only contiguous rows."""

    data: Tensor  # [rows, columns]
    transposed: Tensor  # [columns, rows]
    scale: Tensor  # a scalar
    sums: Tensor  # [tiles, columns]: a gradient's column sums before the cast, for the bias


def cast_transpose(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return [rows, columns] times a scalar in fp8, its transpose, and the unscaled column sums."""
    data = to_fp8_saturated(matrix.float() * scale, dtype)
    return data, data.T.contiguous(), matrix.sum(0, keepdim=True, dtype=torch.float32)


def cast(
    matrix: Tensor,
    dtype: torch.dtype = E4M3,
    gelu_fit: list[float] | None = None,
    gelu_input: Tensor | None = None,
) -> Fp8Matrix:
    """Cast [rows, columns] to fp8. The GELU options need a GPU: see `fp8_triton.cast_transpose`."""
    # Reduce each row first, which the compiler can fuse into the kernel that makes the matrix.
    amax = matrix.abs().amax(1).amax().float()
    scale = amax_to_scale(amax if gelu_input is None else MAX_GELU_SLOPE * amax, dtype)
    if matrix.is_cuda:
        from finetune.ops.kernels import fp8_triton

        parts = fp8_triton.cast_transpose(matrix, scale, dtype, dtype == E5M2, gelu_fit, gelu_input)
    else:
        parts = cast_transpose(matrix, scale, dtype)
    return Fp8Matrix(parts[0], parts[1], scale, parts[2])


def _scaled_mm(
    left: Scaled,
    right: Scaled,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Multiply [m, k] by [k, n], undoing their scales. `fast_accum` sums in less than fp32."""
    (a, a_scale), (b, b_scale) = left, right
    if a.is_cuda:
        return addmm_float8_unwrapped(a, a_scale, b, b_scale, dtype, None, bias, fast_accum)
    product = (a.float() / a_scale) @ (b.float() / b_scale)
    return (product if bias is None else product + bias).to(dtype)


def _forward(
    inputs: Fp8Matrix, matrix: Fp8Matrix, bias: Tensor | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the outputs, [tokens, out_features], and the tensors that `_backward` needs."""
    bf16_bias = None if bias is None else bias.bfloat16()
    pairs = (inputs.data, inputs.scale), (matrix.data.T, matrix.scale)
    # If `.T` were left to the backward pass, these would outlive it when compiled by PyTorch 2.11.
    saved = inputs.transposed.T, inputs.scale, matrix.transposed.T, matrix.scale
    return _scaled_mm(*pairs, torch.bfloat16, bf16_bias, fast_accum=True), saved


def _backward(grad: Fp8Matrix, saved: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the inputs, of the weight in `dtype`, and of the bias."""
    return (
        _scaled_mm((grad.data, grad.scale), saved[2:], torch.bfloat16),
        _scaled_mm((grad.transposed, grad.scale), saved[:2], dtype),
        grad.sums.sum(0),
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, matrix: Fp8Matrix
    ) -> Tensor:
        outputs, saved = _forward(cast(inputs), matrix, bias)
        ctx.save_for_backward(*saved)
        ctx.dtype, ctx.has_bias = weight.dtype, bias is not None
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dx, dw, db = _backward(cast(grads[0], E5M2), ctx.saved_tensors, ctx.dtype)
        return dx, dw, db if ctx.has_bias else None, None


class _GeluMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        up_weight: Tensor,
        up_bias: Tensor,
        down_weight: Tensor,
        down_bias: Tensor,
        up: Fp8Matrix,
        down: Fp8Matrix,
        gelu_fit: list[float],
    ) -> Tensor:
        gelu_input, saved_up = _forward(cast(inputs), up, up_bias)
        outputs, saved_down = _forward(cast(gelu_input, E4M3, gelu_fit), down, down_bias)
        ctx.save_for_backward(gelu_input, *saved_up, *saved_down)
        ctx.dtype, ctx.fit = up_weight.dtype, gelu_fit
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gelu_input, *saved = ctx.saved_tensors
        gelu_grad, *down_grads = _backward(cast(grads[0], E5M2), saved[4:], ctx.dtype)
        up_grads = _backward(cast(gelu_grad, E5M2, ctx.fit, gelu_input), saved[:4], ctx.dtype)
        return *up_grads, *down_grads, None, None, None


class Layer(NamedTuple):
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None  # [out_features]
    matrix: Fp8Matrix  # the weight, cast


def fp8_linear(inputs: Tensor, layer: Layer) -> Tensor:
    """Apply `layer` to bf16 `inputs`, [..., in_features]."""
    return _Linear.apply(inputs.flatten(0, -2), *layer).unflatten(0, inputs.shape[:-1])


def fp8_gelu_mlp(inputs: Tensor, up: Layer, down: Layer, gelu_fit: list[float]) -> Tensor:
    """Apply two biased layers to [tokens, hidden_size], with the GELU fused into the fp8 casts."""
    return _GeluMlp.apply(inputs, *up[:2], *down[:2], up.matrix, down.matrix, gelu_fit)
