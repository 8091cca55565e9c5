"""Check attention backends against an fp32 reference, time them, and select one."""

import hashlib
import logging
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.data.batch import Row, Tree, collate
from finetune.ops.attention.backends import (
    BACKENDS,
    OPTIONAL_PACKAGES,
    auto_order,
    is_last_resort,
    reason_to_skip,
)
from finetune.ops.attention.base import AttentionBackend, AttentionSpec
from finetune.ops.attention.reference import TrialReference
from finetune.utils.device import device_name, synchronize
from finetune.utils.errors import InputError, first_line
from finetune.utils.files import cache_folder
from finetune.utils.text import table

log = logging.getLogger(__name__)

# The error allowed, relative to the reference's norm. It is several times what rounding causes, and
# far below what a wrong mask causes.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
RESULT_NAMES = ("output", "query gradient", "key gradient", "value gradient", "sink gradient")
TIMING_ROUNDS, SECONDS_PER_ROUND, MAX_CALLS_PER_ROUND = 5, 0.02, 8
LONG_CALL_S = 0.05  # a call that keeps the GPU busy for this long is timed only once
SPIN_CYCLES_PER_S = 3e9  # more than any GPU's clock
TIE_RATIO = 1.03  # among the backends this close to the best time, the first in BACKENDS wins
CACHE_VERSION = 3


@dataclass(frozen=True)
class TrialResult:
    backend: AttentionBackend | None = None
    failure: str | None = None
    error: float | None = None
    milliseconds: float | None = None

    def figures(self, name: str) -> dict[str, Any]:
        return {"backend": name} | {k: v for k, v in vars(self).items() if k != "backend"}


class Autotuner:
    """Tests backends on random inputs packed like `rows`, against each example alone in fp32."""

    def __init__(self, spec: AttentionSpec, rows: Sequence[Row | Tree]) -> None:
        self.spec = spec
        self.batch = collate(rows, spec.shape, spec.device)
        self.reference = TrialReference(spec, rows)

    def run(self, backend_class: type[AttentionBackend], timed: bool) -> TrialResult:
        if refusal := backend_class.support.refusal(self.spec):
            return TrialResult(failure=refusal)
        try:
            backend = backend_class(self.spec)
            layout = backend.layout_of(self.batch)
            errors = self.reference.errors(self._forward_backward(backend, layout))
            for name, error in zip(RESULT_NAMES, errors, strict=False):
                if not error <= TOLERANCE[self.spec.dtype]:  # a NaN fails too
                    return TrialResult(failure=f"wrong {name}: relative error {error:.2g}")
            milliseconds = self._milliseconds(backend, layout) if timed else None
        except Exception as error:  # any error from a kernel only rules that backend out
            return TrialResult(failure=f"{type(error).__name__}: {first_line(error)}")
        return TrialResult(backend, error=max(errors), milliseconds=milliseconds)

    def _forward_backward(self, backend: AttentionBackend, layout: object) -> tuple[Tensor, ...]:
        q, k, v, *sinks = inputs = [x.detach().requires_grad_() for x in self.reference.inputs]
        output = backend.attend(q, k, v, layout, 0.0, *sinks)
        grads = torch.autograd.grad(output, inputs, self.reference.grad, materialize_grads=True)
        return output.detach(), *grads

    def _milliseconds(self, backend: AttentionBackend, layout: object) -> float:
        """Time the device alone. A CUDA graph has no launches, and a long step hides them."""
        device = self.spec.device
        synchronize(device)
        start = time.perf_counter()
        self._forward_backward(backend, layout)
        launch_s = time.perf_counter() - start
        synchronize(device)
        first_s = time.perf_counter() - start
        if device.type != "cuda" or first_s - launch_s > LONG_CALL_S:
            return 1000 * first_s
        calls = min(math.ceil(SECONDS_PER_ROUND / first_s), MAX_CALLS_PER_ROUND)

        def milliseconds() -> float:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            # The GPU spins until the host has queued all calls.
            torch.cuda._sleep(int(calls * min(launch_s, SECONDS_PER_ROUND) * SPIN_CYCLES_PER_S))
            events[0].record()
            for _ in range(calls):
                self._forward_backward(backend, layout)
            events[1].record()
            synchronize(device)
            return events[0].elapsed_time(events[1]) / calls

        return statistics.median(milliseconds() for _ in range(TIMING_ROUNDS))


