"""Matmuls with epilogues on quack: the functions of `mlp_triton`, and the softmax's exponentials.

quack traces an epilogue, a function of one element, into a kernel at the first call. It finds the
operands by their names, of which `acc` is the product and `c` a tensor of the product's shape.
"""

import math
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

from finetune.utils.files import cache_folder

os.environ.setdefault("QUACK_CACHE_DIR", str(cache_folder() / "quack"))  # It is read on import.

import cutlass
from cutlass import Float32, cute
from quack.activation import sigmoid
from quack.epilogue.frontend import gemm_epilogue, unpack
from quack.epilogue.ops import ColVecLoad, ColVecReduce, RowVecLoad, RowVecReduce
from quack.gemm_config import GemmConfig

# With ping-pong, two warp groups take turns, and one multiplies while the other runs its epilogue.
CONFIG = GemmConfig(tile_m=128, tile_n=192, cluster_m=2, pingpong=True, is_dynamic_persistent=False)


@cache
def _gelu(a: float, b: float, c: float) -> Any:
    @gemm_epilogue(outputs=("slope",), ops={"bias": RowVecLoad("bias")})
    def gelu(acc: Any, bias: Any) -> dict[str, Any]:
        x = acc + bias
        square = cute.arch.fmin(x * x, 49.0)  # beyond |x| = 7 the polynomial would turn back
        gate = sigmoid(x * (a + square * (b + square * c)))
        value, poly_slope = x * gate, a + square * (3 * b + square * (5 * c))
        return {"D": value, "slope": gate + (value - value * gate) * poly_slope}

    return gelu


@gemm_epilogue(outputs=("value", "gate_slope", "up_slope"), mode="acc_pair")
def _swiglu(acc: Any) -> dict[str, Any]:
    gate, up = unpack(acc)
    s = sigmoid(gate)
    silu = gate * s
    return {"value": silu * up, "gate_slope": up * (s + silu - silu * s), "up_slope": silu}


@gemm_epilogue(reduces={"total": RowVecReduce("total")})
def _gelu_backward(acc: Any, c: Any) -> dict[str, Any]:
    return {"D": acc * c, "total": acc * c}


@gemm_epilogue(outputs=("up_grad",))
def _swiglu_backward(acc: Any, c: Any, up_slope: Any) -> dict[str, Any]:
    return {"D": acc * c, "up_grad": acc * up_slope}


@gemm_epilogue(
    ops={
        "shift": ColVecLoad("shift"),
        "target": ColVecLoad("target"),
        "vocab_id": RowVecLoad("vocab_id"),
    },
    reduces={"total": ColVecReduce("total")},
)
def _exponentials(acc: Any, shift: Any, target: Any, vocab_id: Any) -> dict[str, Any]:
    """Return the shifted exponential of a logit, or 0 for the target and past the vocabulary.

    `target` and `vocab_id` count from 1, because a tile's columns past the vocabulary read as 0.
    """
    value = cute.math.exp2(acc * math.log2(math.e) - shift, fastmath=True)
    value = Float32(cutlass.select_((vocab_id - target) * vocab_id == 0.0, Float32(0.0), value))
    return {"D": value, "total": value}


def exponentials(
    states: Tensor, lm_head: Tensor, targets: Tensor, shifts: Tensor, out: Tensor
) -> Tensor:
    """Write 2 ** (logit * log2(e) - shift) to `out`, and return each row's sum.

    The target's entry is 0, and so is the whole row of an untrained token.
    """
    tokens = len(states)
    shift, target = shifts.new_empty(2, 1, tokens + -tokens % 4)[..., :tokens]  # 16-byte rows
    shift[:], target[:] = shifts.masked_fill(targets < 0, math.inf), targets + 1
    vocab_id = torch.arange(1, len(lm_head) + 1, dtype=torch.float32, device=out.device)[None]
    vectors = {"shift": shift, "target": target, "vocab_id": vocab_id}
    operands = states.detach(), lm_head.detach().T
    return _exponentials(*operands, **vectors, out={"D": out}, config=CONFIG)["total"]


def gelu_up(
    inputs: Tensor, weight: Tensor, bias: Tensor, fit: list[float], slopes: Tensor, out: Tensor
) -> None:
    outputs, operands = {"D": out, "slope": slopes}, (inputs.detach(), weight.detach().T)
    _gelu(*fit)(*operands, bias=bias.detach()[None], out=outputs, config=CONFIG)


def swiglu_up(inputs: Tensor, weight: Tensor, slopes: Tensor, out: Tensor) -> None:
    gate_slopes, up_slopes = slopes.chunk(2, 1)
    outputs = {"value": out, "gate_slope": gate_slopes, "up_slope": up_slopes}
    operands = inputs.detach(), weight.detach().T
    _swiglu(*operands, out=outputs, store_d=False, concat_layout=("B",), config=CONFIG)


def gelu_down_backward(grad: Tensor, weight: Tensor, slopes: Tensor, out: Tensor) -> Tensor:
    operands = grad.detach(), weight.detach(), slopes.detach()
    return _gelu_backward(*operands, out={"D": out}, config=CONFIG)["total"]


def swiglu_down_backward(grad: Tensor, weight: Tensor, slopes: Tensor, out: Tensor) -> None:
    (gate_slopes, up_slopes), (gate_grad, up_grad) = slopes.detach().chunk(2, 1), out.chunk(2, 1)
    operands, outputs = (grad.detach(), weight.detach()), {"D": gate_grad, "up_grad": up_grad}
    _swiglu_backward(*operands, gate_slopes, up_slope=up_slopes, out=outputs, config=CONFIG)
