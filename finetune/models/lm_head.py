"""LM heads, which turn a batch's hidden states into the quantities that an objective needs.

`hidden` is always [batch * seq_len, features].
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.data.batch import IGNORE_INDEX, Batch
from finetune.models.lora.token_rows import token_rows_of
from finetune.ops.kernels.cross_entropy import (
    LMHeadLoss,
    LogitTransform,
    LossOutput,
    prepare_lm_head,
)
from finetune.ops.kernels.divergence import LMHeadDivergence, TeacherLogits, logits_divergence
from finetune.ops.kernels.full_logits import logits_loss, logits_token_losses
from finetune.ops.kernels.matmul import linear
from finetune.ops.kernels.rows import copy_rows


class LMHead(ABC):
    @abstractmethod
    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        """Sum the loss over the examples' trained tokens. A shared token counts for each."""

    @abstractmethod
    def log_probs(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return each token's log-probability of its target, or 0 if it has none."""

    @abstractmethod
    def divergence(
        self, hidden: Tensor, batch: Batch, teacher: TeacherLogits, temperature: float
    ) -> Tensor:
        """Sum the distillation loss over the same tokens as `cross_entropy`."""

    @abstractmethod
    def scored_states(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return what a teacher must keep of `hidden` for `as_teacher`, [num_scored, features]."""

    @abstractmethod
    def as_teacher(self, states: Tensor) -> TeacherLogits:
        """Return the logits of `scored_states`, which are the targets of `divergence`."""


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

    def divergence(
        self, hidden: Tensor, batch: Batch, teacher: TeacherLogits, temperature: float
    ) -> Tensor:
        loss = LMHeadDivergence(self._loss, teacher, temperature, batch.scored, _weights(batch))
        return loss(hidden, self.layer.weight, self.layer.bias, token_rows_of(self.layer))

    def scored_states(self, hidden: Tensor, batch: Batch) -> Tensor:
        states = hidden.new_empty(len(batch.scored), hidden.shape[1], dtype=self.dtype)
        return copy_rows(hidden, states, gather=batch.scored) if len(states) else states

    def as_teacher(self, states: Tensor) -> TeacherLogits:
        weight, bias = prepare_lm_head(self.layer.weight, self.layer.bias, None, self._loss)
        return TeacherLogits(states, weight, bias, self.transform)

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

    def divergence(
        self, hidden: Tensor, batch: Batch, teacher: TeacherLogits, temperature: float
    ) -> Tensor:
        logits = self.logits(hidden)
        return logits_divergence(logits, teacher, temperature, batch.scored, _weights(batch))

    def scored_states(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.logits(hidden[batch.scored])

    def as_teacher(self, states: Tensor) -> TeacherLogits:
        return TeacherLogits(states)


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


def _weights(batch: Batch) -> Tensor:
    """Return how many examples train on each token's target, with or without shared prefixes."""
    return (batch.targets != IGNORE_INDEX if batch.counts is None else batch.counts).flatten()
