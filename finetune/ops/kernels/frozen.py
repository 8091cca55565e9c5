"""Frozen linear layers, plain or quantized (QLoRA), and their LoRA adapters, as one matmul.

The weights are dequantized for the forward pass, and again for the backward pass. Both passes are
custom ops, because the compiler would otherwise save every dequantized weight: a whole model.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.ops.kernels.matmul import linear
from finetune.ops.kernels.quantization import decode, decode_into


class Frozen(NamedTuple):
    """The weights of layers that read the same input, and whose outputs are concatenated."""

    weights: list[Tensor]  # each is [out_features, in_features], or its codes
    scales: list[Tensor]  # the scales of those weights that are quantized
    out_sizes: list[int]  # the out_features of each weight
    formats: str  # each weight's quantization or "", joined by commas, as ops take no list of str


class LoraArgs(NamedTuple):
    xA: Tensor  # [..., rank]: the inputs times lora_A
    lora_B: Tensor  # [sum(out_sizes), rank], already times the LoRA scaling
    # If lora_A, [rank, in_features], is given, the inputs' gradient includes the adapter's part.
    # `xA` must then have been computed from detached inputs.
    lora_A: Tensor | None
    used_rank: int  # The rest of the rank is zeros, for alignment.


def accumulates(grad: Tensor, out_sizes: list[int]) -> bool:
    """Return True if one backward matmul per layer beats a single one on the stacked weights.

    Each such matmul reads and writes the inputs' gradient. The factors are fitted to an H200.
    """
    tokens = grad.numel() // grad.shape[-1]
    return grad.is_cuda and tokens * (4 * len(out_sizes) - 1) <= 12 * sum(out_sizes)


def _matrices(frozen: Frozen, in_size: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield each weight, which is dequantized if it has to be, and else keeps its dtype."""
    scales = iter(frozen.scales)
    layers = zip(frozen.weights, frozen.out_sizes, frozen.formats.split(","), strict=True)
    for weight, size, format in layers:
        yield decode(weight, next(scales), format, [size, in_size], dtype) if format else weight


def _joined(
    frozen: Frozen, in_size: int, dtype: torch.dtype, extra: Tensor | None = None
) -> Tensor:
    """Dequantize and stack the weights, and append the columns `extra`, [sum(out_sizes), rank]."""
    if len(frozen.weights) == 1 and extra is None:
        return next(_matrices(frozen, in_size, dtype)).to(dtype)
    columns = in_size + (0 if extra is None else extra.shape[1])
    stacked = frozen.weights[0].new_empty((sum(frozen.out_sizes), columns), dtype=dtype)
    scales, parts = iter(frozen.scales), stacked[:, :in_size].split(frozen.out_sizes)
    for weight, format, rows in zip(frozen.weights, frozen.formats.split(","), parts, strict=True):
        if format:
            decode_into(weight, next(scales), format, rows)
        else:
            _copy_rows(weight, rows)
    if extra is not None:
        stacked[:, in_size:] = extra
    return stacked


def _copy_rows(source: Tensor, target: Tensor) -> None:
    """Copy a matrix into a wider one's columns, 8 bytes at a time where their layouts allow it.

    PyTorch does not vectorize a strided copy, so one of 2-byte elements is bound by latency.
    """
    matrices, per_word = (source, target), 8 // source.itemsize
    sizes = [n for m in matrices for n in (m.shape[1], m.stride(0), int(m.storage_offset()))]
    is_aligned = source.stride(1) == 1 and not any(size % per_word for size in sizes)
    if is_aligned and source.dtype == target.dtype:
        source, target = source.view(torch.int64), target.view(torch.int64)
    target.copy_(source)


