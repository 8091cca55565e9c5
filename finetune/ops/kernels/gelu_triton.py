"""An MLP's GELU inside its matmuls, for Hopper GPUs. Its plain reference is `gelu(linear(x))`.

Forward, the first matmul also adds the bias, and writes GELU's value and slope. Backward, the
matmul that forms the gradient of GELU's output also multiplies by the slope, and sums the bias's
gradient. The widest tensors of a block are so never read just to be written again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from finetune.ops.kernels.matmul import linear

# GELU is x / (1 + exp(-x (a + b x^2 + c x^4))). For its tanh form that is the definition. For the
# exact one it is a fit, within 3e-5 in value and 1e-4 in slope, and much cheaper than erf.
EXACT = [1.5949674, 0.07397666, -0.00069426]
TANH = [1.5957691, 0.07135482, 0.0]

ROWS, COLUMNS, DEPTH = 128, 256, 64  # of a tile
ALIGNMENT = 8  # of every width: the copy engine takes rows of 16 bytes


@triton.jit
def gelu_and_slope(x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):  # type: ignore[no-untyped-def]
    square = tl.minimum(x * x, 49.0)  # further out, the fit would turn back
    k: tl.constexpr = -1.4426950408889634  # exp(-y) is exp2(k y)
    share = tl.fdiv(1.0, 1 + tl.exp2(x * (k * A + square * (k * B + square * (k * C)))))
    rise = A + square * (3 * B + square * (5 * C))
    return x * share, share + x * share * (1 - share) * rise


@triton.jit
def _finish(  # type: ignore[no-untyped-def]
    product, slopes, results, bias, sums, row, column, width,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    columns = column + tl.arange(0, product.shape[1])
    if BACKWARD:
        grad = product * slopes.load([row, column]).to(tl.float32)
        results.store([row, column], grad.to(results.dtype))
        tl.store(sums + row // product.shape[0] * width + columns, tl.sum(grad, 0), columns < width)
    else:
        x = product + tl.load(bias + columns, columns < width)[None, :]
        value, slope = gelu_and_slope(x, A, B, C)
        slopes.store([row, column], slope.to(slopes.dtype))
        results.store([row, column], value.to(results.dtype))


@triton.jit
def _place(tile, down, across):  # type: ignore[no-untyped-def]
    """Tiles are taken in bands of 16 rows, so that those in flight share operands in the cache."""
    first = tile // (16 * across) * 16
    height = tl.minimum(down - first, 16)
    within = tile % (16 * across)
    return first + within % height, within // height


@triton.jit
def gelu_matmul_kernel(  # type: ignore[no-untyped-def]
    left, right, slopes, results, bias, sums, tokens, width, depth,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(width, COLUMNS)
    # With a counter of its own, a tile's end can overlap the first loads of the next.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        i, j = _place(tile, down, across)
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(tl.cdiv(depth, DEPTH)):
            inputs = left.load([i * ROWS, k * DEPTH])
            if BACKWARD:
                product = tl.dot(inputs, right.load([k * DEPTH, j * COLUMNS]), product)
            else:
                product = tl.dot(inputs, right.load([j * COLUMNS, k * DEPTH]).T, product)
        finished += PROGRAMS
        i, j = _place(finished, down, across)
        # In halves, for which the shared memory has room.
        first, second = tl.split(tl.permute(tl.reshape(product, (ROWS, 2, COLUMNS // 2)), 0, 2, 1))
        _finish(first, slopes, results, bias, sums, i * ROWS, j * COLUMNS, width, A, B, C, BACKWARD)
        _finish(second, slopes, results, bias, sums, i * ROWS, j * COLUMNS + COLUMNS // 2, width,
                A, B, C, BACKWARD)  # fmt: skip


def _launch(
    left: Tensor, right: Tensor, slopes: Tensor, vector: Tensor, fit: list[float] | None
) -> Tensor:
    """`vector` is the bias. Without a `fit` this is the backward pass, and it gets tiles' sums."""
    results, backward = torch.empty_like(slopes), fit is None
    programs = (
        torch.cuda.get_device_properties(left.device).multi_processor_count if left.is_cuda else 3
    )
    tiles = [ROWS, DEPTH], [DEPTH, COLUMNS] if backward else [COLUMNS, DEPTH]
    gelu_matmul_kernel[(programs,)](
        *map(TensorDescriptor.from_tensor, (left.contiguous(), right.contiguous()), tiles),
        *(TensorDescriptor.from_tensor(wide, [ROWS, COLUMNS // 2]) for wide in (slopes, results)),
        vector, vector, *slopes.shape, left.shape[1],
        *(fit or TANH), backward, ROWS, COLUMNS, DEPTH, programs, num_warps=8, num_stages=3,
    )  # fmt: skip
    return results


@torch.library.custom_op("finetune::gelu_up", mutates_args=())
def _up(inputs: Tensor, matrix: Tensor, bias: Tensor, fit: list[float]) -> tuple[Tensor, Tensor]:
    slopes = inputs.new_empty(len(inputs), len(matrix))
    return slopes, _launch(inputs, matrix, slopes, bias.contiguous(), fit)


@torch.library.custom_op("finetune::gelu_down_backward", mutates_args=())
def _down_backward(grad: Tensor, matrix: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    sums = _empty_sums(slopes)
    return _launch(grad, matrix, slopes, sums, fit=None), sums


def _empty_sums(slopes: Tensor) -> Tensor:
    return slopes.new_empty(-(-len(slopes) // ROWS), slopes.shape[1], dtype=torch.float32)


@_up.register_fake
def _up_shapes(inputs: Tensor, matrix: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(len(inputs), len(matrix)), inputs.new_empty(len(inputs), len(matrix))


@_down_backward.register_fake
def _down_shapes(_: Tensor, __: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(slopes), _empty_sums(slopes)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, matrix: Tensor, bias: Tensor, fit: list[float]
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(matrix)
        return _up(inputs, matrix, bias, fit)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grads[0], ctx.saved_tensors[0].T), None, None, None


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, slopes: Tensor, up_bias: Tensor, bias: Tensor, after: Tensor, matrix: Tensor
    ) -> Tensor:
        ctx.save_for_backward(matrix, slopes)
        return linear(after, matrix, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs_grad, sums = _down_backward(grads[0], *ctx.saved_tensors)
        return inputs_grad, sums.sum(0), grads[0].sum(0, dtype=torch.float32), None, None


def gelu_up(
    inputs: Tensor, matrix: Tensor, bias: Tensor, fit: list[float]
) -> tuple[Tensor, Tensor]:
    """For [tokens, width]: GELU's slopes and its outputs, both for `gelu_down`.

    In the graph the slopes stand for GELU's inputs, and get their gradient. No matrix gets one.
    """
    slopes, after = _Up.apply(inputs, matrix, bias.detach(), fit)
    return slopes, after.detach()


def gelu_down(
    slopes: Tensor, after: Tensor, up_bias: Tensor, matrix: Tensor, bias: Tensor
) -> Tensor:
    """`linear(after, matrix, bias)`. The biases are fp32."""
    return _Down.apply(slopes, up_bias, bias, after, matrix)
