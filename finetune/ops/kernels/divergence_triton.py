"""`divergence.score_chunk` in Triton: one program per token, which reads both logits twice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.ops.kernels.cross_entropy import LogitTransform
from finetune.ops.kernels.cross_entropy_triton import transform_logits

MAX_BLOCK, MAX_WARPS = 8192, 16


@triton.jit
def _softmax_statistics(  # type: ignore[no-untyped-def]
    row, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, TEMPERATURE: tl.constexpr,
):  # fmt: skip
    """Return a row's largest score, and the log of its softmax's denominator relative to that."""
    row_max = float("-inf")
    sum_exp = 0.0
    for start in range(0, SIZE, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(row + index, index < SIZE, float("-inf"))
        scores = transform_logits(values, SCALE, SOFTCAP)
        new_max = tl.maximum(row_max, tl.max(scores))
        sum_exp *= tl.exp((row_max - new_max) * (1 / TEMPERATURE))
        sum_exp += tl.sum(tl.exp((scores - new_max) * (1 / TEMPERATURE)))
        row_max = new_max
    return row_max, tl.log(sum_exp)


@triton.jit
def divergence_kernel(  # type: ignore[no-untyped-def]
    logits, teacher_logits, grad, losses, stride, teacher_stride, grad_stride,
    SIZE: tl.constexpr, TEACHER_SIZE: tl.constexpr, WITH_GRAD: tl.constexpr, BLOCK: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    TEACHER_SCALE: tl.constexpr, TEACHER_SOFTCAP: tl.constexpr, TEMPERATURE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * stride
    teacher_row = teacher_logits + token * teacher_stride
    q_max, q_log_sum = _softmax_statistics(row, SIZE, BLOCK, SCALE, SOFTCAP, TEMPERATURE)
    p_max, p_log_sum = _softmax_statistics(
        teacher_row, TEACHER_SIZE, BLOCK, TEACHER_SCALE, TEACHER_SOFTCAP, TEMPERATURE
    )
    loss = 0.0
    for start in range(0, SIZE, BLOCK):
        index = start + tl.arange(0, BLOCK)
        scores = transform_logits(tl.load(row + index, index < SIZE, 0.0), SCALE, SOFTCAP)
        targets = tl.load(teacher_row + index, index < TEACHER_SIZE, 0.0)
        targets = transform_logits(targets, TEACHER_SCALE, TEACHER_SOFTCAP)
        log_q = tl.minimum(scores - q_max, 0.0) * (1 / TEMPERATURE) - q_log_sum
        log_p = tl.minimum(targets - p_max, 0.0) * (1 / TEMPERATURE) - p_log_sum
        p = tl.where(index < TEACHER_SIZE, tl.exp(log_p), 0.0)
        loss += tl.sum(p * (log_p - log_q))
        if WITH_GRAD:
            difference = (tl.exp(log_q) - p) * (TEMPERATURE * SCALE)
            if SOFTCAP is not None:
                tanh = scores * (1 / SOFTCAP)
                difference *= 1 - tanh * tanh
            tl.store(grad + token * grad_stride + index, difference, index < SIZE)
    tl.store(losses + token, loss * (TEMPERATURE * TEMPERATURE))


def score_chunk(
    logits: Tensor,
    teacher_logits: Tensor,
    grad: Tensor | None,
    transforms: tuple[LogitTransform, LogitTransform],
    temperature: float,
) -> Tensor:
    """Return each token's loss. The rows of the three matrices may be parts of longer rows."""
    tokens, size = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    block, out = min(triton.next_power_of_2(size), MAX_BLOCK), logits if grad is None else grad
    divergence_kernel[(tokens,)](
        logits, teacher_logits, out, losses,
        logits.stride(0), teacher_logits.stride(0), out.stride(0),
        size, teacher_logits.shape[1], grad is not None, block,
        *transforms[0], *transforms[1], float(temperature),
        num_warps=min(max(block // 512, 1), MAX_WARPS),
    )  # fmt: skip
    return losses
