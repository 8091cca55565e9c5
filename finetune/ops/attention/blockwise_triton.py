"""The masked softmax of blockwise attention and its gradient: one program per row of scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # keys


@triton.jit(do_not_specialize=["first_row", "first_key"])
def masked_softmax_kernel(  # type: ignore[no-untyped-def]
    scores, weights_grad, weights, scores_grad, firsts, first_row, first_key, num_keys, seq_len,
    SCALE: tl.constexpr, GQA_GROUPS: tl.constexpr, NUM_KV_HEADS: tl.constexpr,
    WITH_GRAD: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, matrix = tl.program_id(0), tl.program_id(1)
    offset = (matrix.to(tl.int64) * tl.num_programs(0) + row) * num_keys
    token = (first_row + row) // GQA_GROUPS
    first = tl.load(firsts + matrix // NUM_KV_HEADS * seq_len + token).to(tl.int32) - first_key
    last = token - first_key
    row_max = -1e30  # finite, since a whole tile may be masked
    sum_exp = 0.0
    sum_grad = 0.0
    for start in range(0, num_keys, TILE):
        index = start + tl.arange(0, TILE)
        values = tl.load(scores + offset + index, index < num_keys, 0.0) * SCALE
        values = tl.where((index >= first) & (index <= last), values, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(values))
        exps, correction = tl.exp(values - new_max), tl.exp(row_max - new_max)
        sum_exp = sum_exp * correction + tl.sum(exps)
        if WITH_GRAD:
            grad = tl.load(weights_grad + offset + index, index < num_keys, 0.0)
            sum_grad = sum_grad * correction + tl.sum(exps * grad)
        row_max = new_max
    for start in range(0, num_keys, TILE):
        index = start + tl.arange(0, TILE)
        values = tl.load(scores + offset + index, index < num_keys, 0.0) * SCALE
        values = tl.where((index >= first) & (index <= last), values, float("-inf"))
        softmax = tl.exp(values - row_max) * (1 / sum_exp)
        tl.store(weights + offset + index, softmax, index < num_keys)
        if WITH_GRAD:
            grad = tl.load(weights_grad + offset + index, index < num_keys, 0.0)
            grad = softmax * (grad - sum_grad / sum_exp) * SCALE
            tl.store(scores_grad + offset + index, grad, index < num_keys)


def masked_softmax(
    scores: Tensor,
    weights_grad: Tensor | None,
    firsts: Tensor,
    rows: slice,
    keys: slice,
    gqa_groups: int,
    scale: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the attention weights and the gradient of `scores`, both in `dtype`.

    `scores` and `weights_grad` are contiguous fp32 [batch * num_kv_heads, rows, keys]. Without
    `weights_grad`, the gradient is empty. `firsts`, [batch, seq_len], has each query's first key.
    """
    num_matrices, num_rows, num_keys = scores.shape
    with_grad, (batch, seq_len) = weights_grad is not None, firsts.shape
    weights = torch.empty_like(scores, dtype=dtype)
    scores_grad = weights.new_empty(scores.shape if with_grad else 0)
    masked_softmax_kernel[(num_rows, num_matrices)](
        scores, weights_grad, weights, scores_grad, firsts.contiguous(),
        rows.start, keys.start, num_keys, seq_len,
        scale, gqa_groups, num_matrices // batch, with_grad, TILE,
    )  # fmt: skip
    return weights, scores_grad
