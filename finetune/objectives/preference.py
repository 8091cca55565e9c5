"""Preference objectives, which are functions of whole answers' log-probabilities.

DPO (Rafailov et al., 2023), SimPO (Meng et al., 2024) and ORPO (Hong et al., 2024) score a chosen
and a rejected answer together. KTO is in `kto`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import PreTrainedModel

from finetune.data.batch import Baseline, Batch, Example, Row, count_trained_tokens, examples_of
from finetune.data.prefixes import Merging
from finetune.models.causal_lm import ModelOutput
from finetune.models.lm_head import LMHead
from finetune.objectives.base import (
    LogProbs,
    Objective,
    Scorer,
    Term,
    Totals,
    example_key,
    stock_log_prob,
)
from finetune.objectives.reference_log_probs import ReferenceLogProbs

MIN_WINNING_MARGIN = 1e-4  # A smaller margin is a tie, which rounding would otherwise decide.
MAX_MEAN_LOG_PROB = -1e-6  # At 0, which rounding can reach, an answer's odds would be infinite.


class Answers(NamedTuple):
    """All tensors are [examples]. The two answers of a pair are adjacent, the chosen one first."""

    log_probs: Tensor  # fp64, summed over the trained tokens
    tokens: Tensor  # how many those are
    baselines: Tensor
    desirable: Tensor  # bool

    @classmethod
    def of(
        cls, examples: Sequence[Example], log_probs: LogProbs, baseline: Baseline | None
    ) -> "Answers":
        doubles = partial(torch.tensor, dtype=torch.float64)
        return cls(
            doubles([log_probs[example_key(example)] for example in examples]),
            doubles([count_trained_tokens([[example]]) for example in examples]),
            doubles([baseline(example) if baseline else 0 for example in examples]),
            torch.tensor([example.desirable for example in examples]),
        )

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.tokens


class PreferenceObjective(Objective):
    """The mean over a step's groups of a loss that is a function of their `Answers`."""

    merging = Merging(2, by_labels=True)
    scores_examples = True

    def __init__(self, beta: float) -> None:
        self.beta = beta
        self.reference = ReferenceLogProbs()  # It stays empty unless the objective uses it.

    @abstractmethod
    def rewards(self, answers: Answers) -> Tensor:
        """Return each answer's implicit reward."""

    @abstractmethod
    def losses(self, answers: Answers) -> Tensor:
        """Return each group's loss."""

    def mismatched_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Return the prompts with mismatched answers that a step on `examples` also scores.

        They get no gradient. Only KTO has any, from which it estimates its reference point.
        """
        return []

    def forget_provisional(self) -> None:
        self.reference.forget_provisional()

    def without_provisional(self) -> AbstractContextManager[None]:
        return self.reference.strictly()

    def normalizer(self, rows: Sequence[Row]) -> int:
        return sum(map(len, rows)) // self.merging.group_size

    def shares(self, batch: Batch) -> Tensor:
        return (batch.trained_tokens > 0) / self.merging.group_size

    def unit_scale(self, rows: Sequence[Row]) -> float:
        if self.uses_reference:  # The rewards are sums over tokens, and otherwise means.
            return self.normalizer(rows) / self.beta
        return count_trained_tokens(rows)

    def loss(self, hidden: Tensor, lm_head: LMHead, batch: Batch) -> ModelOutput:
        log_probs = batch.sum_by_example(lm_head.log_probs(hidden, batch))
        tokens = batch.trained_tokens
        answers = Answers(log_probs, tokens.clamp(min=1), batch.baselines, batch.desirable > 0)
        losses = self.losses(answers).where(tokens[:: self.merging.group_size] > 0, 0)
        return ModelOutput(losses.sum().float(), log_probs=log_probs.detach())

    def reference_terms(self, examples: Sequence[Example], score: Scorer) -> list[Term]:
        """Apply the chain rule by hand, so that only one example has activations at a time."""
        answers = Answers.of(examples, score(examples), self.baseline([examples], score))
        with torch.enable_grad():
            answers.log_probs.requires_grad_()
            loss = self.losses(answers).mean()
            [slopes] = torch.autograd.grad(loss, answers.log_probs)
        share = 1 / len(examples)
        return [
            partial(_term, example, slope, loss.item(), share)
            for example, slope in zip(examples, slopes.tolist(), strict=True)
        ]

    def train_metrics(self, rows: Sequence[Row], totals: Totals) -> dict[str, float]:
        return self._metrics("train", rows, totals)

    def eval_metrics(self, rows: Sequence[Row], totals: Totals) -> dict[str, float]:
        return {"eval/loss": totals.loss} | self._metrics("eval", rows, totals)

    def margin_and_accuracy(self, answers: Answers) -> tuple[Tensor, Tensor]:
        margins = pair_margins(self.rewards(answers))
        return margins.mean(), (margins > MIN_WINNING_MARGIN).double().mean()

    def _metrics(self, split: str, rows: Sequence[Row], totals: Totals) -> dict[str, float]:
        answers = Answers.of(examples_of(rows), totals.log_probs, totals.baseline)
        margin, accuracy = self.margin_and_accuracy(answers)
        metrics = {"reward_margin": margin, "reward_accuracy": accuracy}
        for side, members in (("chosen", answers.desirable), ("rejected", ~answers.desirable)):
            if members.any():
                metrics[f"{side}_log_prob"] = answers.log_probs[members].mean()
        return {f"{split}/{name}": value.item() for name, value in metrics.items()}


def _term(
    example: Example,
    slope: float,
    loss: float,
    share: float,
    model: PreTrainedModel,
    device: torch.device,
) -> Tensor:
    """Return the example's `share` of the loss, with `slope` times its log-prob's gradient."""
    log_prob, aux_loss = stock_log_prob(model, example, device)
    return slope * (log_prob - log_prob.detach()) + share * (loss + aux_loss)


def pair_margins(values: Tensor) -> Tensor:
    return values[0::2] - values[1::2]


class DPO(PreferenceObjective):
    uses_reference = True

    def baseline(self, rows: Sequence[Row], score: Scorer) -> Baseline:
        reference = self.reference.of(examples_of(rows), score)
        return lambda example: reference[example_key(example)]

    def rewards(self, answers: Answers) -> Tensor:
        return self.beta * (answers.log_probs - answers.baselines)

    def losses(self, answers: Answers) -> Tensor:
        return -logsigmoid(pair_margins(self.rewards(answers)))


class SimPO(PreferenceObjective):
    def __init__(self, beta: float, margin: float) -> None:
        super().__init__(beta)
        self.margin = margin

    def rewards(self, answers: Answers) -> Tensor:
        return self.beta * answers.mean_log_probs

    def losses(self, answers: Answers) -> Tensor:
        return -logsigmoid(pair_margins(self.rewards(answers)) - self.margin)


class ORPO(PreferenceObjective):
    """The chosen answer's mean cross-entropy, plus beta times the odds-ratio loss."""

    def rewards(self, answers: Answers) -> Tensor:
        return self.beta * answers.mean_log_probs

    def losses(self, answers: Answers) -> Tensor:
        means = answers.mean_log_probs
        bounded = means.clamp(max=MAX_MEAN_LOG_PROB)
        log_odds = bounded - (-bounded.expm1()).log()
        return -means[0::2] - self.beta * logsigmoid(pair_margins(log_odds))