@torch.library.custom_op("finetune::frozen_forward", mutates_args=())
def _forward(
    inputs: Tensor,
    weights: list[Tensor],
    scales: list[Tensor],
    out_sizes: list[int],
    formats: str,
    lora_B: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    in_size = inputs.shape[-1] - (0 if lora_B is None else lora_B.shape[1])
    frozen = Frozen(weights, scales, out_sizes, formats)
    return _linear(inputs, _joined(frozen, in_size, inputs.dtype, lora_B), bias)


@torch.library.custom_op("finetune::frozen_backward", mutates_args=())
def _backward(
    grad: Tensor,
    weights: list[Tensor],
    scales: list[Tensor],
    out_sizes: list[int],
    formats: str,
    in_size: int,
    adapter: list[Tensor],
    xA_grad: Tensor | None,
) -> Tensor:
    """Accumulate onto `xA_grad` times A. Without it, merge the `adapter`, which is B and A."""
    frozen = Frozen(weights, scales, out_sizes, formats)
    if xA_grad is not None:
        total = _linear(xA_grad, adapter[1].T, None)
        matrices = _matrices(frozen, in_size, grad.dtype)
        for part in grad.flatten(0, -2).split(out_sizes, 1):
            total.flatten(0, -2).addmm_(part, next(matrices).to(grad.dtype))
        return total
    matrix = _joined(frozen, in_size, grad.dtype)
    if adapter:
        # Rounding W + B A can lose a small adapter, but by less than the gradient's own rounding.
        B, A = adapter
        if not grad.is_cuda:
            matrix = matrix + B.float() @ A.float()
        elif matrix is weights[0]:
            matrix = matrix.addmm(B, A)
        else:
            matrix.addmm_(B, A)
    return _linear(grad, matrix.T, None)


def _linear(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    dtype = inputs.dtype
    with torch.autocast(inputs.device.type, enabled=False):
        if inputs.is_cuda:
            return linear(inputs, matrix, bias)
        # Accumulate in fp32 as a GPU does. The CPU's bf16 emulation does not reach custom ops.
        cast_bias = None if bias is None else bias.to(dtype)
        return linear(inputs.float(), matrix.to(dtype), cast_bias).to(dtype)


@_forward.register_fake
def _forward_fake(inputs: Tensor, _: Any, __: Any, out_sizes: list[int], *___: Any) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], sum(out_sizes))


@_backward.register_fake
def _backward_fake(grad: Tensor, *args: Any) -> Tensor:
    *_, in_size, _, _ = args
    return grad.new_empty(*grad.shape[:-1], in_size)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        bias: Tensor | None,
        xA: Tensor | None,
        lora_B: Tensor | None,
        lora_A: Tensor | None,
        frozen: Frozen,
    ) -> Tensor:
        ctx.save_for_backward(xA, lora_B, lora_A)
        ctx.frozen, ctx.in_size = frozen, inputs.shape[-1]
        ctx.bias_is_trained = bias is not None and bias.requires_grad
        # One matmul computes W x + B (A x), as [W, B] times [x, A x]. Early in training B (A x) is
        # so small that adding it to an already rounded W x would lose it. That rules out `addmm_`
        # too, as cuBLAS rounds the product before it adds.
        joined = inputs if xA is None else torch.cat([inputs, xA], -1)
        return _forward(joined, *frozen, lora_B, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad], (xA, lora_B, lora_A) = grads, ctx.saved_tensors
        xA_grad, lora_B_grad, bias_grad = small_gradients(grad, xA, lora_B, ctx.bias_is_trained)
        adapter = [] if lora_A is None else [lora_B, lora_A]
        onto = xA_grad if adapter and accumulates(grad, ctx.frozen.out_sizes) else None
        x_grad = _backward(grad, *ctx.frozen, ctx.in_size, adapter, onto)
        return x_grad, bias_grad, xA_grad, lora_B_grad, None, None


def small_gradients(
    grad: Tensor, xA: Tensor | None, lora_B: Tensor | None, has_bias: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of `xA`, `lora_B` and the bias, given that of the outputs."""
    flat = grad.flatten(0, -2)
    return (
        None if lora_B is None else linear(grad, lora_B.T),
        None if xA is None else linear(flat.T, xA.flatten(0, -2).T),
        flat.sum(0, dtype=torch.float32) if has_bias else None,
    )


def frozen_linear(
    inputs: Tensor, frozen: Frozen, bias: Tensor | None = None, adapter: LoraArgs | None = None
) -> Tensor:
    """Apply the layers to `inputs`, [..., in_features], giving [..., sum(out_sizes)].

    The result and `adapter` have the dtype of `inputs`. `bias` is fp32 [sum(out_sizes)].
    """
    xA, lora_B, lora_A, _ = adapter or (None, None, None, 0)
    return _FrozenLinear.apply(inputs, bias, xA, lora_B, lora_A, frozen)
