"""Half-precision matmuls that accumulate weight gradients in the weights' own dtype."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

TMA_ALIGNMENT = 8  # Hopper's copy engine needs rows of half-precision values in multiples of this


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `weight`, [out_features, in_features], to [..., in_features] in the inputs' dtype."""
    dtype = inputs.dtype
    cast_bias = None if bias is None else _upcast_cpu_fp16(bias.to(dtype))
    operands = _upcast_cpu_fp16(inputs), _upcast_cpu_fp16(weight.to(dtype))
    outputs = torch.nn.functional.linear(*operands, cast_bias)
    # PyTorch 2.11 compiles a zero gradient for a Function that ends in a cast that does nothing.
    return outputs if outputs.dtype == dtype else outputs.to(dtype)


def _upcast_cpu_fp16(operand: Tensor) -> Tensor:
    """Upcast fp16 on a CPU, which rarely has an fp16 matmul. A GPU accumulates in fp32 too."""
    return operand.float() if operand.dtype == torch.float16 and not operand.is_cuda else operand


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, [m, k] by [k, n], without rounding it to the operands' dtype."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right`, [m, k] by [k, n], to `total`, [m, n], which may have a wider dtype."""
    if not left.is_cuda:
        left, right = left.float(), right.float()  # accumulate in fp32, as a GPU does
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
        # save_for_backward would refuse `total`, as other parts of the backward pass modify it.
        ctx.total = total
        ctx.start, ctx.shape, ctx.dtype = start, weight.shape, weight.dtype
        return outputs.view_as(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [grad], [inputs] = grads, ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=ctx.dtype) if ctx.total is None else ctx.total
        grad_slice = grad.flatten(0, -2).narrow(1, ctx.start, ctx.shape[0])
        _add_product(total, grad_slice.T, inputs.flatten(0, -2))
        return grad, None, total if ctx.total is None else None, None, None


def with_weight_gradients(
    outputs: Tensor, inputs: Tensor, weights: list[Tensor], in_place: bool
) -> Tensor:
    """Attach `weights` to the graph of `outputs`, which came from their detached stack.

    `inputs` is [..., in_features], each weight [out_features, in_features], and `outputs`
    [..., all out_features]. With `in_place`, the backward matmul accumulates straight into `.grad`,
    which saves three passes over it but bypasses gradient hooks.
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
    """Emulates bf16 matmuls as the hardware computes them: accumulated in fp32, rounded once."""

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


def emulate_cpu_bf16(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Emulate bf16 on a CPU without it. Wrap both forward and backward, and no compiled code."""
    missing = dtype == torch.bfloat16 and device.type == "cpu" and not _cpu_has_bf16()
    return WidenedMatmuls() if missing else nullcontext()


def _cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
