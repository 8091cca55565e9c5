"""Resolve `train.cuda_graphs`: capture the step, and under `auto` keep that if it is faster."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from finetune.data.batch import Row
from finetune.data.packing.corpus import Corpus
from finetune.memory import allocator
from finetune.memory.planner import GRAPHS_DO_NOT_FIT
from finetune.models.dropout import without_dropout
from finetune.parity.check import ParityChecker
from finetune.training.step import StepRunner
from finetune.utils.cuda_graphs import CudaGraphs
from finetune.utils.device import fork_rng, synchronize
from finetune.utils.errors import RunError, first_line

log = logging.getLogger(__name__)

MAX_TIMED_ROUNDS, TIMED_SECONDS = 5, 0.5  # Timing stops after whichever of these comes first.


def try_cuda_graphs(
    runner: StepRunner,
    checker: ParityChecker | None,
    corpus: Corpus,
    scored_sizes: Sequence[int],
    reserve_memory: Callable[[], None],
    timed_rows: Sequence[Row],
    required: bool,
) -> str | None:
    """Leave the runner with CUDA graphs and its memory reserved, or without them. Return why.

    The runner must be warmed up. The graphs are kept if they run `timed_rows` faster, or if there
    are none to time, in which case the result is None. Unless they are `required`, a capture that
    fails only drops them.
    """
    group = runner.group
    with fork_rng(runner.device):
        with without_dropout(runner.model):
            if has_dropout := bool(checker and not runner.model.training):
                runner.backward(corpus.train[: group.world_size])  # This compiles that mode too.
        eager_ms = _milliseconds(runner, timed_rows)
        failures = group.all_gather(
            _capture(runner, scored_sizes, bool(corpus.eval), has_dropout, required)
        )
        failure = next(filter(None, failures), None)
        graph_ms = math.inf if failure else _milliseconds(runner, timed_rows)
    runner.zero_grad()
    if failure and required:
        raise RunError(f"train.cuda_graphs: {failure}. Set it to auto or false.").shared()
    timing = f"the passes take {graph_ms:.1f} ms with them and {eager_ms:.1f} ms without"
    if not failure and graph_ms <= eager_ms:
        if _fits(reserve_memory, checker, may_fail=runner.strategy.can_retry and not required):
            return timing if timed_rows else None
        failure = GRAPHS_DO_NOT_FIT
    runner.drop_graphs()
    allocator.release()
    return failure or timing


def _capture(
    runner: StepRunner, sizes: Sequence[int], evaluates: bool, has_dropout: bool, required: bool
) -> str | None:
    """Capture the runner's graphs. Return the reason if that fails."""
    try:
        runner.capture_graphs(CudaGraphs(runner.device), sizes, evaluates, has_dropout)
    except torch.OutOfMemoryError:
        if required and runner.strategy.can_retry:
            raise  # A smaller micro-batch may fit.
        return "the capture ran out of memory"
    except Exception as error:  # A model's own code may do anything that a graph cannot hold.
        log.debug("the capture failed", exc_info=True)
        log.warning("CUDA graphs: the capture failed: %s", first_line(error))
        return f"the capture failed ({first_line(error)})"
    return None


def _fits(
    reserve_memory: Callable[[], None], checker: ParityChecker | None, may_fail: bool
) -> bool:
    """Reserve the run's memory. Optional graphs must not make the parity check any shorter."""
    with ExitStack() as stack:
        if checker and may_fail:
            stack.enter_context(checker.at_fixed_length())
        try:
            reserve_memory()
        except torch.OutOfMemoryError:
            if not may_fail:
                raise
            return False
    return True


def _milliseconds(runner: StepRunner, rows: Sequence[Row]) -> float:
    """Return the best time of the forward and backward passes over `rows`, on the slowest rank."""
    times: list[float] = []
    # The first round allocates memory or uploads a graph, so there are at least two.
    while rows and len(times) < MAX_TIMED_ROUNDS and (len(times) < 2 or sum(times) < TIMED_SECONDS):
        synchronize(runner.device)
        start = time.perf_counter()
        runner.accumulate(rows, runner.grad_scale(rows))
        synchronize(runner.device)
        times.append(runner.group.all_reduce_max(time.perf_counter() - start))
        runner.zero_grad()
    return 1000 * min(times, default=0)
