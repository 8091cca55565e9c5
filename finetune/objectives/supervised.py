"""Supervised fine-tuning (SFT): the mean next-token cross-entropy of the trained tokens."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import Batch, Example, Row
from finetune.models.causal_lm import ModelOutput
from finetune.models.lm_head import LMHead
from finetune.objectives.base import Objective, Scorer, Term, Totals, stock_losses


class SupervisedObjective(Objective):
    def loss(self, hidden: Tensor, lm_head: LMHead, batch: Batch) -> ModelOutput:
        return ModelOutput(*lm_head.cross_entropy(hidden, batch))

    def reference_terms(self, examples: Sequence[Example], score: Scorer) -> list[Term]:
        total = self.normalizer([examples])
        return [partial(self._term, e, self.normalizer([[e]]) / total) for e in examples]

    def stock_loss(self, example: Example, model: PreTrainedModel, device: torch.device) -> Tensor:
        """Return one example's loss under a transformers model, as a mean over trained tokens."""
        return stock_losses(model, example, device)[0]

    def _term(
        self, example: Example, share: float, model: PreTrainedModel, device: torch.device
    ) -> Tensor:
        return self.stock_loss(example, model, device) * share

    def eval_metrics(self, rows: Sequence[Row], totals: Totals) -> dict[str, float]:
        return {
            "eval/loss": totals.loss,
            "eval/perplexity": torch.tensor(totals.loss, dtype=torch.float64).exp().item(),
            "eval/accuracy": totals.correct,
        }
