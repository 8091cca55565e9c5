"""SwiGLU fused into the matmul of trained gate and up projections, for Hopper GPUs.

A tile holds the same columns of both projections, so its epilogue can write their product too. The
reference is `swiglu(linear(x))`, whose backward pass this shares.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from finetune.ops.kernels.matmul import linear
from finetune.ops.kernels.swiglu_triton import swiglu_backward
from finetune.ops.kernels.tiles_triton import count_programs, tile_index

BLOCK_M, BLOCK_N, BLOCK_K = 128, 128, 64  # BLOCK_N counts the columns of one projection.


@triton.jit
def swiglu_matmul_kernel(  # type: ignore[no-untyped-def]
    inputs, weights, gates, ups, out, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, NUM_SMS: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    # The epilogue has its own counter, so that it can overlap the next tile's first loads.
    stored_tile = tl.program_id(0) - NUM_SMS
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, NUM_SMS, flatten=True):
        i, j = tile_index(tile, tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            both = weights.load([0, j * BLOCK_N, k * BLOCK_K]).reshape(2 * BLOCK_N, BLOCK_K)
            acc = tl.dot(inputs.load([i * BLOCK_M, k * BLOCK_K]), both.T, acc)
        stored_tile += NUM_SMS
        i, j = tile_index(stored_tile, tiles_m, tiles_n)
        gate, up = tl.split(tl.permute(tl.reshape(acc, (BLOCK_M, 2, BLOCK_N)), 0, 2, 1))
        gates.store([i * BLOCK_M, j * BLOCK_N], gate.to(out.dtype))
        ups.store([i * BLOCK_M, j * BLOCK_N], up.to(out.dtype))
        out.store([i * BLOCK_M, j * BLOCK_N], (gate * tl.sigmoid(gate) * up).to(out.dtype))


def _empty_outputs(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    tokens, size = len(inputs), len(weight)
    return inputs.new_empty(tokens, size), inputs.new_empty(tokens, size // 2)


@torch.library.custom_op("finetune::swiglu_up", mutates_args=())
def _up(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    gate_up, out = _empty_outputs(inputs, weight)
    num_sms, tiled = count_programs(inputs.device), TensorDescriptor.from_tensor
    swiglu_matmul_kernel[(num_sms,)](
        tiled(inputs.contiguous(), [BLOCK_M, BLOCK_K]),
        tiled(weight.contiguous().unflatten(0, (2, -1)), [2, BLOCK_N, BLOCK_K]),
        *(tiled(x, [BLOCK_M, BLOCK_N]) for x in (*gate_up.chunk(2, 1), out)),
        *out.shape, inputs.shape[1], BLOCK_M, BLOCK_N, BLOCK_K, num_sms, num_warps=8, num_stages=3,
    )  # fmt: skip
    return gate_up, out


_up.register_fake(_empty_outputs)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weight)
        return _up(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grads[0], ctx.saved_tensors[0].T), None


class _Activated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activated: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return activated.view_as(activated)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return swiglu_backward(grads[0], *ctx.saved_tensors, False)[0], None


def swiglu_up(
    inputs: Tensor, weight: Tensor, with_gradients: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Map `inputs`, [tokens, hidden_size], to SwiGLU's outputs, [tokens, intermediate_size].

    `weight` is the detached gate and up matrices, stacked. `with_gradients` gets their outputs and
    `inputs`, and attaches the trained weights.
    """
    gate_up, activated = _Up.apply(inputs, weight)
    return _Activated.apply(with_gradients(gate_up, inputs), activated.detach())
