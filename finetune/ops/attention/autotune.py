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
from itertools import accumulate, pairwise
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

# The error allowed, relative to the reference's norm. It is several times what rounding causes, and
# far below what a wrong mask causes.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
RESULT_NAMES = ("output", "query gradient", "key gradient", "value gradient", "sink gradient")
TIMING_ROUNDS, SECONDS_PER_ROUND, MAX_CALLS_PER_ROUND = 5, 0.02, 8
SPIN_CYCLES_PER_S = 3e9  # more than any GPU's clock
TIE_RATIO = 1.03  # among the backends this close to the best time, the first in BACKENDS wins
MAX_SCORES = 2**24  # the reference holds this many attention scores at once, or one whole head's
MAX_SCORE_STD = 12  # beyond this the softmax is one-hot, and its gradient is mostly rounding error
CACHE_VERSION = 2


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

    def __init__(self, spec: AttentionSpec, rows: Sequence[Row]) -> None:
        self.spec = spec
        shape, device = spec.shape, spec.device
        self.positions = collate(rows, shape, device).positions
        self.grad, *self.inputs = _random_inputs(spec)
        self.is_real = torch.zeros((*self.positions.shape, 1, 1), dtype=torch.bool, device=device)
        self.expected = [torch.zeros_like(x).float() for x in (self.grad, *self.inputs)]
        qkv, sinks = self.inputs[:3], self.inputs[3:]
        for index, row in enumerate(rows):
            for start, end in pairwise([0, *accumulate(len(e.input_ids) for e in row)]):
                span = index, slice(start, end)
                self.is_real[span] = True
                alone = _reference([*(x[span] for x in qkv), *sinks], self.grad[span], spec)
                for expected, result in zip(self.expected, alone, strict=True):
                    (expected if result.ndim == 1 else expected[span]).add_(result)
        self.grad *= self.is_real

    def run(self, backend_class: type[AttentionBackend], timed: bool) -> TrialResult:
        if refusal := backend_class.support.refusal(self.spec):
            return TrialResult(failure=refusal)
        try:
            backend = backend_class(self.spec)
            layout = backend.layout(self.positions)
            errors = self._errors(self._forward_backward(backend, layout))
            for name, error in zip(RESULT_NAMES, errors, strict=False):
                if not error <= TOLERANCE[self.spec.dtype]:  # a NaN fails too
                    return TrialResult(failure=f"wrong {name}: relative error {error:.2g}")
            milliseconds = self._milliseconds(backend, layout) if timed else None
        except Exception as error:  # any error from a kernel only rules that backend out
            return TrialResult(failure=f"{type(error).__name__}: {first_line(error)}")
        return TrialResult(backend, error=max(errors), milliseconds=milliseconds)

    def _forward_backward(self, backend: AttentionBackend, layout: object) -> tuple[Tensor, ...]:
        q, k, v, *sinks = inputs = [x.detach().requires_grad_() for x in self.inputs]
        output = backend.attend(q, k, v, layout, 0.0, *sinks)
        grads = torch.autograd.grad(output, inputs, self.grad, materialize_grads=True)
        return output.detach(), *grads

    def _errors(self, results: Sequence[Tensor]) -> list[float]:
        # Multiplying by is_real ignores finite padding, but not a NaN, which would spread.
        real = (result if result.ndim == 1 else result * self.is_real for result in results)
        return [
            ((result - expected).norm() / expected.norm()).item()
            for result, expected in zip(real, self.expected, strict=True)
        ]

    def _milliseconds(self, backend: AttentionBackend, layout: object) -> float:
        """Time the device alone. A CUDA graph has no launches, and a long step hides them."""
        device = self.spec.device
        synchronize(device)
        start = time.perf_counter()
        self._forward_backward(backend, layout)
        launch_s = time.perf_counter() - start
        synchronize(device)
        first_s = time.perf_counter() - start
        if device.type != "cuda":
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


