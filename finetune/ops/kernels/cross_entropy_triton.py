"""`cross_entropy.score_chunk` in Triton: one program a token, two passes over its logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_AT_ONCE = 16384


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]
    logits, targets, losses,
    VOCABULARY: tl.constexpr, DIFFERENTIATES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * VOCABULARY
    target = tl.load(targets + token)
    largest = float("-inf")
    total = 0.0
    for start in range(0, VOCABULARY, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(
            row + index, index < VOCABULARY, float("-inf"), eviction_policy="evict_last"
        ).to(tl.float32)
        newest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - newest) + tl.sum(tl.exp(values - newest))
        largest = newest
    wanted = tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    tl.store(losses + token, tl.where(target >= 0, largest - wanted + tl.log(total), 0.0))
    if DIFFERENTIATES:
        tl.debug_barrier()  # the target's logit must be read before any thread replaces it
        for start in range(0, VOCABULARY, BLOCK):
            index = start + tl.arange(0, BLOCK)
            values = tl.load(row + index, index < VOCABULARY, eviction_policy="evict_first")
            grad = tl.exp(values.to(tl.float32) - largest) * (1 / total)
            grad -= (index == target).to(tl.float32)
            tl.store(row + index, tl.where(target >= 0, grad, 0.0), index < VOCABULARY)


def score_chunk(logits: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
    tokens, vocabulary = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocabulary), MAX_AT_ONCE)
    cross_entropy_kernel[(tokens,)](
        logits, targets, losses, vocabulary, differentiate, block, num_warps=max(block // 512, 1)
    )
    return losses.sum()
