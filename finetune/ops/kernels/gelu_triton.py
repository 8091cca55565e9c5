"""An MLP's GELU fused into its matmuls, for Hopper GPUs. The reference is `gelu(linear(x))`.

The up projection's epilogue adds the bias, and writes GELU's value and slope (its derivative). The
epilogue of the down projection's backward matmul multiplies by the slope, and sums the bias's
gradient. So no [tokens, intermediate_size] tensor is read only to be written again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from finetune.ops.kernels.matmul import linear
from finetune.ops.kernels.tiles_triton import count_programs, tile_index

# A `fit` is [a, b, c] in gelu(x) = x * sigmoid(x (a + b x^2 + c x^4)). That defines the tanh form.
# It approximates the exact form to 3e-5 in value and 1e-4 in slope, and is much cheaper than erf.
EXACT = [1.5949674, 0.07397666, -0.00069426]
TANH = [1.5957691, 0.07135482, 0.0]

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64


@triton.jit
def gelu_and_slope(x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):  # type: ignore[no-untyped-def]
    square = tl.minimum(x * x, 49.0)  # beyond |x| = 7 the polynomial would turn back
    k: tl.constexpr = -1.4426950408889634  # exp(-y) is exp2(k y)
    sigmoid = tl.fdiv(1.0, 1 + tl.exp2(x * (k * A + square * (k * B + square * (k * C)))))
    poly_slope = A + square * (3 * B + square * (5 * C))
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * poly_slope


@triton.jit
def _epilogue(  # type: ignore[no-untyped-def]
    acc, slopes, out, bias, sums, row, column, N,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    columns = column + tl.arange(0, acc.shape[1])
    if BACKWARD:
        grad = acc * slopes.load([row, column]).to(tl.float32)
        out.store([row, column], grad.to(out.dtype))
        tl.store(sums + row // acc.shape[0] * N + columns, tl.sum(grad, 0), columns < N)
    else:
        x = acc + tl.load(bias + columns, columns < N)[None, :]
        value, slope = gelu_and_slope(x, A, B, C)
        slopes.store([row, column], slope.to(slopes.dtype))
        out.store([row, column], value.to(out.dtype))


@triton.jit
def gelu_matmul_kernel(  # type: ignore[no-untyped-def]
    left, right, slopes, out, bias, sums, M, N, K,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, BACKWARD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, NUM_SMS: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    # The epilogue has its own counter, so that it can overlap the next tile's first loads.
    stored_tile = tl.program_id(0) - NUM_SMS
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, NUM_SMS, flatten=True):
        i, j = tile_index(tile, tiles_m, tiles_n)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            inputs = left.load([i * BLOCK_M, k * BLOCK_K])
            if BACKWARD:
                acc = tl.dot(inputs, right.load([k * BLOCK_K, j * BLOCK_N]), acc)
            else:
                acc = tl.dot(inputs, right.load([j * BLOCK_N, k * BLOCK_K]).T, acc)
        stored_tile += NUM_SMS
        i, j = tile_index(stored_tile, tiles_m, tiles_n)
        # Run the epilogue in two halves, because a whole tile does not fit in shared memory.
        first, second = tl.split(tl.permute(tl.reshape(acc, (BLOCK_M, 2, BLOCK_N // 2)), 0, 2, 1))
        _epilogue(first, slopes, out, bias, sums, i * BLOCK_M, j * BLOCK_N, N, A, B, C, BACKWARD)
        _epilogue(second, slopes, out, bias, sums, i * BLOCK_M, j * BLOCK_N + BLOCK_N // 2, N,
                  A, B, C, BACKWARD)  # fmt: skip


def _launch(
    left: Tensor, right: Tensor, slopes: Tensor, bias_or_sums: Tensor, fit: list[float] | None
) -> Tensor:
    """Multiply `left`, [M, K], by `right`, and return a tensor shaped like `slopes`, [M, N].

    Forward, `right` is [N, K], the bias is [N], and `slopes` is written. Backward, when `fit` is
    None, `right` is [K, N], `slopes` is read, and [tiles_m, N] column sums are written.
    """
    out, backward = torch.empty_like(slopes), fit is None
    num_sms = count_programs(left.device)
    tiles = [BLOCK_M, BLOCK_K], [BLOCK_K, BLOCK_N] if backward else [BLOCK_N, BLOCK_K]
    gelu_matmul_kernel[(num_sms,)](
        *map(TensorDescriptor.from_tensor, (left.contiguous(), right.contiguous()), tiles),
        *(TensorDescriptor.from_tensor(x, [BLOCK_M, BLOCK_N // 2]) for x in (slopes, out)),
        bias_or_sums, bias_or_sums, *slopes.shape, left.shape[1],
        *(fit or TANH), backward, BLOCK_M, BLOCK_N, BLOCK_K, num_sms, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@torch.library.custom_op("finetune::gelu_up", mutates_args=())
def _up(inputs: Tensor, weight: Tensor, bias: Tensor, fit: list[float]) -> tuple[Tensor, Tensor]:
    slopes = inputs.new_empty(len(inputs), len(weight))
    return slopes, _launch(inputs, weight, slopes, bias.contiguous(), fit)


@torch.library.custom_op("finetune::gelu_down_backward", mutates_args=())
def _down_backward(grad: Tensor, weight: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    sums = _empty_sums(slopes)
    return _launch(grad, weight, slopes, sums, fit=None), sums


def _empty_sums(slopes: Tensor) -> Tensor:
    return slopes.new_empty(-(-len(slopes) // BLOCK_M), slopes.shape[1], dtype=torch.float32)


@_up.register_fake
def _up_fake(inputs: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(len(inputs), len(weight)), inputs.new_empty(len(inputs), len(weight))


@_down_backward.register_fake
def _down_backward_fake(_: Tensor, __: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(slopes), _empty_sums(slopes)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, fit: list[float]
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weight)
        return _up(inputs, weight, bias, fit)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grads[0], ctx.saved_tensors[0].T), None, None, None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, slopes: Tensor, up_bias: Tensor, bias: Tensor, activations: Tensor, weight: Tensor
    ) -> Tensor:
        ctx.save_for_backward(weight, slopes)
        return linear(activations, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs_grad, sums = _down_backward(grads[0], *ctx.saved_tensors)
        return inputs_grad, sums.sum(0), grads[0].sum(0, dtype=torch.float32), None, None


def gelu_up(
    inputs: Tensor, weight: Tensor, bias: Tensor, fit: list[float]
) -> tuple[Tensor, Tensor]:
    """Return GELU's slopes and activations for `gelu_down`, both [tokens, intermediate_size].

    `inputs` is [tokens, hidden_size] and `weight` [intermediate_size, hidden_size]. For autograd,
    the slopes stand in for GELU's inputs and receive their gradient. Neither weight gets one.
    """
    slopes, activations = _Up.apply(inputs, weight, bias.detach(), fit)
    return slopes, activations.detach()


def gelu_down(
    slopes: Tensor, activations: Tensor, up_bias: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Return `linear(activations, weight, bias)`, [tokens, hidden_size]. Both biases are fp32."""
    return _Down.apply(slopes, up_bias, bias, activations, weight)
