"""A matmul with a frozen matrix that is stored in another format than it runs in.

The matrix is decoded for the forward pass, and again for the backward pass. The operation is
opaque to the compiler, which would otherwise keep every decoded matrix: a whole model.
"""

from typing import Any

import torch
from torch import Tensor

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
    addend: Tensor | None,
    shape: list[int],
    transposed: bool,
) -> Tensor:
    """As `linear`, in the dtype of `inputs`. `shape` is the matrix's, before it is transposed.

    `addend` is a bias, or has the result's shape. It is added before the product is rounded.
    """
    matrix = decode(stored, scales, shape, inputs.dtype)
    left, right = inputs.reshape(-1, inputs.shape[-1]), matrix if transposed else matrix.T
    with torch.autocast(inputs.device.type, enabled=False):
        if not inputs.is_cuda or inputs.dtype == torch.float32:
            product = left.float() @ right.float()  # as a GPU sums half-precision operands
        elif addend is None:
            product = left @ right
        else:
            # Not addmm, for which cuBLAS rounds the product first.
            product = torch.mm(left, right, out_dtype=torch.float32)
    product = product.view(*inputs.shape[:-1], right.shape[1])
    if addend is None:
        return product.to(inputs.dtype)
    return torch.add(product, addend, out=torch.empty_like(product, dtype=inputs.dtype))


@frozen_linear.register_fake
def _shaped(
    inputs: Tensor, stored: Any, scales: Any, _: Any, shape: Any, transposed: bool
) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], shape[1] if transposed else shape[0])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, stored, scales, addend, ctx.shape, ctx.transposed = inputs
    ctx.addend_shape = addend.shape if addend is not None and addend.requires_grad else None
    ctx.save_for_backward(stored, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    stored, scales = ctx.saved_tensors
    inputs_grad = frozen_linear(grad, stored, scales, None, ctx.shape, not ctx.transposed)
    addend_grad = None if ctx.addend_shape is None else grad.sum_to_size(ctx.addend_shape)
    return inputs_grad, None, None, addend_grad, None, None


frozen_linear.register_autograd(_backward, setup_context=_keep)
