"""Score a run's examples with the untrained weights, so that it needs no reference model."""

import logging
import time
from collections.abc import Callable
from functools import partial

from finetune.data.batch import examples_of
from finetune.data.micro_batches import fill_rows
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.sampler import Sampler
from finetune.objectives import PreferenceObjective
from finetune.training.step import StepRunner

log = logging.getLogger(__name__)

LOG_EVERY_S = 30


def score_reference(
    runner: StepRunner,
    corpus: Corpus,
    sampler: Sampler,
    first_step: int = 1,
    must_stop: Callable[[], bool] = bool,
) -> bool:
    """Store what the steps from `first_step` on and the evaluations need, and is not stored yet.

    Each example runs in the very micro-batch and kernels in which the run first meets it, so its
    rounding errors cancel until the weights change. Only the examples that a step makes up, as
    KTO's does, differ between epochs. Return False if `must_stop` ended the pass.
    """
    objective = runner.objective
    if not (isinstance(objective, PreferenceObjective) and objective.uses_reference):
        return True
    stored, start = objective.reference, time.perf_counter()
    count, logged = len(stored), start
    stored.forget_provisional()
    repeats = not objective.mismatched_examples(corpus.train[0])
    last_step = min(sampler.steps, sampler.steps_per_epoch) if repeats else sampler.steps
    for step in [*range(first_step, last_step + 1), None]:
        if must_stop():
            return False
        rows = sampler.rows(step) if step else corpus.eval[:]
        examples = examples_of(rows)
        if not all(example in stored for example in examples):
            next_rows = partial(sampler.rows, step + 1) if step else None
            stored.add(runner.score(rows, as_in_training=bool(step), next_rows=next_rows))
        mismatched = objective.mismatched_examples(examples)
        if not all(example in stored for example in mismatched):
            stored.add(runner.score(fill_rows(mismatched, runner.shape)))
        if step and time.perf_counter() - logged > LOG_EVERY_S:
            logged = time.perf_counter()
            log.info("reference: scored the examples of %d of %d steps", step, last_step)
    if added := len(stored) - count:
        log.info(
            "reference: scored %s answers in %.1f s", f"{added:,}", time.perf_counter() - start
        )
    return True