class Selection(NamedTuple):
    name: str
    backend: AttentionBackend
    reason: str
    trials: list[dict[str, Any]]  # each candidate's backend, milliseconds, error and failure


def select_backend(
    requested: str | Sequence[str],
    spec: AttentionSpec,
    rows: Sequence[Row | Tree],
    refusals: Mapping[str, str],
) -> Selection:
    """Return the first `requested` backend that is correct on `rows`, or for `auto` the fastest.

    `refusals` maps the backends that the model rules out to the reason.
    """
    is_auto = requested == "auto"
    names = list(BACKENDS) if is_auto else [requested] if isinstance(requested, str) else requested
    skips = is_auto and spec.device.type == "cuda"
    autotuner = Autotuner(spec, rows)
    results: dict[str, TrialResult] = {}
    for name in auto_order(spec) if skips else names:
        refusal = refusals.get(name) or BACKENDS[name].support.refusal(spec)
        if skips and not refusal:
            refusal = reason_to_skip(name, spec, [n for n in results if results[n].backend])
        if refusal:
            results[name] = TrialResult(failure=refusal)
            continue
        results[name] = autotuner.run(BACKENDS[name], is_auto)
        if results[name].backend and not is_auto:
            break
    working = {name: result.backend for name, result in results.items() if result.backend}
    if not working:
        reasons = "; ".join(f"{name}: {result.failure}" for name, result in results.items())
        fix = "Lower data.max_length." if is_auto else "Name another, or use auto."
        raise InputError(f"attention.backend: cannot run {reasons}. {fix}")
    times = {name: results[name].milliseconds or 0 for name in working}
    chosen = next(name for name in times if times[name] <= TIE_RATIO * min(times.values()))
    shape = spec.shape
    is_forced = skips and is_last_resort(chosen, spec)
    verdict = "chosen, as none with less memory works" if is_forced else "chosen"
    lines = [_table_row(name, r, verdict if name == chosen else "") for name, r in results.items()]
    log.info(
        f"attention: {chosen}, checked on {shape.batch_size} x {shape.seq_len} tokens"
        f"{' (a tree)' if shape.shared else ' (packed)' * shape.packed}, {spec.describe()}\n%s",
        table([("backend", "ms", "error", ""), *lines]),
    )
    reason = "the fastest" if is_auto else f"the first of {', '.join(names)}"
    reason = "the one with the least memory" if is_forced else reason
    reason += " whose values and gradients are right"
    trials = [result.figures(name) for name, result in results.items()]
    return Selection(chosen, working[chosen], reason, trials)


def _table_row(name: str, result: TrialResult, verdict: str) -> tuple[str, ...]:
    return (
        name,
        "-" if result.milliseconds is None else f"{result.milliseconds:.2f}",
        "-" if result.error is None else f"{result.error:.1e}",
        result.failure or verdict,
    )


def select_fastest(
    spec: AttentionSpec,
    rows: Sequence[Row | Tree],
    refusals: Mapping[str, str],
) -> Selection:
    """Select as for `auto`, but cache the winner on disk so that later runs only re-check it."""
    installed = [name for name in OPTIONAL_PACKAGES.values() if find_spec(name)]
    machine = device_name(spec.device), torch.__version__, installed
    key = repr((CACHE_VERSION, machine, list(BACKENDS), spec, sorted(refusals)))
    path = cache_folder() / "attention" / hashlib.sha256(key.encode()).hexdigest()[:40]
    with suppress(OSError, InputError):  # nothing is cached, or the cached backend fails
        if (name := path.read_text("ascii", "replace")) in BACKENDS:
            log.info("attention: %s was the fastest on this shape. Delete %s to retime", name, path)
            cached = select_backend(name, spec, rows, refusals)
            return cached._replace(reason="the fastest at an earlier start, and still right")
    chosen = select_backend("auto", spec, rows, refusals)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chosen.name)
    return chosen
