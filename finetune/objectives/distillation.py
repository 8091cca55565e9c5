"""Distillation (Hinton et al., 2015): the mean KL divergence from a teacher's predictions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import Batch, Example, Row
from finetune.models import CausalLM
from finetune.models.causal_lm import ModelOutput
from finetune.models.lm_head import LMHead
from finetune.objectives.base import Totals
from finetune.objectives.supervised import SupervisedObjective

# The loss of one example under a transformers student, as a mean over its trained tokens.
StockLoss = Callable[[Example, PreTrainedModel, torch.device], Tensor]


class Distillation(SupervisedObjective):
    """The mean over trained tokens of temperature^2 * KL(teacher || student).

    The frozen `teacher` runs on each micro-batch before the student does, and keeps only the hidden
    states of the scored tokens. `stock_loss` is None in a run without a parity reference.
    """

    teacher: CausalLM

    def __init__(self, teacher: CausalLM, temperature: float, stock_loss: StockLoss | None) -> None:
        self.teacher, self.temperature = teacher, temperature
        self._stock_loss = stock_loss
        self._states: Tensor | None = None

    @torch.no_grad()
    def before_forward(self, batch: Batch) -> None:
        teacher, self._states = self.teacher, None
        with teacher.weights_fixed():
            hidden = teacher.hidden_states(batch)
        self._states = teacher.lm_head.scored_states(hidden, batch)

    def loss(self, hidden: Tensor, lm_head: LMHead, batch: Batch) -> ModelOutput:
        loss = self._divergence(hidden, lm_head, batch)
        if torch.is_grad_enabled():
            return ModelOutput(loss)
        cross_entropy, correct = lm_head.cross_entropy(hidden, batch)
        return ModelOutput(loss, correct, cross_entropy=cross_entropy)

    def _divergence(self, hidden: Tensor, lm_head: LMHead, batch: Batch) -> Tensor:
        states, self._states = self._states, None
        assert states is not None, "before_forward has run the teacher"
        targets = self.teacher.lm_head.as_teacher(states)
        return lm_head.divergence(hidden, batch, targets, self.temperature)

    def stock_loss(self, example: Example, model: PreTrainedModel, device: torch.device) -> Tensor:
        assert self._stock_loss
        return self._stock_loss(example, model, device)

    def eval_metrics(self, rows: Sequence[Row], totals: Totals) -> dict[str, float]:
        cross_entropy = torch.tensor(totals.cross_entropy, dtype=torch.float64)
        return {
            "eval/loss": totals.loss,
            "eval/cross_entropy": totals.cross_entropy,
            "eval/perplexity": cross_entropy.exp().item(),
            "eval/accuracy": totals.correct,
        }
