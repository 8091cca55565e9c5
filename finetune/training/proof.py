"""Prove on a model without a `ModelSpec` that compiling, recomputing and half precision work."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from finetune.config import Config, with_values
from finetune.data.batch import Row
from finetune.memory.planner import Planner
from finetune.parity.check import ParityChecker
from finetune.training.step import StepRunner
from finetune.utils.device import fork_rng
from finetune.utils.errors import RunError, first_line

log = logging.getLogger(__name__)

# Each part, with the key and the value that leave it out. The cheapest to lose comes first.
PARTS: dict[str, tuple[str, Any]] = {
    "compiling": ("train.compile", False),
    "recomputing": ("memory.checkpointing", False),
    "half precision": ("train.precision", "fp32"),
}


class ProofFailed(Exception):
    """The fast path raised an error or missed parity. `ran` is True in the second case."""

    def __init__(self, reason: str, ran: bool) -> None:
        super().__init__(reason)
        self.ran = ran


def prove(
    runner: StepRunner, checker: ParityChecker | None, rows: Sequence[Row], config: Config
) -> None:
    """Check parity on `rows`. With the checks turned off, the passes need only run."""
    try:
        if checker:
            faults = checker.check(rows).faults(config.limits)
        else:
            with fork_rng(runner.device):
                faults = [] if math.isfinite(runner.backward(rows)) else ["the loss is not finite"]
            runner.zero_grad()
    except (torch.OutOfMemoryError, RunError):
        raise
    except Exception as error:  # The compiler and the model's own code may raise anything.
        log.debug("the fast path failed", exc_info=True)
        raise ProofFailed(f"{type(error).__name__}: {first_line(error)}", ran=False) from error
    if faults:
        raise ProofFailed(" and ".join(faults), ran=True)


def fallbacks(planner: Planner) -> Iterator[tuple[list[str], Planner]]:
    """Yield the plans without one part, and then without all, as far as they fit in memory.

    Only what `auto` chose can be left out.
    """
    config = planner.config
    in_use = {
        "compiling": config.train.compile == "auto" and planner.compiled,
        "recomputing": config.memory.checkpointing == "auto" and planner.best.checkpointing,
        "half precision": config.train.precision == "auto" and planner.hardware.precision != "fp32",
    }
    parts = [part for part in PARTS if in_use[part]]
    for left_out in [[part] for part in parts] + [parts] * (len(parts) > 1):
        fallback = replace(
            planner, config=with_values(config, dict(map(PARTS.__getitem__, left_out)))
        )
        if "half precision" in left_out:
            fallback = replace(fallback, hardware=planner.hardware._replace(precision="fp32"))
        if fallback.fits and not fallback.unsupported_reason:
            yield left_out, fallback
