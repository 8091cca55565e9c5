"""`cross_entropy.score_chunk` in Triton: one program per token, with an online softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK = 16384


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]
    logits, targets, losses,
    VOCAB_SIZE: tl.constexpr, WITH_GRAD: tl.constexpr, BLOCK: tl.constexpr,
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
        ).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(values))
        sum_exp = sum_exp * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max))
        row_max = new_max
    target_logit = tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    tl.store(losses + token, tl.where(target >= 0, row_max - target_logit + tl.log(sum_exp), 0.0))
    if WITH_GRAD:
        tl.debug_barrier()  # the target's logit must be read before any thread replaces it
        for start in range(0, VOCAB_SIZE, BLOCK):
            index = start + tl.arange(0, BLOCK)
            values = tl.load(row + index, index < VOCAB_SIZE, eviction_policy="evict_first")
            grad = tl.exp(values.to(tl.float32) - row_max) * (1 / sum_exp)
            grad -= (index == target).to(tl.float32)
            tl.store(row + index, tl.where(target >= 0, grad, 0.0), index < VOCAB_SIZE)


def score_chunk(logits: Tensor, targets: Tensor, with_grad: bool) -> Tensor:
    """Return the summed loss of `logits`, [tokens, vocab_size], against `targets`, [tokens]."""
    tokens, vocab_size = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocab_size), MAX_BLOCK)
    cross_entropy_kernel[(tokens,)](
        logits, targets, losses, vocab_size, with_grad, block, num_warps=max(block // 512, 1)
    )
    return losses.sum()
