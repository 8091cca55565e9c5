"""The check that a run makes between steps. It fits wherever training fits."""

import logging
from collections.abc import Sequence
from typing import Literal

import torch

from finetune.data.batch import IGNORE_INDEX, Example, Row, count_trained_tokens
from finetune.memory.allocator import release
from finetune.models.dropout import without_dropout
from finetune.parity.metrics import ParityResult, from_squares, squares
from finetune.parity.reference import Reference
from finetune.training.step import StepRunner
from finetune.utils.device import keep_random_state

log = logging.getLogger(__name__)


SHORTEST_CUT = 16


class ParityChecker:
    def __init__(self, runner: StepRunner, reference: Reference, longest: int) -> None:
        """`longest`: how many of an example's tokens the plan has room to compare."""
        self.runner = runner
        self.reference = reference
        self.longest = runner.shape.max_seqlen
        if longest < self.longest:
            self._shorten(longest)

    def check(self, rows: Sequence[Row]) -> ParityResult:
        """Call between steps. It leaves the gradients zero, and changes nothing else."""
        while True:
            try:
                with keep_random_state(self.runner.device), without_dropout(self.runner.model):
                    return self._compare(tails(rows, self.longest))
            except torch.OutOfMemoryError:
                if self.longest <= SHORTEST_CUT or not self.runner.strategy.can_retry:
                    raise
            finally:
                self.runner.zero_grad()
            release()
            self._shorten(self.longest // 2)

    def _shorten(self, longest: int) -> None:
        self.longest = longest
        log.warning(
            "parity: to fit in memory, checks use the last %d tokens of each example", longest
        )

    def _compare(self, rows: Sequence[Row]) -> ParityResult:
        """Every weight's gradient is compared, yet no second copy of them is ever held.

        The training's own buffers take ours, then minus the reference's, then ours on top.
        """
        runner, strategy, tokens = self.runner, self.runner.strategy, count_trained_tokens(rows)
        runner.zero_grad()
        loss = runner.backward(rows)
        ours = squares(runner.gradients(), strategy)
        runner.zero_grad()

        grad_scale = runner.grad_scale(rows)
        examples = [example for row in rows for example in row]
        reference_loss, buffers = self.reference.differentiate(
            examples, -grad_scale, runner.gradients()
        )
        theirs = squares(buffers, strategy, grad_scale)

        runner.accumulate(rows, grad_scale)
        errors = squares(buffers, strategy, grad_scale)
        parity = from_squares(loss, reference_loss, ours, theirs, errors, tokens)
        if not self.reference.is_quantized:
            return parity
        unquantized_loss = runner.group.on_main(lambda: self._score_unquantized(examples))
        return parity._replace(quantization_loss_delta=reference_loss - unquantized_loss)

    def _score_unquantized(self, examples: Sequence[Example]) -> float:
        with self.reference.unquantized():
            return self.reference.score(examples)


def tails(rows: Sequence[Row], length: int) -> list[Row]:
    return [[_tail(example, length) for example in row] for row in rows]


def _tail(example: Example, length: int) -> Example:
    """The end of an example is the part that is trained."""
    labels = example.labels[-length:].copy()
    labels[0] = IGNORE_INDEX
    return Example(example.input_ids[-length:], labels)


MIN_STEPS = 100
# The time that a check may take, as a share of the training since the one before.
TIME_SHARE = 0.01


class ParitySchedule:
    """The first step, the last step, and those that `parity.every` asks for.

    A check changes nothing in a run, so `auto` is free to go by the clock.
    """

    def __init__(self, every: Literal["auto"] | int, steps: int, first: int = 1) -> None:
        """`first`: of this start. A resumed run may be on another GPU, with other kernels."""
        self._first = first
        self._every = every
        self._steps = steps
        self._last_step = 0
        self._due_at_s = 0.0

    def is_due(self, step: int, training_s: float) -> bool:
        """`training_s`: the time spent on all steps so far."""
        if step in (self._first, self._steps):
            return self._every != 0
        if self._every != "auto":
            return self._every > 0 and step % self._every == 0
        waited = step - self._last_step
        # With less than that to go, the check of the last step stands in for this one.
        room_for_another = self._steps - step >= waited / 2
        return waited >= MIN_STEPS and training_s >= self._due_at_s and room_for_another

    def checked(self, step: int, training_s: float, check_s: float) -> None:
        self._last_step = step
        self._due_at_s = training_s + check_s / TIME_SHARE
