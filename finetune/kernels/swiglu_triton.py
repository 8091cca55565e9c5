"""`silu(gate) * gated` on the two halves of one tensor, with its backward pass in Triton.

The compiler joins the halves' gradients with a kernel that reads its inputs twice.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def swiglu_backward_kernel(  # type: ignore[no-untyped-def]
    grads, wide, results, WIDTH: tl.constexpr, BLOCK: tl.constexpr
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


@torch.library.custom_op("finetune::swiglu_backward", mutates_args=())
def _backward(grad: Tensor, wide: Tensor) -> Tensor:
    results, width = _empty(grad, wide), grad.shape[-1]
    programs = grad.numel() // width * triton.cdiv(width, BLOCK)
    swiglu_backward_kernel[(programs,)](grad.contiguous(), wide.contiguous(), results, width, BLOCK)
    return results


def _empty(_: Tensor, wide: Tensor) -> Tensor:
    return wide.new_empty(wide.shape)


_backward.register_fake(_empty)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor) -> Tensor:
        ctx.save_for_backward(wide)
        gate, gated = wide.chunk(2, -1)
        return torch.nn.functional.silu(gate) * gated

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return _backward(grads[0], *ctx.saved_tensors)


def swiglu(wide: Tensor) -> Tensor:
    return _SwiGlu.apply(wide)
