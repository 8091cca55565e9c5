"""SwiGLU, `silu(gate) * up`, on the two halves of one tensor, with a Triton backward pass.

The compiler's own backward kernel reads its inputs twice. This one reads them once, and can also
recompute the outputs for the gradient of down_proj's lora_A, so that they need not be saved.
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
    grads, gate_up, d_gate_up, out, N: tl.constexpr, RECOMPUTE: tl.constexpr, BLOCK: tl.constexpr
):
    blocks: tl.constexpr = (N + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = token * 2 * N + column, column < N
    grad = tl.load(grads + token * N + column, mask).to(tl.float32)
    gate = tl.load(gate_up + offsets, mask).to(tl.float32)
    up = tl.load(gate_up + offsets + N, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(d_gate_up + offsets, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(d_gate_up + offsets + N, grad * gate * sigmoid, mask)
    if RECOMPUTE:
        tl.store(out + token * N + column, gate * sigmoid * up, mask)


@torch.library.custom_op("finetune::swiglu_backward", mutates_args=())
def swiglu_backward(grad: Tensor, gate_up: Tensor, recompute: bool) -> tuple[Tensor, Tensor]:
    results, size = _empty_outputs(grad, gate_up, recompute), grad.shape[-1]
    swiglu_backward_kernel[(grad.numel() // size * triton.cdiv(size, BLOCK),)](
        grad.contiguous(), gate_up.contiguous(), *results, size, recompute, BLOCK
    )
    return results


def _empty_outputs(grad: Tensor, gate_up: Tensor, recompute: bool) -> tuple[Tensor, Tensor]:
    return gate_up.new_empty(gate_up.shape), grad.new_empty(grad.shape if recompute else 1)


swiglu_backward.register_fake(_empty_outputs)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, lora_A: Tensor | None) -> tuple[Tensor, ...]:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, -1)
        outputs = torch.nn.functional.silu(gate) * up
        return (outputs,) if lora_A is None else (outputs, linear(outputs, lora_A))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate_up_grad, outputs = swiglu_backward(grads[0], *ctx.saved_tensors, len(grads) > 1)
        if len(grads) == 1:
            return gate_up_grad, None
        return gate_up_grad, linear(grads[1].flatten(0, -2).T, outputs.flatten(0, -2).T)


def swiglu(gate_up: Tensor, lora_A: Tensor | None = None) -> tuple[Tensor, ...]:
    """Return the outputs, and given `lora_A`, also `linear(outputs.detach(), lora_A)`.

    `gate_up` is [..., 2 * intermediate_size], and `lora_A` is [rank, intermediate_size].
    """
    return _SwiGlu.apply(gate_up, lora_A)
