"""A matmul with a frozen matrix that is stored in another format than it runs in.

The matrix is decoded for the forward pass, and again for the backward pass. The operation is
opaque to the compiler, which would otherwise keep every decoded matrix: a whole model.
"""

from typing import Any

import torch
from torch import Tensor, nn

NF4_BLOCK = 64  # weights that share a scale, as transformers has it when it loads in 4 bits


def encode_nf4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes a byte, and the fp32 scales."""
    import bitsandbytes  # noqa: F401  (it registers the operations)

    return torch.ops.bitsandbytes.quantize_4bit(matrix.contiguous(), NF4_BLOCK, "nf4", torch.uint8)


def decode(stored: Tensor, scales: Tensor | None, shape: list[int], dtype: torch.dtype) -> Tensor:
    """`stored` is the matrix itself if it has no `scales`."""
    if scales is None:
        return stored.to(dtype)
    return torch.ops.bitsandbytes.dequantize_4bit(stored, scales, NF4_BLOCK, "nf4", shape, dtype)


@torch.library.custom_op("finetune::frozen_linear", mutates_args=())
def frozen_linear(
    inputs: Tensor,
    stored: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    shape: list[int],
    transposed: bool,
) -> Tensor:
    """As `linear`, in the dtype of `inputs`. `shape` is the matrix's, before it is transposed."""
    matrix = decode(stored, scales, shape, inputs.dtype)
    matrix = matrix.T if transposed else matrix
    if inputs.is_cuda:
        return nn.functional.linear(inputs, matrix, bias)
    # Rounded operands, summed in fp32, are what a GPU computes.
    with torch.autocast("cpu", enabled=False):
        shift = None if bias is None else bias.float()
        return nn.functional.linear(inputs.float(), matrix.float(), shift).to(inputs.dtype)


@frozen_linear.register_fake
def _(inputs: Tensor, stored: Any, scales: Any, bias: Any, shape: Any, transposed: bool) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], shape[1] if transposed else shape[0])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, stored, scales, bias, ctx.shape, ctx.transposed = inputs
    ctx.trains_bias = bias is not None and bias.requires_grad
    ctx.save_for_backward(stored, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    stored, scales = ctx.saved_tensors
    inputs_grad = frozen_linear(grad, stored, scales, None, ctx.shape, not ctx.transposed)
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.trains_bias else None
    return inputs_grad, None, None, bias_grad, None, None


frozen_linear.register_autograd(_backward, setup_context=_keep)
