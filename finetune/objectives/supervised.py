"""Supervised fine-tuning (SFT): the mean next-token cross-entropy of the trained tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import Batch, Example, Row, count_trained_tokens
from finetune.models.hf_compat import aux_loss_coefficient
from finetune.models.lm_head import LMHead
from finetune.objectives.base import Objective
from finetune.ops.kernels.cross_entropy import LossOutput


class SupervisedObjective(Objective):
    def groups(self, examples: Sequence[Example]) -> list[Row]:
        return [[example] for example in examples]

    def normalizer(self, rows: Sequence[Row]) -> int:
        return count_trained_tokens(rows)

    def loss(self, hidden: Tensor, lm_head: LMHead, batch: Batch) -> LossOutput:
        return lm_head.cross_entropy(hidden, batch)

    def reference_loss(self, model: PreTrainedModel, group: Row, device: torch.device) -> Tensor:
        ids, labels = (torch.tensor(part, dtype=torch.long, device=device) for part in group[0][:2])
        # Some multimodal models add the load-balancing loss only if they are asked by argument.
        options = {"output_router_logits": True} if aux_loss_coefficient(model.config) else {}
        return model(input_ids=ids[None], labels=labels[None], use_cache=False, **options).loss

    def eval_metrics(self, means: LossOutput) -> dict[str, float]:
        assert means.correct is not None
        return {
            "eval/loss": means.loss.item(),
            "eval/perplexity": means.loss.exp().item(),
            "eval/accuracy": means.correct.item(),
        }
