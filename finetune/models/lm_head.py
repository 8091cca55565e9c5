"""LM heads, which turn a batch's hidden states into the quantities that an objective needs.

`hidden` is always [batch * seq_len, features].
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.data.batch import Batch
from finetune.models.lora.token_rows import token_rows_of
from finetune.ops.kernels.cross_entropy import (
    LMHeadLoss,
    LogitTransform,
    LossOutput,
    logits_loss,
    logits_token_losses,
)
from finetune.ops.kernels.matmul import linear


class LMHead(ABC):
    @abstractmethod
    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        """Sum the loss over the examples' trained tokens. A shared token counts for each."""

    @abstractmethod
    def log_probs(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return each token's log-probability of its target, or 0 if it has none."""


@dataclass(frozen=True)
class ChunkedLMHead(LMHead):
    """Computes logits for trained tokens only, a chunk at a time, and never holds them all."""

    layer: Any  # the model's `lm_head`
    dtype: torch.dtype
    in_place: bool  # accumulate straight into the weight's `.grad`
    transform: LogitTransform

    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        return self._loss(hidden, *self._operands(batch), counts=_counts(batch))

    def log_probs(self, hidden: Tensor, batch: Batch) -> Tensor:
        return -self._loss.token_losses(hidden, *self._operands(batch))

    @property
    def _loss(self) -> LMHeadLoss:
        return LMHeadLoss(self.dtype, self.in_place, self.transform)

    def _operands(self, batch: Batch) -> tuple[Tensor, Any, Tensor, Tensor, Any]:
        layer = self.layer
        return layer.weight, layer.bias, batch.targets.flatten(), batch.scored, token_rows_of(layer)


class IdentityLMHead(LMHead):
    """Serves a model whose own forward pass already returns logits, with any scale or soft cap."""

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        return logits_loss(self.logits(hidden), batch.targets.flatten(), _counts(batch))

    def log_probs(self, hidden: Tensor, batch: Batch) -> Tensor:
        return -logits_token_losses(self.logits(hidden), batch.targets.flatten())


@dataclass(frozen=True)
class FullLogitsLMHead(IdentityLMHead):
    """Computes all logits at once, to show whether the chunked loss causes a parity failure."""

    layer: Any
    dtype: torch.dtype
    transform: LogitTransform

    def logits(self, hidden: Tensor) -> Tensor:
        layer, rows = self.layer, token_rows_of(self.layer)
        weight = layer.weight.float().index_copy(0, *rows) if rows else layer.weight
        return self.transform(linear(hidden.to(self.dtype), weight, layer.bias).float())


def _counts(batch: Batch) -> Tensor | None:
    return None if batch.counts is None else batch.counts.flatten()
