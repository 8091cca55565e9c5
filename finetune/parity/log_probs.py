"""Tell rounding in an answer's log-probability from a fault.

A preference loss is a function of sums over hundreds of tokens. In half precision their rounding
errors add up to a part of a nat, which moves the loss and each pair's weight in the gradient by
several percent, although every token is as exact as in any other run. The reference therefore
computes its own sums, and evaluates the objective at the fast path's wherever the two differ by no
more than rounding does. The mean error per token is held to the limit of any other loss.
"""

import math
from collections.abc import Sequence

from finetune.data.batch import Example, count_trained_tokens
from finetune.objectives.base import LogProbs, example_key

# Times `parity.max_loss_delta`, this is the largest gap in a sum of n tokens, over the root of n.
GAP_PER_LOSS_DELTA = 25


class LogProbFollower:
    def __init__(self, fast: LogProbs, max_loss_delta: float) -> None:
        """With a `max_loss_delta` of 0, the reference keeps all its own values."""
        self._fast, self._max_gap = fast, GAP_PER_LOSS_DELTA * max_loss_delta
        self._errors: dict[int, tuple[float, int]] = {}  # each example's error and trained tokens

    def follow(self, examples: Sequence[Example], own: LogProbs) -> LogProbs:
        """Return the reference's `own` values, with the fast path's in place of those near them."""
        followed = dict(own)
        for example in examples:
            key, tokens = example_key(example), count_trained_tokens([[example]])
            error = self._fast[key] - own[key]
            self._errors[key] = error, tokens
            if abs(error) <= self._max_gap * math.sqrt(tokens):
                followed[key] = self._fast[key]
        return followed

    def error_per_token(self) -> float | None:
        """Return the fast path's log-probabilities less the reference's, or None if it had none."""
        errors = self._errors.values()
        return sum(e for e, _ in errors) / sum(n for _, n in errors) if errors else None
