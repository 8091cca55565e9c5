"""Choose the backend that `attention.backend` asks for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from finetune.data.batch import Row
from finetune.ops.attention import BACKENDS, Backend, Problem
from finetune.ops.attention.trial import Outcome, Trial
from finetune.utils.errors import InputError
from finetune.utils.text import table

log = logging.getLogger(__name__)

TIE = 1.03  # a time this near to the best is as good, and the earlier backend wins


class Selection(NamedTuple):
    name: str
    backend: Backend
    reason: str
    trials: list[dict[str, Any]]  # each candidate's backend, milliseconds, error and failure


def select_backend(
    wanted: str | Sequence[str],
    problem: Problem,
    rows: Sequence[Row],
    refusals: Mapping[str, str],
    windows: Sequence[int | None] = (None,),
) -> Selection:
    """For `auto`, the fastest backend that is right on `rows`; otherwise the first right one.

    `refusals` holds the backends that the model rules out, with the reason. `windows` holds those
    of its layers.
    """
    fastest = wanted == "auto"
    names = list(BACKENDS) if fastest else [wanted] if isinstance(wanted, str) else wanted
    trials = [Trial(replace(problem, window=window), rows) for window in windows]
    outcomes: dict[str, Outcome] = {}
    for name in names:
        refusal = refusals.get(name)
        outcomes[name] = Outcome(failure=refusal) if refusal else _try(name, trials, fastest)
        if outcomes[name].backend and not fastest:
            break
    working = {name: outcome.backend for name, outcome in outcomes.items() if outcome.backend}
    if not working:
        reasons = "; ".join(f"{name}: {outcome.failure}" for name, outcome in outcomes.items())
        cure = "Lower data.max_length." if fastest else "Name another, or use auto."
        raise InputError(f"attention.backend: cannot run {reasons}. {cure}")
    times = {name: outcomes[name].milliseconds or 0 for name in working}
    chosen = next(name for name in times if times[name] <= TIE * min(times.values()))
    shape = problem.shape
    log.info(
        "attention: %s, checked on %d x %d tokens%s, %d heads of %d\n%s",
        chosen,
        shape.rows,
        shape.length,
        " (packed)" if shape.packed else "",
        problem.heads,
        problem.head_size,
        table(
            [("backend", "ms", "error", ""), *(_line(*pair, chosen) for pair in outcomes.items())]
        ),
    )
    reason = "the fastest" if fastest else f"the first of {', '.join(names)}"
    results = [outcome.figures(name) for name, outcome in outcomes.items()]
    return Selection(
        chosen, working[chosen], f"{reason} whose values and gradients are right", results
    )


def _try(name: str, trials: Sequence[Trial], timed: bool) -> Outcome:
    """The first failure, or else the worst error and the mean time."""
    outcomes = [trial.run(BACKENDS[name], timed) for trial in trials]
    if failed := [outcome for outcome in outcomes if outcome.failure]:
        return failed[0]
    milliseconds = sum(outcome.milliseconds or 0 for outcome in outcomes) / len(outcomes)
    error = max(outcome.error or 0 for outcome in outcomes)
    return Outcome(outcomes[0].backend, error=error, milliseconds=milliseconds if timed else None)


def _line(name: str, outcome: Outcome, chosen: str) -> tuple[str, ...]:
    return (
        name,
        "-" if outcome.milliseconds is None else f"{outcome.milliseconds:.2f}",
        "-" if outcome.error is None else f"{outcome.error:.1e}",
        "chosen" if name == chosen else outcome.failure or "",
    )
