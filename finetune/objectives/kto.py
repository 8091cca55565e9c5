"""KTO (Ethayarajh et al., 2024), which needs only a label of good or bad for each answer."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from finetune.data.batch import Baseline, Example, Row, examples_of
from finetune.data.mismatched import mismatched
from finetune.data.prefixes import Merging
from finetune.objectives.base import Scorer, example_key
from finetune.objectives.preference import MIN_WINNING_MARGIN, Answers, PreferenceObjective


class KTO(PreferenceObjective):
    """Pushes each answer's log-ratio above or below the reference point.

    That point estimates the KL divergence from the reference model, on the whole step's prompts
    with mismatched answers. It has no gradient, and is part of each example's baseline.
    """

    merging = Merging(1, by_labels=True)
    uses_reference = True

    def __init__(self, beta: float, weights: tuple[float, float], max_seqlen: int) -> None:
        """`weights` are those of a desirable and of an undesirable answer."""
        super().__init__(beta)
        self.weights = weights
        self.max_seqlen = max_seqlen

    def mismatched_examples(self, examples: Sequence[Example]) -> list[Example]:
        return mismatched(examples, self.max_seqlen)

    def baseline(self, rows: Sequence[Row], score: Scorer) -> Baseline:
        examples = examples_of(rows)
        others = self.mismatched_examples(examples)
        reference, current = self.reference.of([*examples, *others], score), score(others)
        divergence = fmean(current[key] - reference[key] for key in map(example_key, others))
        reference_point = max(divergence, 0)
        return lambda example: reference[example_key(example)] + reference_point

    def rewards(self, answers: Answers) -> Tensor:
        return self.beta * (answers.log_probs - answers.baselines)

    def losses(self, answers: Answers) -> Tensor:
        rewards, (good, bad) = self.rewards(answers), self.weights
        return torch.where(answers.desirable, good * (-rewards).sigmoid(), bad * rewards.sigmoid())

    def margin_and_accuracy(self, answers: Answers) -> tuple[Tensor, Tensor]:
        """Return the mean desirable less the mean undesirable reward, and the reward accuracy.

        If a step has no desirable answer, or no undesirable one, that mean reward counts as 0.
        """
        rewards, is_good = self.rewards(answers), answers.desirable
        good, bad = (rewards[side].sum() / side.sum().clamp(min=1) for side in (is_good, ~is_good))
        return good - bad, (rewards.where(is_good, -rewards) > MIN_WINNING_MARGIN).double().mean()