def _random_inputs(spec: AttentionSpec) -> list[Tensor]:
    """Return the output's gradient, q, k, v and any sinks, on which each of the options matters."""
    generator = torch.Generator(spec.device).manual_seed(0)

    def normal(heads: int, size: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        dims = spec.shape.batch_size, spec.shape.seq_len, heads, size
        return torch.normal(mean, std, dims, generator=generator, device=spec.device).to(spec.dtype)

    # The scores' spread does not depend on the softmax scale, and is wide enough to meet a cap.
    score_std = min(max((spec.softcap or 0) / 5, 1), MAX_SCORE_STD)
    # With a mean in both v and the gradient, the tokens' terms in a sink's gradient do not cancel.
    mean = 0.25 if spec.sinks else 0.0
    num_kv_heads = spec.num_heads // spec.gqa_groups
    tensors = [
        normal(spec.num_heads, spec.v_head_dim, mean),
        normal(spec.num_heads, spec.head_dim, std=score_std / (spec.scale * spec.head_dim**0.5)),
        normal(num_kv_heads, spec.head_dim),
        normal(num_kv_heads, spec.v_head_dim, mean),
    ]
    sinks = score_std * torch.linspace(1, 3, spec.num_heads, device=spec.device)
    return [*tensors, sinks] if spec.sinks else tensors


def _reference(inputs: Sequence[Tensor], grad: Tensor, spec: AttentionSpec) -> tuple[Tensor, ...]:
    """Return one example's fp32 output, and the gradients of q, k, v and any sinks.

    The sinks are [num_heads], and the other tensors [seq_len, heads, head size].
    """
    q, k, v, *sinks = leaves = [x.float().detach().requires_grad_() for x in inputs]
    seq_len, num_heads, _ = q.shape
    index = torch.arange(seq_len, device=q.device, dtype=torch.int32)
    masked = (index > index[:, None]) | (index <= index[:, None] - (spec.window or seq_len))
    outputs = []
    for heads in torch.arange(num_heads, device=q.device).split(MAX_SCORES // seq_len**2 or 1):
        kv_heads = heads // spec.gqa_groups
        scores = torch.einsum("qhd,khd->hqk", q[:, heads], k[:, kv_heads]) * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        scores = scores.masked_fill(masked, -torch.inf)
        weights = scores.softmax(-1)
        if sinks:
            weights = weights * (scores.logsumexp(-1, True) - sinks[0][heads, None, None]).sigmoid()
        output = torch.einsum("hqk,khd->qhd", weights, v[:, kv_heads])
        # Not output.backward(grad): cuBLAS warns if it is the first to run in autograd's thread.
        (output * grad[:, heads]).sum().backward()
        outputs.append(output.detach())
    grads = [x.grad for x in leaves if x.grad is not None]
    return torch.cat(outputs, 1), *grads


class Selection(NamedTuple):
    name: str
    backend: AttentionBackend
    reason: str
    trials: list[dict[str, Any]]  # each candidate's backend, milliseconds, error and failure


def select_backend(
    requested: str | Sequence[str],
    spec: AttentionSpec,
    rows: Sequence[Row],
    refusals: Mapping[str, str],
) -> Selection:
    """Return the first `requested` backend that is correct on `rows`, or for `auto` the fastest.

    `refusals` maps the backends that the model rules out to the reason.
    """
    is_auto = requested == "auto"
    names = list(BACKENDS) if is_auto else [requested] if isinstance(requested, str) else requested
    autotuner = Autotuner(spec, rows)
    results: dict[str, TrialResult] = {}
    for name in names:
        if refusal := refusals.get(name):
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
    lines = [_table_row(name, result, chosen) for name, result in results.items()]
    log.info(
        f"attention: {chosen}, checked on {shape.batch_size} x {shape.seq_len} tokens"
        f"{' (packed)' if shape.packed else ''}, {spec.describe()}\n%s",
        table([("backend", "ms", "error", ""), *lines]),
    )
    reason = "the fastest" if is_auto else f"the first of {', '.join(names)}"
    reason += " whose values and gradients are right"
    trials = [result.figures(name) for name, result in results.items()]
    return Selection(chosen, working[chosen], reason, trials)


def _table_row(name: str, result: TrialResult, chosen: str) -> tuple[str, ...]:
    return (
        name,
        "-" if result.milliseconds is None else f"{result.milliseconds:.2f}",
        "-" if result.error is None else f"{result.error:.1e}",
        "chosen" if name == chosen else result.failure or "",
    )


def select_fastest(
    spec: AttentionSpec,
    rows: Sequence[Row],
    refusals: Mapping[str, str],
) -> Selection:
    """Select as for `auto`, but cache the winner on disk so that later runs only re-check it."""
    installed = [name for name in ("xformers", "flash_attn") if find_spec(name)]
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
