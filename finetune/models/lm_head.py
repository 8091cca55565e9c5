"""LM heads, which turn a batch's hidden states into the quantities that an objective needs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.data.batch import Batch
from finetune.models.lora.token_rows import token_rows_of
from finetune.ops.kernels.cross_entropy import LMHeadLoss, LogitTransform, LossOutput, logits_loss
from finetune.ops.kernels.matmul import linear


class LMHead(ABC):
    @abstractmethod
    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        """Sum the loss over the batch's trained tokens. `hidden` is [batch * seq_len, features]."""


@dataclass(frozen=True)
class ChunkedLMHead(LMHead):
    """Computes logits for trained tokens only, a chunk at a time, and never holds them all."""

    layer: Any  # the model's `lm_head`
    dtype: torch.dtype
    in_place: bool  # accumulate straight into the weight's `.grad`
    transform: LogitTransform

    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        layer, loss = self.layer, LMHeadLoss(self.dtype, self.in_place, self.transform)
        targets = batch.targets.flatten()
        return loss(hidden, layer.weight, layer.bias, targets, batch.scored, token_rows_of(layer))


@dataclass(frozen=True)
class FullLogitsLMHead(LMHead):
    """Computes all logits at once, to show whether the chunked loss causes a parity failure."""

    layer: Any
    dtype: torch.dtype
    transform: LogitTransform

    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        layer, rows = self.layer, token_rows_of(self.layer)
        weight = layer.weight.float().index_copy(0, *rows) if rows else layer.weight
        logits = linear(hidden.to(self.dtype), weight, layer.bias)
        return logits_loss(self.transform(logits.float()), batch.targets.flatten())


class IdentityLMHead(LMHead):
    """Serves a model whose own forward pass already returns logits, with any scale or soft cap."""

    def cross_entropy(self, hidden: Tensor, batch: Batch) -> LossOutput:
        return logits_loss(hidden, batch.targets.flatten())
