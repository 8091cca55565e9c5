"""Run a linear layer in a chosen precision, however it is stored, and with its adapter."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from finetune.kernels.frozen import frozen_linear
from finetune.model.lora import ADAPTER


def project(
    layer: Any,
    inputs: Tensor,
    dtype: torch.dtype,
    recast: bool = False,
    mean: Tensor | None = None,
    matters: Tensor | float = 1.0,
) -> Tensor:
    """`layer(inputs)`, with its matmuls and its result in `dtype`.

    recast: round a trained matrix again in the backward pass, in place of keeping the rounded one.
    mean: W h + b = W (h - m) + (W m + b) for any m. With m near the mean of h, the large constant
        is formed in fp32, and dropped, with its gradient's noise, where `matters` is 0.
    """
    base = getattr(layer, "base_layer", layer)
    bias, adapted = base.bias, base is not layer
    if adapted:
        down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        up, seen = up * layer.scaling[ADAPTER], layer.lora_dropout[ADAPTER](inputs)
    if mean is not None:
        constant = _exact_product(base, mean) + (up.mv(down.mv(mean)) if adapted else 0)
        bias = (constant + (0 if bias is None else bias)) * matters
    rounded = _rounded(inputs, mean, dtype)
    if not adapted:
        return _base(base, rounded, bias, recast)
    # Added to a rounded output or to the bias, a young adapter's would be rounded away.
    change = _matmul(_matmul(rounded if seen is inputs else _rounded(seen, mean, dtype), down), up)
    outputs = _frozen(base, rounded, change)
    return outputs if bias is None else outputs + bias.to(dtype)


def _rounded(inputs: Tensor, mean: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (inputs if mean is None else inputs - mean).to(dtype)


def _exact_product(layer: Any, vector: Tensor) -> Tensor:
    if hasattr(layer, "quantized"):
        return _frozen(layer, vector[None], None)[0]
    return layer.weight.float().mv(vector)


def _base(layer: Any, inputs: Tensor, bias: Tensor | None, recast: bool) -> Tensor:
    weight = layer.weight
    if weight.requires_grad or weight.dtype == inputs.dtype:
        return _matmul(inputs, weight.T if isinstance(layer, Conv1D) else weight, bias, recast)
    return _frozen(layer, inputs, None if bias is None else bias.to(inputs.dtype))


def _frozen(layer: Any, inputs: Tensor, addend: Tensor | None) -> Tensor:
    weight = layer.weight
    if hasattr(layer, "quantized"):
        return frozen_linear(inputs, weight, layer.scales, addend, layer.quantized.shape, False)
    return frozen_linear(
        inputs, weight, None, addend, list(weight.shape), isinstance(layer, Conv1D)
    )


def _matmul(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, recast: bool = False
) -> Tensor:
    dtype = inputs.dtype
    # Most CPUs have no fp16 matmul. Rounded operands, summed in fp32, are what a GPU computes.
    compute = torch.float32 if dtype == torch.float16 and not inputs.is_cuda else dtype

    def cast(operand: Tensor) -> Tensor:
        return operand.to(dtype).to(compute)

    recast = recast and weight.dtype != dtype
    rounded = checkpoint(cast, weight, use_reentrant=False) if recast else cast(weight)
    shift = None if bias is None else cast(bias)
    return nn.functional.linear(cast(inputs), rounded, shift).to(dtype)
