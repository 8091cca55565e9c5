"""The interface of a training objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import Baseline, Batch, Example, Row, count_trained_tokens
from finetune.data.prefixes import Merging
from finetune.models.causal_lm import CausalLM, ModelOutput
from finetune.models.hf_compat import aux_loss_coefficient
from finetune.models.lm_head import LMHead

# The log-probabilities of examples' trained tokens, summed, under each example's `example_key`.
LogProbs = Mapping[int, float]
Scorer = Callable[[Sequence[Example]], LogProbs]  # runs the current weights without gradients
# One example's part of the reference loss. It makes one forward pass of the transformers model.
Term = Callable[[PreTrainedModel, torch.device], Tensor]


def example_key(example: Example) -> int:
    """Hash an example's tokens and labels. Checkpoints store these, so they must not change."""
    return xxhash.xxh3_64_intdigest(example.input_ids.tobytes() + example.labels.tobytes())


class Totals(NamedTuple):
    """What a step or an evaluation gave, over all micro-batches and ranks."""

    loss: float  # normalised, as is `correct`
    correct: float  # 0 in a step
    log_probs: LogProbs  # empty unless the objective `scores_examples`
    baseline: Baseline | None
    cross_entropy: float = 0  # normalised; 0 unless the objective's `ModelOutput` has it


class Objective(ABC):
    """A loss that is a sum over groups of examples, divided by a normaliser.

    A group is what must be scored together, such as one example or a preference pair. The
    normaliser is taken over a whole step, so the gradient does not depend on how the step is split
    into micro-batches and ranks. The defaults are those of a mean over trained tokens.
    """

    merging: Merging = Merging()  # how many examples form a group, and what they may share
    scores_examples: ClassVar[bool] = False  # `loss` also gives each example's log-probability.
    uses_reference: ClassVar[bool] = False  # It compares those with the untrained model's.
    teacher: CausalLM | None = None  # a second, frozen model that `before_forward` runs

    def normalizer(self, rows: Sequence[Row]) -> int:
        """Return what the summed loss of `rows` is divided by."""
        return count_trained_tokens(rows)

    def shares(self, batch: Batch) -> Tensor:
        """Return what each of a micro-batch's examples adds to the normaliser."""
        return batch.trained_tokens

    def unit_scale(self, rows: Sequence[Row]) -> float:
        """Return the factor on the normalised loss that gives a token a weight of about 1.

        fp16's loss scale applies on top of this.
        """
        return self.normalizer(rows)

    def baseline(self, rows: Sequence[Row], score: Scorer) -> Baseline | None:
        """Return what gives `Batch.baselines` for the examples of `rows`, if `loss` reads them."""
        return None

    def forget_provisional(self) -> None:  # noqa: B027
        """Drop the reference log-probabilities that only a warm-up or a check has needed."""

    def without_provisional(self) -> AbstractContextManager[None]:
        """Return a context in which `baseline` raises for an example with no stored value."""
        return nullcontext()

    def before_forward(self, batch: Batch) -> None:  # noqa: B027
        """Compute what `loss` needs of a micro-batch, while the model holds no activations."""

    @abstractmethod
    def loss(self, hidden: Tensor, lm_head: LMHead, batch: Batch) -> ModelOutput:
        """Return a micro-batch's summed loss. `hidden` is [batch * seq_len, features]."""

    @abstractmethod
    def reference_terms(self, examples: Sequence[Example], score: Scorer) -> list[Term]:
        """Return terms whose sum has the value and the gradient of the normalised loss.

        They and `score` run the transformers model, and no kernel of ours.
        """

    def train_metrics(self, rows: Sequence[Row], totals: Totals) -> dict[str, float]:
        """Return the `train/` metrics other than the loss."""
        return {}

    @abstractmethod
    def eval_metrics(self, rows: Sequence[Row], totals: Totals) -> dict[str, float]:
        """Return the `eval/` metrics."""


def stock_losses(
    model: PreTrainedModel, example: Example, device: torch.device
) -> tuple[Tensor, Tensor | float]:
    """Return the model's own loss on one example, and the part of it that balances its experts."""
    ids, labels = (torch.tensor(part, dtype=torch.long, device=device) for part in example[:2])
    coefficient = aux_loss_coefficient(model.config)
    # Some multimodal models add the load-balancing loss only if they are asked by argument.
    options = {"output_router_logits": True} if coefficient else {}
    output = model(input_ids=ids[None], labels=labels[None], use_cache=False, **options)
    return output.loss, coefficient * output.aux_loss if coefficient else 0.0


def stock_log_prob(
    model: PreTrainedModel, example: Example, device: torch.device
) -> tuple[Tensor, Tensor | float]:
    """Return an example's log-probability, and its weighted load-balancing loss."""
    loss, aux_loss = stock_losses(model, example, device)
    return (aux_loss - loss.double()) * count_trained_tokens([[example]]), aux_loss
