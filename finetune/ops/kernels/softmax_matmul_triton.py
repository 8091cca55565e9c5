"""The lm_head's matmul with the softmax in its epilogue, for bf16 on Hopper GPUs.

The kernel stores exp(logit - the target's logit), and sums each token's row. That row is the
logits' gradient, but for a factor of 1 / sum and the target's entry. The factor can be applied to
the hidden states and their gradient, so only matmuls pass over the logits. fp16 lacks the range.

The reference is `cross_entropy.score_chunk` on the plain matmul's logits.
"""

import math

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

# If a token's largest exponent of 2 is above this, the matmul runs again and subtracts it. That
# takes a loss of 55 nats. The limit leaves the sums and the later matmuls a margin of 2**47.
MAX_EXPONENT = 80
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def target_logit_kernel(states, lm_head, targets, out, K: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    token, k = tl.program_id(0), tl.arange(0, BLOCK)
    target = tl.maximum(tl.load(targets + token), 0)
    state = tl.load(states + token * K + k, k < K, 0).to(tl.float32)
    weights = tl.load(lm_head + target * K + k, k < K, 0).to(tl.float32)
    tl.store(out + token, tl.sum(state * weights) * LOG2_E)


@triton.jit
def _exponentiate(logits, out, targets, ends, shifts, row, column):  # type: ignore[no-untyped-def]
    """Store the exponentials, and return each row's sum and largest exponent."""
    columns = column + tl.arange(0, logits.shape[1])[None, :]
    is_other = (columns != targets[:, None]) & (columns < ends[:, None])
    exponents = tl.where(is_other, logits * LOG2_E - shifts[:, None], float("-inf"))
    values = tl.exp2(exponents)
    out.store([row, column], values.to(out.dtype))
    return tl.sum(values, 1), tl.max(exponents, 1)


@triton.jit(do_not_specialize=["M"])
def softmax_matmul_kernel(  # type: ignore[no-untyped-def]
    states, lm_head, out, target_ids, row_shifts, sums, maxima, is_needed, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, NUM_SMS: tl.constexpr,
):  # fmt: skip
    """Write the logits' shifted exponentials, unless the device scalar `is_needed` is false.

    The target's entry is 0, and so is the whole row of an untrained token. `sums` and `maxima`,
    both [tiles_n, M], get each row's sum and largest exponent in each tile.
    """
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tiles = tiles_m * tiles_n * tl.load(is_needed).to(tl.int32)
    # The epilogue has its own counter, so that it can overlap the next tile's first loads.
    stored_tile = tl.program_id(0) - NUM_SMS
    for tile in tl.range(tl.program_id(0), tiles, NUM_SMS, flatten=True):
        i, j = tile_index(tile, tiles_m, tiles_n)
        acc = tile_product(states, lm_head, i, j, K, BLOCK_M, BLOCK_N, BLOCK_K, "NK")
        stored_tile += NUM_SMS
        i, j = tile_index(stored_tile, tiles_m, tiles_n)
        row, column = i * BLOCK_M, j * BLOCK_N
        rows = row + tl.arange(0, BLOCK_M)
        targets = tl.load(target_ids + rows, rows < M, 0).to(tl.int32)
        ends, shifts = tl.where(targets >= 0, N, 0), tl.load(row_shifts + rows, rows < M, 0)
        first, second = halves(acc)
        sum_1, max_1 = _exponentiate(first, out, targets, ends, shifts, row, column)
        sum_2, max_2 = _exponentiate(second, out, targets, ends, shifts, row, column + BLOCK_N // 2)
        tl.store(sums + j * M + rows, sum_1 + sum_2, rows < M)
        tl.store(maxima + j * M + rows, tl.maximum(max_1, max_2), rows < M)


def unnormalized_gradient(
    states: Tensor, lm_head: Tensor, targets: Tensor, out: Tensor, library: str
) -> tuple[Tensor, Tensor]:
    """Return the losses and the factors, both [tokens], that turn `out` into the logits' gradient.

    states: [tokens, hidden_size]. lm_head: [vocab_size, hidden_size]. targets: [tokens].
    out: [tokens, vocab_size], which is written.
    """
    (tokens, hidden_size), vocab_size = states.shape, len(lm_head)
    num_sms, tiled = count_programs(states.device), TensorDescriptor.from_tensor
    shifts = states.new_empty(tokens, dtype=torch.float32)
    sums, maxima = shifts.new_empty(2, triton.cdiv(vocab_size, BLOCK_N), tokens)
    descriptors = (
        tiled(states, [BLOCK_M, BLOCK_K]),
        tiled(lm_head, [BLOCK_N, BLOCK_K]),
        tiled(out, [BLOCK_M, BLOCK_N // 2]),
    )

    def multiply(is_needed: Tensor) -> None:
        softmax_matmul_kernel[(num_sms,)](
            *descriptors, targets, shifts, sums, maxima, is_needed, tokens, vocab_size, hidden_size,
            BLOCK_M, BLOCK_N, BLOCK_K, num_sms, **LAUNCH_OPTIONS,
        )  # fmt: skip

    block = triton.next_power_of_2(hidden_size)
    target_logit_kernel[(tokens,)](states, lm_head, targets, shifts, hidden_size, block)
    # The device decides what runs again, so that all of this can be part of a CUDA graph.
    needs_triton, quack_sums = targets.new_ones((), dtype=torch.bool), None
    if library == "quack":  # The Triton kernel then runs only after an overflow.
        from finetune.ops.kernels.epilogues_quack import exponentials

        quack_sums = exponentials(states, lm_head, targets, shifts, out)
        needs_triton = (quack_sums > 2.0**MAX_EXPONENT).any()
    multiply(needs_triton)
    excess = torch.threshold(maxima.amax(0), MAX_EXPONENT, 0).where(needs_triton, 0)
    shifts += excess
    multiply(excess.any())
    others = sums.sum(0)  # the sum over the vocabulary, without the target
    if quack_sums is not None:
        others = others.where(needs_triton, quack_sums)
    # The target's gradient is its probability less 1, which is minus the others' probability.
    out.scatter_(1, targets.clamp(min=0)[:, None], (-others).to(out.dtype)[:, None])
    totals = others + torch.exp2(-excess)
    return (totals.log2() + excess) * math.log(2), totals.reciprocal()
