"""Frozen linear layers whose matmuls run in fp8, with their LoRA adapters in half precision.

A weight has a scale for each output feature, and an input or a gradient has one for each token.
All are e4m3. The adapter's product is added to the fp32 sum, before that is rounded.
"""

from typing import Any

import torch
from torch import Tensor

from finetune.ops.kernels.frozen import Frozen, LoraArgs, small_gradients
from finetune.ops.kernels.quantization import E4M3, FP8_MULTIPLE, quantize_rows


def runs_in_fp8(frozen: Frozen, inputs: Tensor) -> bool:
    """Return False if the weights must be decoded: for fp16 or fp32 inputs, or at odd sizes."""
    is_aligned = not any(size % FP8_MULTIPLE for size in (inputs.shape[-1], *frozen.out_sizes))
    is_fp8 = frozen.formats == ",".join(["fp8"] * len(frozen.weights))
    return is_fp8 and is_aligned and inputs.dtype == torch.bfloat16


def scaled_matmul(
    out: Tensor,
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor | None,
    low_rank: list[Tensor],
    bias: Tensor | None,
) -> None:
    """Write `left @ right.T`, of fp8 [m, k] and [n, k] with per-row scales, to `out`, [m, n].

    `low_rank` is empty, or [m, rank] and [n, rank], whose product is added like `bias`, [n].
    """
    total = left.float() @ right.float().T * left_scales[:, None]
    if right_scales is not None:
        total *= right_scales
    if low_rank:
        total += low_rank[0].float() @ low_rank[1].float().T
    out.copy_(total if bias is None else total + bias)


@torch.library.custom_op("finetune::frozen_fp8_forward", mutates_args=())
def _forward(
    inputs: Tensor,
    input_scales: Tensor,
    weights: list[Tensor],
    scales: list[Tensor],
    adapter: list[Tensor],
    bias: Tensor | None,
    rank: int,
) -> Tensor:
    outputs, start = _empty_outputs(inputs, input_scales, weights), 0
    for codes, its_scales in zip(weights, scales, strict=True):
        part = slice(start, start + len(codes))
        start = part.stop
        low_rank = [adapter[0][:, :rank], adapter[1][part, :rank]] if adapter else []
        operands = inputs, input_scales, codes.view(E4M3), its_scales, low_rank
        _multiply(outputs[:, part], *operands, None if bias is None else bias[part])
    return outputs


@torch.library.custom_op("finetune::frozen_fp8_backward", mutates_args=())
def _backward(
    grad: Tensor, grad_scales: Tensor, weights: list[Tensor], adapter: list[Tensor], rank: int
) -> Tensor:
    """Return the inputs' gradient. fp8 operands must be K-major, so the weights are transposed."""
    if grad.is_cuda:
        from finetune.ops.kernels.frozen_fp8_triton import stacked_transpose

        transposed = stacked_transpose(weights)
    else:
        transposed = torch.cat(weights).T
    input_grad = _empty_input_grad(grad, grad_scales, weights)
    low_rank = [factor.contiguous()[:, :rank] for factor in adapter]
    _multiply(input_grad, grad, grad_scales, transposed.view(E4M3), None, low_rank, None)
    return input_grad


def _multiply(out: Tensor, *arguments: Any) -> None:
    if out.is_cuda:
        from finetune.ops.kernels import frozen_fp8_triton

        return frozen_fp8_triton.scaled_matmul(out, *arguments)
    with torch.autocast(out.device.type, enabled=False):
        return scaled_matmul(out, *arguments)


def _empty_outputs(inputs: Tensor, _: Tensor, weights: list[Tensor], *__: Any) -> Tensor:
    return inputs.new_empty(len(inputs), sum(map(len, weights)), dtype=torch.bfloat16)


def _empty_input_grad(grad: Tensor, _: Tensor, weights: list[Tensor], *__: Any) -> Tensor:
    return grad.new_empty(len(grad), weights[0].shape[1], dtype=torch.bfloat16)


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_input_grad)


class _FrozenFp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        bias: Tensor | None,
        xA: Tensor | None,
        lora_B: Tensor | None,
        lora_A: Tensor | None,
        frozen: Frozen,
        rank: int,
    ) -> Tensor:
        ctx.save_for_backward(xA, lora_B, lora_A)
        ctx.frozen, ctx.bias_is_trained = frozen, bias is not None and bias.requires_grad
        ctx.rank = rank
        adapter = [] if xA is None or lora_B is None else [xA, lora_B]
        return _forward(*quantize_rows(inputs), frozen.weights, frozen.scales, adapter, bias, rank)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad], (xA, lora_B, lora_A) = grads, ctx.saved_tensors
        xA_grad, lora_B_grad, bias_grad = small_gradients(grad, xA, lora_B, ctx.bias_is_trained)
        # This matmul sums over the output features, so their scales go into the gradient.
        quantized = quantize_rows(grad * torch.cat(ctx.frozen.scales))
        adapter = [] if lora_A is None or xA_grad is None else [xA_grad, lora_A.T]
        x_grad = _backward(*quantized, ctx.frozen.weights, adapter, ctx.rank)
        return x_grad, bias_grad, xA_grad, lora_B_grad, None, None, None


def frozen_fp8_linear(
    inputs: Tensor, frozen: Frozen, bias: Tensor | None = None, adapter: LoraArgs | None = None
) -> Tensor:
    """Compute `frozen.frozen_linear` in fp8, where `runs_in_fp8` allows that."""
    xA, lora_B, lora_A, rank = adapter or (None, None, None, 0)
    xA = None if xA is None else xA.flatten(0, -2)
    outputs = _FrozenFp8Linear.apply(inputs.flatten(0, -2), bias, xA, lora_B, lora_A, frozen, rank)
    # A model may change a layer's output in place, which autograd allows on no ordinary view.
    return torch.ops.aten._unsafe_view(outputs, [*inputs.shape[:-1], outputs.shape[1]])
