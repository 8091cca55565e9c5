"""A matmul with frozen matrices, however they are stored, and with their adapters.

The matrices are decoded for the forward pass, and again for the backward pass. Both operations
are opaque to the compiler, which would otherwise keep every decoded matrix: a whole model.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.ops.kernels.matmul import linear

NF4_BLOCK = 64  # weights that share a scale, as transformers has it when it loads in 4 bits


class Frozen(NamedTuple):
    """Matrices that read the same input, and whose outputs lie side by side."""

    stored: list[Tensor]  # [outputs, inputs] each, or their codes
    scales: list[Tensor]  # of the codes; none if the matrices are not quantized
    outputs: list[int]


class Adapter(NamedTuple):
    low: Tensor  # [..., rank]: the inputs, through the first matrix
    up: Tensor  # [all outputs, rank]
    # [rank, inputs]: if given, the gradient that `low` passes on to the inputs is formed with the
    # frozen matrices', and `low` must have been made from detached inputs.
    down: Tensor | None


def encode_nf4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes a byte, and the fp32 scales."""
    import bitsandbytes  # noqa: F401  (it registers the operations)

    return torch.ops.bitsandbytes.quantize_4bit(matrix.contiguous(), NF4_BLOCK, "nf4", torch.uint8)


def decode_nf4(codes: Tensor, scales: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, NF4_BLOCK, "nf4", shape, dtype)


def _matrix(frozen: Frozen, width: int, dtype: torch.dtype, beside: Tensor | None = None) -> Tensor:
    """All of them stacked, with further columns `beside` them."""

    def decoded(index: int) -> Tensor:
        stored, shape = frozen.stored[index], [frozen.outputs[index], width]
        return decode_nf4(stored, frozen.scales[index], shape, dtype) if frozen.scales else stored

    if len(frozen.stored) == 1 and beside is None:
        return decoded(0).to(dtype)
    columns = width + (0 if beside is None else beside.shape[1])
    whole = frozen.stored[0].new_empty((sum(frozen.outputs), columns), dtype=dtype)
    for index, rows in enumerate(whole[:, :width].split(frozen.outputs)):
        rows.copy_(decoded(index))
    if beside is not None:
        whole[:, width:] = beside
    return whole


@torch.library.custom_op("finetune::frozen_forward", mutates_args=())
def _forward(
    inputs: Tensor,
    stored: list[Tensor],
    scales: list[Tensor],
    outputs: list[int],
    up: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    width = inputs.shape[-1] - (0 if up is None else up.shape[1])
    matrix = _matrix(Frozen(stored, scales, outputs), width, inputs.dtype, up)
    return _product(inputs, matrix, bias)


@torch.library.custom_op("finetune::frozen_backward", mutates_args=())
def _backward(
    grad: Tensor,
    stored: list[Tensor],
    scales: list[Tensor],
    outputs: list[int],
    width: int,
    adapter: list[Tensor],
) -> Tensor:
    matrix = _matrix(Frozen(stored, scales, outputs), width, grad.dtype)
    if adapter:
        # What rounding takes from a young adapter here is within the gradient's own rounding.
        up, down = adapter
        matrix = matrix.addmm(up, down) if grad.is_cuda else matrix + up.float() @ down.float()
    return _product(grad, matrix.T, None)


def _product(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    dtype = inputs.dtype
    with torch.autocast(inputs.device.type, enabled=False):
        if inputs.is_cuda:
            return linear(inputs, matrix, bias)
        # As a GPU sums half-precision operands. The CPU's bf16 is not emulated in an operator.
        shift = None if bias is None else bias.to(dtype)
        return linear(inputs.float(), matrix.to(dtype), shift).to(dtype)


@_forward.register_fake
def _forward_shape(inputs: Tensor, _: Any, __: Any, outputs: list[int], *___: Any) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], sum(outputs))


@_backward.register_fake
def _backward_shape(grad: Tensor, _: Any, __: Any, ___: Any, width: int, *____: Any) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], width)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        bias: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        down: Tensor | None,
        frozen: Frozen,
    ) -> Tensor:
        ctx.save_for_backward(low, up, down)
        ctx.frozen, ctx.width = frozen, inputs.shape[-1]
        ctx.bias_is_trained = bias is not None and bias.requires_grad
        # One matmul forms W x + B (A x), as [W, B] times [x, A x]. Added to a rounded product, a
        # young adapter's output would be rounded away.
        wide = inputs if low is None else torch.cat([inputs, low], -1)
        return _forward(wide, *frozen, up, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad], (low, up, down) = grads, ctx.saved_tensors
        inputs_grad = _backward(grad, *ctx.frozen, ctx.width, [] if down is None else [up, down])
        flat = grad.flatten(0, -2)
        bias_grad = flat.sum(0, dtype=torch.float32) if ctx.bias_is_trained else None
        low_grad = None if up is None else linear(grad, up.T)
        up_grad = None if low is None else linear(flat.T, low.flatten(0, -2).T)
        return inputs_grad, bias_grad, low_grad, up_grad, None, None


def frozen_linear(
    inputs: Tensor, frozen: Frozen, bias: Tensor | None = None, adapter: Adapter | None = None
) -> Tensor:
    """As `linear`, in the dtype of `inputs`, which the adapter has too. The bias is fp32."""
    low, up, down = adapter or (None, None, None)
    return _FrozenLinear.apply(inputs, bias, low, up, down, frozen)
