"""A look-up whose backward pass touches only the rows that were looked up."""

from typing import Any

import torch
from torch import Tensor, nn


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, input_ids: Tensor, padding: int | None) -> Tensor:
        ctx.total, ctx.input_ids, ctx.padding = weight.grad, input_ids.flatten(), padding
        return nn.functional.embedding(input_ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        grad = grads[0].flatten(0, -2)
        if ctx.padding is not None:
            grad = grad * (ctx.input_ids != ctx.padding)[:, None]
        ctx.total.index_add_(0, ctx.input_ids, grad)
        return None, None, None


def embed(table: nn.Embedding, input_ids: Tensor, in_place: bool) -> Tensor:
    """In fp32. With `in_place`, it adds to an fp32 gradient that the table has, past any hooks."""
    weight = table.weight
    if in_place and weight.grad is not None and weight.dtype == torch.float32:
        return _InPlace.apply(weight, input_ids, table.padding_idx)
    return table(input_ids).float()
