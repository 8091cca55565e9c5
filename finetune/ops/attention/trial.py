"""Check one backend's values and gradients on the run's real shape, and time it."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.data.batch import Row, collate
from finetune.ops.attention.base import Backend, Problem
from finetune.utils.device import synchronize
from finetune.utils.errors import first_line

# Relative to the norm of the exact result: several times what rounding gives, and far under
# what a wrong mask gives.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
RESULTS = ("output", "query gradient", "key gradient", "value gradient")
ROUNDS, ROUND_S, MOST_CALLS = 5, 0.02, 8  # of a timing
MOST_SCORES = 2**24  # that the exact result holds at once, unless one head has more


@dataclass(frozen=True)
class Outcome:
    backend: Backend | None = None
    failure: str | None = None
    error: float | None = None
    milliseconds: float | None = None

    def figures(self, name: str) -> dict[str, Any]:
        return {"backend": name} | {k: v for k, v in vars(self).items() if k != "backend"}


class Trial:
    """Random inputs laid out like `rows`, and the fp32 result of each example run alone."""

    def __init__(self, problem: Problem, rows: Sequence[Row]) -> None:
        self.problem = problem
        shape, device = problem.shape, problem.device
        self.positions = collate(rows, shape, device).positions
        random = torch.Generator(device).manual_seed(0)
        size = (shape.rows, shape.length, problem.heads, problem.head_size)
        shared = (*size[:2], problem.heads // problem.group, problem.head_size)
        self.grad, *self.inputs = (
            torch.randn(shape, generator=random, device=device).to(problem.dtype)
            for shape in (size, size, shared, shared)
        )
        self.is_real = torch.zeros((*size[:2], 1, 1), dtype=torch.bool, device=device)
        self.expected = [torch.zeros_like(p).float() for p in (self.grad, *self.inputs)]
        for place in _places(rows):
            self.is_real[place] = True
            alone = _exact([part[place] for part in self.inputs], self.grad[place], problem)
            for whole, part in zip(self.expected, alone, strict=True):
                whole[place] = part
        self.grad *= self.is_real

    def run(self, kind: type[Backend], timed: bool) -> Outcome:
        if refusal := kind.support.refusal(self.problem):
            return Outcome(failure=refusal)
        try:
            backend = kind(self.problem)
            layout = backend.layout(self.positions)
            errors = self._errors(self._differentiate(backend, layout))
            for name, error in zip(RESULTS, errors, strict=True):
                if not error <= TOLERANCE[self.problem.dtype]:  # true of NaN as well
                    return Outcome(failure=f"wrong {name}: relative error {error:.2g}")
            milliseconds = self._time(backend, layout) if timed else None
        except Exception as error:  # whatever a kernel raises is its reason
            return Outcome(failure=f"{type(error).__name__}: {first_line(error)}")
        return Outcome(backend, error=max(errors), milliseconds=milliseconds)

    def _differentiate(self, backend: Backend, layout: object) -> tuple[Tensor, ...]:
        query, key, value = (part.detach().requires_grad_() for part in self.inputs)
        output = backend.attend(query, key, value, layout, 0.0)
        return output.detach(), *torch.autograd.grad(output, (query, key, value), self.grad)

    def _errors(self, results: Sequence[Tensor]) -> list[float]:
        # Padding may hold any finite value. A NaN there would spread, and survives the product.
        return [
            ((result * self.is_real - expected).norm() / expected.norm()).item()
            for result, expected in zip(results, self.expected, strict=True)
        ]

    def _time(self, backend: Backend, layout: object) -> float:
        def seconds(calls: int) -> float:
            synchronize(self.problem.device)
            start = time.perf_counter()
            for _ in range(calls):  # queued back to back, as a model's layers are
                self._differentiate(backend, layout)
            synchronize(self.problem.device)
            return (time.perf_counter() - start) / calls

        first = seconds(1)
        if self.problem.device.type != "cuda":
            return 1000 * first
        calls = min(math.ceil(ROUND_S / first), MOST_CALLS)
        return 1000 * statistics.median(seconds(calls) for _ in range(ROUNDS))


def _places(rows: Sequence[Row]) -> Iterator[tuple[int, slice]]:
    for index, row in enumerate(rows):
        end = 0
        for example in row:
            start, end = end, end + len(example.input_ids)
            yield index, slice(start, end)


def _exact(inputs: Sequence[Tensor], grad: Tensor, problem: Problem) -> tuple[Tensor, ...]:
    """Causal attention on one example, [length, heads, head_size], and its gradients."""
    query, key, value = (part.float().detach().requires_grad_() for part in inputs)
    length, heads, _ = query.shape
    index = torch.arange(length, device=query.device, dtype=torch.int32)
    hidden = (index > index[:, None]) | (index <= index[:, None] - (problem.window or length))
    outputs = []
    for own in torch.arange(heads, device=query.device).split(MOST_SCORES // length**2 or 1):
        shared = own // problem.group
        scores = torch.einsum("qhd,khd->hqk", query[:, own], key[:, shared]) * problem.scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        output = torch.einsum("hqk,khd->qhd", weights, value[:, shared])
        # Through a product, since cuBLAS warns if it is the first to run in autograd's thread.
        (output * grad[:, own]).sum().backward()
        outputs.append(output.detach())
    grads = [part.grad for part in (query, key, value) if part.grad is not None]
    return torch.cat(outputs, 1), *grads
