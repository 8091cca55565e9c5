"""The parity check that runs between training steps, and its schedule."""

import logging
import math
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from finetune.data.batch import (
    Row,
    count_tokens,
    count_trained_tokens,
    drop_start,
    examples_of,
    groups_of,
    prompt_length,
)
from finetune.distributed import ParallelStrategy, local
from finetune.memory.allocator import release
from finetune.models import CausalLM
from finetune.models.dropout import without_dropout
from finetune.parity.log_probs import LogProbFollower
from finetune.parity.metrics import ParityResult, compare_norms, squared_norms
from finetune.parity.reference import Reference
from finetune.parity.routing import RouteFollower
from finetune.utils.device import fork_rng

log = logging.getLogger(__name__)

T = TypeVar("T")

MIN_CHECKED_SEQLEN = 16
# Under `parity.every: auto`, checks are this many steps apart and take this share of the time.
MIN_STEPS_BETWEEN_CHECKS = 100
MAX_TIME_SHARE = 0.01
# With long rows, gradients this small wait in host memory instead of being computed twice.
MAX_KEPT_BYTES = 2**30


class FastPath(Protocol):
    """The part of `training.step.StepRunner` that a check drives."""

    model: CausalLM
    strategy: ParallelStrategy
    log_probs: dict[int, float]

    def backward(self, rows: Sequence[Row]) -> float: ...
    def accumulate(self, rows: Sequence[Row], grad_scale: float) -> Tensor: ...
    def grad_scale(self, rows: Sequence[Row]) -> float: ...
    def gradients(self) -> dict[str, Tensor]: ...
    def zero_grad(self) -> None: ...


