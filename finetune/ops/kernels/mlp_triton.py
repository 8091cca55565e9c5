"""The matmuls of `mlp.FusedMLP` in Triton. Each function writes into its last arguments."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from finetune.ops.kernels.tiles_triton import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    LAUNCH_OPTIONS,
    count_programs,
    halves,
    tile_index,
    tile_product,
)

# These are the layout of each epilogue's weight, and the shape of one load from it.
WEIGHT_TILES = {
    "gelu": ("NK", [BLOCK_N, BLOCK_K]),
    "swiglu": ("2NK", [2, BLOCK_N // 2, BLOCK_K]),
    "gelu_backward": ("KN", [BLOCK_K, BLOCK_N]),
    "swiglu_backward": ("KN", [BLOCK_K, BLOCK_N]),
}


@triton.jit
def gelu_and_slope(x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):  # type: ignore[no-untyped-def]
    square = tl.minimum(x * x, 49.0)  # beyond |x| = 7 the polynomial would turn back
    k: tl.constexpr = -1.4426950408889634  # exp(-y) is exp2(k y)
    sigmoid = tl.fdiv(1.0, 1 + tl.exp2(x * (k * A + square * (k * B + square * (k * C)))))
    poly_slope = A + square * (3 * B + square * (5 * C))
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * poly_slope


@triton.jit
def _epilogue(  # type: ignore[no-untyped-def]
    acc, slopes, up_slopes, out, up_out, vector, row, column, N,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, EPILOGUE: tl.constexpr,
):  # fmt: skip
    columns = column + tl.arange(0, acc.shape[1])
    if EPILOGUE == "gelu":
        x = acc + tl.load(vector + columns, columns < N)[None, :]
        value, slope = gelu_and_slope(x, A, B, C)
        slopes.store([row, column], slope.to(slopes.dtype))
        out.store([row, column], value.to(out.dtype))
    else:
        grad = acc * slopes.load([row, column]).to(tl.float32)
        out.store([row, column], grad.to(out.dtype))
        if EPILOGUE == "gelu_backward":
            tl.store(vector + row // acc.shape[0] * N + columns, tl.sum(grad, 0), columns < N)
        else:
            up_grad = acc * up_slopes.load([row, column]).to(tl.float32)
            up_out.store([row, column], up_grad.to(out.dtype))


@triton.jit
def mlp_matmul_kernel(  # type: ignore[no-untyped-def]
    left, right, slopes, up_slopes, out, up_out, vector, M, N, K,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, EPILOGUE: tl.constexpr, LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, NUM_SMS: tl.constexpr,
):  # fmt: skip
    """Multiply `left` by `right`, and apply the epilogue named `EPILOGUE` to each tile.

    Forward, it writes the activations to `out`, and their slopes. Backward, it reads the slopes and
    writes the up projection's gradient to `out`. SwiGLU has the gate's part in `slopes` and `out`,
    and the other in `up_slopes` and `up_out`. `vector` is GELU's bias forward, and gets the partial
    sums of its gradient backward.
    """
    COLUMNS: tl.constexpr = BLOCK_N // 2 if EPILOGUE == "swiglu" else BLOCK_N
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, COLUMNS)
    # The epilogue has its own counter, so that it can overlap the next tile's first loads.
    stored_tile = tl.program_id(0) - NUM_SMS
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, NUM_SMS, flatten=True):
        i, j = tile_index(tile, tiles_m, tiles_n)
        first, second = halves(
            tile_product(left, right, i, j, K, BLOCK_M, BLOCK_N, BLOCK_K, LAYOUT)
        )
        stored_tile += NUM_SMS
        i, j = tile_index(stored_tile, tiles_m, tiles_n)
        row, column = i * BLOCK_M, j * COLUMNS
        if EPILOGUE == "swiglu":
            sigmoid = tl.fdiv(1.0, 1 + tl.exp(-first))
            silu = first * sigmoid
            gate_slope = second * (sigmoid + silu - silu * sigmoid)
            slopes.store([row, column], gate_slope.to(out.dtype))
            up_slopes.store([row, column], silu.to(out.dtype))
            out.store([row, column], (silu * second).to(out.dtype))
        else:
            _epilogue(first, slopes, up_slopes, out, up_out, vector, row, column, N,
                      A, B, C, EPILOGUE)  # fmt: skip
            _epilogue(second, slopes, up_slopes, out, up_out, vector, row, column + BLOCK_N // 2, N,
                      A, B, C, EPILOGUE)  # fmt: skip


def _launch(
    epilogue: str,
    left: Tensor,
    weight: Tensor,
    slopes: Sequence[Tensor],
    outputs: Sequence[Tensor],
    vector: Tensor | None = None,
    gelu_fit: Sequence[float] = (0, 0, 0),
) -> None:
    """Run the kernel. `slopes` and `outputs` each have one or two tensors of the same shape."""
    num_sms, tiled = count_programs(left.device), TensorDescriptor.from_tensor
    layout, weight_tile = WEIGHT_TILES[epilogue]
    results = slopes[0], slopes[-1], outputs[0], outputs[-1]
    mlp_matmul_kernel[(num_sms,)](
        tiled(left, [BLOCK_M, BLOCK_K]), tiled(weight, weight_tile),
        *(tiled(x, [BLOCK_M, BLOCK_N // 2]) for x in results),
        vector, *outputs[0].shape, left.shape[1],
        *gelu_fit, epilogue, layout, BLOCK_M, BLOCK_N, BLOCK_K, num_sms, **LAUNCH_OPTIONS,
    )  # fmt: skip


def gelu_up(
    inputs: Tensor, weight: Tensor, bias: Tensor, fit: list[float], slopes: Tensor, out: Tensor
) -> None:
    _launch("gelu", inputs, weight, [slopes], [out], bias, fit)


def swiglu_up(inputs: Tensor, weight: Tensor, slopes: Tensor, out: Tensor) -> None:
    _launch("swiglu", inputs, weight.unflatten(0, (2, -1)), slopes.chunk(2, 1), [out])


def gelu_down_backward(grad: Tensor, weight: Tensor, slopes: Tensor, out: Tensor) -> Tensor:
    """Write `grad @ weight * slopes` to `out`, and return its sum over the tokens in fp32."""
    sums = out.new_empty(triton.cdiv(len(out), BLOCK_M), out.shape[1], dtype=torch.float32)
    _launch("gelu_backward", grad, weight, [slopes], [out], sums)
    return sums.sum(0)


def swiglu_down_backward(grad: Tensor, weight: Tensor, slopes: Tensor, out: Tensor) -> None:
    _launch("swiglu_backward", grad, weight, slopes.chunk(2, 1), out.chunk(2, 1))
