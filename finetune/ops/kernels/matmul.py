"""Matmuls in half precision whose weight gradients are summed in the weights' own dtype."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def linear(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the dtype of `inputs`, to which the other operands are rounded."""
    dtype = inputs.dtype
    shift = None if bias is None else _runnable(bias.to(dtype))
    operands = _runnable(inputs), _runnable(matrix.to(dtype))
    outputs = torch.nn.functional.linear(*operands, shift)
    # PyTorch 2.11 compiles a zero gradient for a Function that ends in a cast that does nothing.
    return outputs if outputs.dtype == dtype else outputs.to(dtype)


def _runnable(operand: Tensor) -> Tensor:
    """Most CPUs have no fp16 matmul. Rounded operands, summed in fp32, are what a GPU computes."""
    return operand.float() if operand.dtype == torch.float16 and not operand.is_cuda else operand


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` may have more bits than the factors."""
    if not left.is_cuda:
        left, right = left.float(), right.float()  # as a GPU sums half-precision operands
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.dtype == torch.float32:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


_add_product = torch.library.custom_op("finetune::add_product_", mutates_args=["total"])(
    add_product
)


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, inputs: Tensor, weight: Tensor, total: Tensor | None, start: int
    ) -> Tensor:
        ctx.save_for_backward(inputs)
        # Not saved with the inputs, since other parts of the backward pass add to it.
        ctx.total = total
        ctx.start, ctx.shape, ctx.dtype = start, weight.shape, weight.dtype
        return outputs.view_as(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad], [inputs] = grads, ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=ctx.dtype) if ctx.total is None else ctx.total
        own = grad.flatten(0, -2).narrow(1, ctx.start, ctx.shape[0])
        _add_product(total, own.T, inputs.flatten(0, -2))
        return grad, None, total if ctx.total is None else None, None, None


def with_weight_gradients(
    outputs: Tensor, inputs: Tensor, weights: list[Tensor], in_place: bool
) -> Tensor:
    """`outputs`, which were formed from `inputs` and a detached copy of the stacked `weights`.

    The backward pass then gives the weights their gradients. With `in_place`, the matmul itself
    adds to the gradient that a weight has, which spares three passes over it. Hooks do not see it.
    """
    start = 0
    for weight in weights if torch.is_grad_enabled() else ():
        total = weight.grad if in_place else None
        outputs = _WeightGradient.apply(outputs, inputs.detach(), weight, total, start)
        start += weight.shape[0]
    return outputs


_aten = torch.ops.aten
_MATMULS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default)


class WidenedMatmuls(TorchDispatchMode):
    """bf16 operands, summed in fp32 and rounded once, are what bf16 hardware computes too."""

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Tensor] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _MATMULS and all(operand.dtype == torch.bfloat16 for operand in args):
            return func(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def emulate_if_missing(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Put it around both the forward and the backward pass. Compiled code cannot run inside."""
    missing = dtype == torch.bfloat16 and device.type == "cpu" and not _cpu_has_bf16()
    return WidenedMatmuls() if missing else nullcontext()


def _cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
