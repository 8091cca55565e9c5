"""Choose the backend that `attention.backend` asks for."""

import hashlib
import logging
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.data.batch import Row, collate
from finetune.ops.attention import BACKENDS
from finetune.ops.attention.base import AttentionBackend, AttentionSpec
from finetune.utils.device import device_name, synchronize
from finetune.utils.errors import InputError, first_line
from finetune.utils.files import cache_folder
from finetune.utils.text import table

log = logging.getLogger(__name__)


# Relative to the norm of the exact result: several times what rounding gives, and far under
# what a wrong mask gives.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
RESULTS = ("output", "query gradient", "key gradient", "value gradient")
ROUNDS, ROUND_S, MAX_CALLS = 5, 0.02, 8  # of a timing
MAX_SCORES = 2**24  # that the exact result holds at once, unless one head has more


@dataclass(frozen=True)
class TrialResult:
    backend: AttentionBackend | None = None
    failure: str | None = None
    error: float | None = None
    milliseconds: float | None = None

    def figures(self, name: str) -> dict[str, Any]:
        return {"backend": name} | {k: v for k, v in vars(self).items() if k != "backend"}


class Autotuner:
    """Random inputs laid out like `rows`, and the fp32 result of each example run alone."""

    def __init__(self, spec: AttentionSpec, rows: Sequence[Row]) -> None:
        self.spec = spec
        shape, device = spec.shape, spec.device
        self.positions = collate(rows, shape, device).positions
        random = torch.Generator(device).manual_seed(0)
        size = (shape.batch_size, shape.seq_len, spec.num_heads, spec.head_dim)
        shared = (*size[:2], spec.num_heads // spec.gqa_groups, spec.head_dim)
        self.grad, *self.inputs = (
            torch.randn(shape, generator=random, device=device).to(spec.dtype)
            for shape in (size, size, shared, shared)
        )
        self.is_real = torch.zeros((*size[:2], 1, 1), dtype=torch.bool, device=device)
        self.expected = [torch.zeros_like(p).float() for p in (self.grad, *self.inputs)]
        for place in _places(rows):
            self.is_real[place] = True
            alone = _exact([part[place] for part in self.inputs], self.grad[place], spec)
            for whole, part in zip(self.expected, alone, strict=True):
                whole[place] = part
        self.grad *= self.is_real

    def run(self, kind: type[AttentionBackend], timed: bool) -> TrialResult:
        if refusal := kind.support.refusal(self.spec):
            return TrialResult(failure=refusal)
        try:
            backend = kind(self.spec)
            layout = backend.layout(self.positions)
            errors = self._errors(self._differentiate(backend, layout))
            for name, error in zip(RESULTS, errors, strict=True):
                if not error <= TOLERANCE[self.spec.dtype]:  # true of NaN as well
                    return TrialResult(failure=f"wrong {name}: relative error {error:.2g}")
            milliseconds = self._time(backend, layout) if timed else None
        except Exception as error:  # whatever a kernel raises is its reason
            return TrialResult(failure=f"{type(error).__name__}: {first_line(error)}")
        return TrialResult(backend, error=max(errors), milliseconds=milliseconds)

    def _differentiate(self, backend: AttentionBackend, layout: object) -> tuple[Tensor, ...]:
        query, key, value = (part.detach().requires_grad_() for part in self.inputs)
        output = backend.attend(query, key, value, layout, 0.0)
        return output.detach(), *torch.autograd.grad(output, (query, key, value), self.grad)

    def _errors(self, results: Sequence[Tensor]) -> list[float]:
        # Padding may hold any finite value. A NaN there would spread, and survives the product.
        return [
            ((result * self.is_real - expected).norm() / expected.norm()).item()
            for result, expected in zip(results, self.expected, strict=True)
        ]

    def _time(self, backend: AttentionBackend, layout: object) -> float:
        def seconds(calls: int) -> float:
            synchronize(self.spec.device)
            start = time.perf_counter()
            for _ in range(calls):  # queued back to back, as a model's layers are
                self._differentiate(backend, layout)
            synchronize(self.spec.device)
            return (time.perf_counter() - start) / calls

        first = seconds(1)
        if self.spec.device.type != "cuda":
            return 1000 * first
        calls = min(math.ceil(ROUND_S / first), MAX_CALLS)
        return 1000 * statistics.median(seconds(calls) for _ in range(ROUNDS))


def _places(rows: Sequence[Row]) -> Iterator[tuple[int, slice]]:
    for index, row in enumerate(rows):
        end = 0
        for example in row:
            start, end = end, end + len(example.input_ids)
            yield index, slice(start, end)


def _exact(inputs: Sequence[Tensor], grad: Tensor, spec: AttentionSpec) -> tuple[Tensor, ...]:
    """Causal attention on one example, [length, heads, head_size], and its gradients."""
    query, key, value = (part.float().detach().requires_grad_() for part in inputs)
    length, heads, _ = query.shape
    index = torch.arange(length, device=query.device, dtype=torch.int32)
    hidden = (index > index[:, None]) | (index <= index[:, None] - (spec.window or length))
    outputs = []
    for own in torch.arange(heads, device=query.device).split(MAX_SCORES // length**2 or 1):
        shared = own // spec.gqa_groups
        scores = torch.einsum("qhd,khd->hqk", query[:, own], key[:, shared]) * spec.scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        output = torch.einsum("hqk,khd->qhd", weights, value[:, shared])
        # Through a product, since cuBLAS warns if it is the first to run in autograd's thread.
        (output * grad[:, own]).sum().backward()
        outputs.append(output.detach())
    grads = [part.grad for part in (query, key, value) if part.grad is not None]
    return torch.cat(outputs, 1), *grads


TIE = 1.03  # a time this near to the best is as good, and the earlier backend wins


class Selection(NamedTuple):
    name: str
    backend: AttentionBackend
    reason: str
    trials: list[dict[str, Any]]  # each candidate's backend, milliseconds, error and failure


def select_backend(
    wanted: str | Sequence[str],
    spec: AttentionSpec,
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
    trials = [Autotuner(replace(spec, window=window), rows) for window in windows]
    outcomes: dict[str, TrialResult] = {}
    for name in names:
        refusal = refusals.get(name)
        outcomes[name] = TrialResult(failure=refusal) if refusal else _try(name, trials, fastest)
        if outcomes[name].backend and not fastest:
            break
    working = {name: outcome.backend for name, outcome in outcomes.items() if outcome.backend}
    if not working:
        reasons = "; ".join(f"{name}: {outcome.failure}" for name, outcome in outcomes.items())
        cure = "Lower data.max_length." if fastest else "Name another, or use auto."
        raise InputError(f"attention.backend: cannot run {reasons}. {cure}")
    times = {name: outcomes[name].milliseconds or 0 for name in working}
    chosen = next(name for name in times if times[name] <= TIE * min(times.values()))
    shape = spec.shape
    log.info(
        "attention: %s, checked on %d x %d tokens%s, %d heads of %d\n%s",
        chosen,
        shape.batch_size,
        shape.seq_len,
        " (packed)" if shape.packed else "",
        spec.num_heads,
        spec.head_dim,
        table(
            [("backend", "ms", "error", ""), *(_line(*pair, chosen) for pair in outcomes.items())]
        ),
    )
    reason = "the fastest" if fastest else f"the first of {', '.join(names)}"
    results = [outcome.figures(name) for name, outcome in outcomes.items()]
    return Selection(
        chosen, working[chosen], f"{reason} whose values and gradients are right", results
    )


def _try(name: str, trials: Sequence[Autotuner], timed: bool) -> TrialResult:
    """The first failure, or else the worst error and the mean time."""
    outcomes = [trial.run(BACKENDS[name], timed) for trial in trials]
    if failed := [outcome for outcome in outcomes if outcome.failure]:
        return failed[0]
    milliseconds = sum(outcome.milliseconds or 0 for outcome in outcomes) / len(outcomes)
    error = max(outcome.error or 0 for outcome in outcomes)
    return TrialResult(
        outcomes[0].backend, error=error, milliseconds=milliseconds if timed else None
    )


def _line(name: str, outcome: TrialResult, chosen: str) -> tuple[str, ...]:
    return (
        name,
        "-" if outcome.milliseconds is None else f"{outcome.milliseconds:.2f}",
        "-" if outcome.error is None else f"{outcome.error:.1e}",
        "chosen" if name == chosen else outcome.failure or "",
    )


FORMAT_VERSION = 1


def select_fastest(
    spec: AttentionSpec,
    rows: Sequence[Row],
    refusals: Mapping[str, str],
    windows: Sequence[int | None],
) -> Selection:
    """As `select_backend` for `auto`."""
    machine = device_name(spec.device), torch.__version__, bool(find_spec("xformers"))
    key = repr((FORMAT_VERSION, machine, list(BACKENDS), spec, sorted(refusals), windows))
    path = cache_folder() / "attention" / hashlib.sha256(key.encode()).hexdigest()[:40]
    with suppress(OSError, InputError):  # none is known, or it no longer works
        if (name := path.read_text("ascii", "replace")) in BACKENDS:
            log.info("attention: %s was the fastest on this shape. Delete %s to retime", name, path)
            found = select_backend(name, spec, rows, refusals, windows)
            return found._replace(reason="the fastest at an earlier start, and still right")
    chosen = select_backend("auto", spec, rows, refusals, windows)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chosen.name)
    return chosen
