"""Attention as two matmuls and a softmax. Runs anywhere, in memory quadratic in the length."""

import torch
from torch import Tensor

from finetune.ops.attention.base import Backend, Support
from finetune.ops.attention.borders import visible


class Eager(Backend):
    support = Support()

    def layout(self, positions: Tensor) -> Tensor:
        return ~visible(positions, self.problem.window)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor, dropout: float
    ) -> Tensor:
        key, value = self.problem.spread(key), self.problem.spread(value)
        # In fp32, as the fused kernels keep their scores: half precision is too coarse for them.
        scores = torch.einsum("bqhd,bkhd->bhqk", query.float() * self.problem.scale, key.float())
        weights = scores.masked_fill(layout, -torch.inf).softmax(-1)
        weights = torch.nn.functional.dropout(weights, dropout)
        return torch.einsum("bhqk,bkhd->bqhd", weights, value.float()).to(value.dtype)
