"""The interface of a training objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import Batch, Example, Row
from finetune.models.lm_head import LMHead
from finetune.ops.kernels.cross_entropy import LossOutput


class Objective(ABC):
    """A loss that is a sum over groups of examples, divided by a normaliser.

    A group is what must be scored together, such as one example or a preference pair. The
    normaliser is taken over a whole step, so the gradient does not depend on how the step is split
    into micro-batches and ranks.
    """

    @abstractmethod
    def groups(self, examples: Sequence[Example]) -> list[Row]:
        """Split consecutive examples into the groups that are scored together."""

    @abstractmethod
    def normalizer(self, rows: Sequence[Row]) -> int:
        """Return what the summed loss of `rows` is divided by."""

    @abstractmethod
    def loss(self, hidden: Tensor, lm_head: LMHead, batch: Batch) -> LossOutput:
        """Return a micro-batch's summed loss. `hidden` is [batch * seq_len, features]."""

    @abstractmethod
    def reference_loss(self, model: PreTrainedModel, group: Row, device: torch.device) -> Tensor:
        """Return one group's normalised loss, from the transformers model and no code of ours."""

    @abstractmethod
    def eval_metrics(self, means: LossOutput) -> dict[str, float]:
        """Name the held-out metrics, given the normalised totals of `loss`."""
