"""`silu(gate) * gated` on the two halves of one tensor, with its backward pass in Triton.

The compiler joins the halves' gradients with a kernel that reads its inputs twice. This one also
forms the outputs again for an adapter that reads them, so that they need not be kept.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.ops.kernels.matmul import linear

BLOCK = 1024


@triton.jit
def swiglu_backward_kernel(  # type: ignore[no-untyped-def]
    grads, wide, results, outputs, WIDTH: tl.constexpr, AGAIN: tl.constexpr, BLOCK: tl.constexpr
):
    pieces: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // pieces).to(tl.int64)
    column = tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)
    first, inside = token * 2 * WIDTH + column, column < WIDTH
    grad = tl.load(grads + token * WIDTH + column, inside).to(tl.float32)
    gate = tl.load(wide + first, inside).to(tl.float32)
    gated = tl.load(wide + first + WIDTH, inside).to(tl.float32)
    share = tl.sigmoid(gate)
    tl.store(results + first, grad * gated * share * (1 + gate * (1 - share)), inside)
    tl.store(results + first + WIDTH, grad * gate * share, inside)
    if AGAIN:
        tl.store(outputs + token * WIDTH + column, gate * share * gated, inside)


@torch.library.custom_op("finetune::swiglu_backward", mutates_args=())
def _backward(grad: Tensor, wide: Tensor, again: bool) -> tuple[Tensor, Tensor]:
    results, width = _empty(grad, wide, again), grad.shape[-1]
    swiglu_backward_kernel[(grad.numel() // width * triton.cdiv(width, BLOCK),)](
        grad.contiguous(), wide.contiguous(), *results, width, again, BLOCK
    )
    return results


def _empty(grad: Tensor, wide: Tensor, again: bool) -> tuple[Tensor, Tensor]:
    return wide.new_empty(wide.shape), grad.new_empty(grad.shape if again else 1)


_backward.register_fake(_empty)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, down: Tensor | None) -> tuple[Tensor, ...]:
        ctx.save_for_backward(wide)
        gate, gated = wide.chunk(2, -1)
        outputs = torch.nn.functional.silu(gate) * gated
        return (outputs,) if down is None else (outputs, linear(outputs, down))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wide_grad, outputs = _backward(grads[0], *ctx.saved_tensors, len(grads) > 1)
        if len(grads) == 1:
            return wide_grad, None
        return wide_grad, linear(grads[1].flatten(0, -2).T, outputs.flatten(0, -2).T)


def swiglu(wide: Tensor, down: Tensor | None = None) -> tuple[Tensor, ...]:
    """The outputs, and with `down`, also `linear(outputs.detach(), down)`."""
    return _SwiGlu.apply(wide, down)
