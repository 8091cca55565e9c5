"""`cross_entropy.score_chunk` in Triton: one program per token, with an online softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.ops.kernels.cross_entropy import NO_TRANSFORM, LogitTransform

MAX_BLOCK, MAX_WARPS = 32768, 32


@triton.jit
def transform_logits(logits, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):  # type: ignore[no-untyped-def]
    """Apply a `LogitTransform` in fp32, and keep -inf as it is."""
    scores = logits.to(tl.float32)
    if SOFTCAP is not None:
        # This is SOFTCAP * tanh. An exponential that overflows gives the right limit.
        capped = SOFTCAP - (2 * SOFTCAP) / (1 + tl.exp(scores * (2 * SCALE / SOFTCAP)))
        scores = tl.where(scores == float("-inf"), scores, capped)
    elif SCALE != 1:
        scores = scores * SCALE
    return scores


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]
    logits, targets, losses,
    VOCAB_SIZE: tl.constexpr, WITH_GRAD: tl.constexpr, BLOCK: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * VOCAB_SIZE
    target = tl.load(targets + token)
    row_max = float("-inf")
    sum_exp = 0.0
    for start in range(0, VOCAB_SIZE, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(
            row + index, index < VOCAB_SIZE, float("-inf"), eviction_policy="evict_last"
        )
        values = transform_logits(values, SCALE, SOFTCAP)
        new_max = tl.maximum(row_max, tl.max(values))
        sum_exp = sum_exp * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max))
        row_max = new_max
    target_logit = transform_logits(tl.load(row + tl.maximum(target, 0)), SCALE, SOFTCAP)
    tl.store(losses + token, tl.where(target >= 0, row_max - target_logit + tl.log(sum_exp), 0.0))
    if WITH_GRAD:
        tl.debug_barrier()  # the target's logit must be read before any thread replaces it
        # Going backwards, this pass starts on the logits that are still in the L2 cache.
        for done in range(0, VOCAB_SIZE, BLOCK):
            index = (VOCAB_SIZE - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
            values = tl.load(row + index, index < VOCAB_SIZE, eviction_policy="evict_first")
            scores = transform_logits(values, SCALE, SOFTCAP)
            grad = tl.exp(scores - row_max) * (1 / sum_exp)
            grad -= (index == target).to(tl.float32)
            if SOFTCAP is not None:
                tanh = tl.maximum(scores * (1 / SOFTCAP), -1.0)
                grad *= 1 - tanh * tanh
            if SCALE != 1:
                grad *= SCALE
            grad = tl.where(target >= 0, grad, 0.0)
            tl.store(row + index, grad, index < VOCAB_SIZE, eviction_policy="evict_first")


def score_chunk(
    logits: Tensor, targets: Tensor, with_grad: bool, transform: LogitTransform = NO_TRANSFORM
) -> Tensor:
    """Return each token's loss for `logits`, [tokens, vocab_size], and `targets`, [tokens]."""
    tokens, vocab_size = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocab_size), MAX_BLOCK)
    cross_entropy_kernel[(tokens,)](
        logits, targets, losses, vocab_size, with_grad, block, *transform,
        num_warps=min(max(block // 512, 1), MAX_WARPS),
    )  # fmt: skip
    return losses