class ParityChecker:
    """Compares the fast path's loss and gradient with the reference's, in the memory of a step.

    Examples are cut to their last `max_seqlen` tokens, and further if the check runs out of memory.
    A row is cut to the examples that have `row_tokens` tokens together.
    """

    def __init__(
        self,
        runner: FastPath,
        reference: Reference,
        max_seqlen: int,
        row_tokens: float = math.inf,
        max_loss_delta: float = 0,
    ) -> None:
        self._row_tokens, self._max_loss_delta = row_tokens, max_loss_delta
        self.runner = runner
        self.reference = reference
        self._may_shorten = runner.strategy.can_retry
        self.max_seqlen = min(max_seqlen, runner.model.kernels.shape.max_seqlen)

    def check(self, rows: Sequence[Row]) -> ParityResult:
        """Run between steps. The check leaves the gradients zero, and changes nothing else."""
        return self._run(self._compare, rows)

    def warm_up(self, rows: Sequence[Row]) -> None:
        """Run only the reference's passes of a check, to reserve their memory or shorten checks."""
        self._run(self._run_reference, rows)

    def _run(self, function: Callable[[Sequence[Row]], T], rows: Sequence[Row]) -> T:
        """Call `function` on the truncated rows, and halve their length until it fits in memory."""
        strategy, group_size = self.runner.strategy, self.reference.objective.merging.group_size
        while True:
            try:
                with fork_rng(strategy.device), without_dropout(self.runner.model):
                    return function(
                        truncate_left(rows, self.max_seqlen, self._row_tokens, group_size)
                    )
            except torch.OutOfMemoryError:
                if self.max_seqlen <= MIN_CHECKED_SEQLEN or not self._may_shorten:
                    raise
            finally:
                self.runner.zero_grad()
            release()
            self._shorten(self.max_seqlen // 2)

    @contextmanager
    def at_fixed_length(self) -> Iterator[None]:
        """Have a check that runs out of memory raise the error, and not shorten its examples."""
        before, self._may_shorten = self._may_shorten, False
        try:
            yield
        finally:
            self._may_shorten = before

    def _shorten(self, max_seqlen: int) -> None:
        self.max_seqlen = max_seqlen
        log.warning(
            "parity: to fit in memory, checks use the last %d tokens of each example", max_seqlen
        )

    def _run_reference(self, rows: Sequence[Row]) -> None:
        self.reference.differentiate(examples_of(rows), into=self.runner.gradients())

    def _compare(self, rows: Sequence[Row]) -> ParityResult:
        """Compare every weight's gradient without a second copy of the gradients on the device.

        Training's own gradient buffers hold three things in turn, and only the norms are kept: our
        gradient, minus the reference's, and the sum of those two, which is the error.
        """
        runner, strategy, reference = self.runner, self.runner.strategy, self.reference
        runner.zero_grad()
        with runner.model.routing.recording() as routes:
            loss = runner.backward(rows)
        ours = squared_norms(runner.gradients(), strategy)
        on_host = self._host_copy_of_gradients()
        runner.zero_grad()

        scale = runner.grad_scale(rows)
        examples, dtype = examples_of(rows), runner.model.kernels.dtype
        follower = RouteFollower(routes, dtype, strategy.group)
        sums = LogProbFollower(runner.log_probs, self._max_loss_delta * (dtype != torch.float32))
        with follower.following(reference.model), reference.following(sums):
            reference_loss, buffers = reference.differentiate(examples, -scale, runner.gradients())
        expected = squared_norms(buffers, strategy, scale)

        if on_host:
            for name, gradient in on_host.items():
                local(buffers[name]).add_(gradient.to(strategy.device), alpha=scale)
        else:
            runner.accumulate(rows, scale)
        errors = squared_norms(buffers, strategy, scale)
        tokens = count_trained_tokens(rows)
        result = compare_norms(loss, reference_loss, ours, expected, errors, tokens)
        result = result._replace(log_prob_delta=sums.error_per_token())
        if routing := follower.result():
            result = result._replace(**routing._asdict())
        if not reference.is_quantized:
            return result
        delta = reference.quantization_loss_delta(examples, reference_loss)
        return result._replace(quantization_loss_delta=delta)

    def _host_copy_of_gradients(self) -> dict[str, Tensor]:
        """Return a copy of the gradients, or nothing if they are large or quick to recompute."""
        gradients = self.runner.gradients()
        is_long = self.runner.model.kernels.shape.is_long
        if not is_long or sum(grad.nbytes for grad in gradients.values()) > MAX_KEPT_BYTES:
            return {}
        return {name: local(grad).to("cpu", copy=True) for name, grad in gradients.items()}


def truncate_left(
    rows: Sequence[Row], max_seqlen: int, row_tokens: float = math.inf, group_size: int = 1
) -> list[Row]:
    """Keep the last `max_seqlen` tokens of each example, since its end is what is trained.

    The examples of a group lose as much of their prompts as the longest does. A row keeps its first
    groups, as many as have `row_tokens` tokens together, and at least one.
    """

    def truncate(group: Row) -> Row:
        excesses = [max(len(example.labels) - max_seqlen, 0) for example in group]
        return [
            drop_start(example, max(excess, min(max(excesses), prompt_length(example) - 1)))
            for example, excess in zip(group, excesses, strict=True)
        ]

    def shorten(row: Row) -> Row:
        groups = list(map(truncate, groups_of(row, group_size)))
        ends = list(accumulate(count_tokens([group]) for group in groups))
        return examples_of(groups[: max(bisect(ends, row_tokens), 1)])

    return [shorten(row) for row in rows]


class ParitySchedule:
    """Schedules a check at steps `first` and `steps`, and wherever `parity.every` asks.

    After a resume, `first` is the next step, since the run may be on another GPU with other
    kernels. A check changes nothing in a run, so `auto` is free to go by the clock.
    """

    def __init__(self, every: Literal["auto"] | int, steps: int, first: int = 1) -> None:
        self._first = first
        self._every = every
        self._steps = steps
        self._last_step = 0
        self._due_at_s = 0.0

    def is_due(self, step: int, training_s: float) -> bool:
        """Decide for `step`, given the seconds spent on all steps so far."""
        if step in (self._first, self._steps):
            return self._every != 0
        if self._every != "auto":
            return self._every > 0 and step % self._every == 0
        waited = step - self._last_step
        # Near the end of the run, the check of the last step takes this one's place.
        is_near_end = self._steps - step < waited / 2
        has_waited = waited >= MIN_STEPS_BETWEEN_CHECKS and training_s >= self._due_at_s
        return has_waited and not is_near_end

    def checked(self, step: int, training_s: float, check_s: float) -> None:
        self._last_step = step
        self._due_at_s = training_s + check_s / MAX_TIME_SHARE
