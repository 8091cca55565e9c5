"""An embedding look-up whose backward pass touches only the rows that were looked up."""

from typing import Any

import torch
from torch import Tensor, nn


class _InPlaceEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, input_ids: Tensor, padding_idx: int | None) -> Tensor:
        ctx.grad, ctx.input_ids, ctx.padding_idx = weight.grad, input_ids.flatten(), padding_idx
        return nn.functional.embedding(input_ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        grad = grads[0].flatten(0, -2)
        if ctx.padding_idx is not None:
            grad = grad * (ctx.input_ids != ctx.padding_idx)[:, None]
        ctx.grad.index_add_(0, ctx.input_ids, grad)
        return None, None, None


def embed(table: Any, input_ids: Tensor, in_place: bool) -> Tensor:
    """Look up `input_ids`, [batch, seq_len], and return fp32 [batch, seq_len, hidden_size].

    The rows are multiplied by the table's `embed_scale`, if it has one, as Gemma's does. With
    `in_place`, the backward pass adds to an existing fp32 `.grad`, bypassing gradient hooks.
    """
    weight = table.weight
    if in_place and weight.grad is not None and weight.dtype == torch.float32:
        rows = _InPlaceEmbedding.apply(weight, input_ids, table.padding_idx)
        return rows * table.embed_scale if hasattr(table, "embed_scale") else rows
    return table(input_ids).float()
