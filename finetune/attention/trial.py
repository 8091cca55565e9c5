"""Check one backend's values and gradients on the run's real shape, and time it."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.attention.base import Backend, Problem
from finetune.batch import Row, collate
from finetune.device import synchronize
from finetune.errors import first_line

# Relative to the norm of the exact result: several times what rounding gives, and far under
# what a wrong mask gives.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
RESULTS = ("output", "query gradient", "key gradient", "value gradient")


@dataclass(frozen=True)
class Outcome:
    backend: Backend | None = None
    failure: str | None = None
    error: float | None = None
    milliseconds: float | None = None


class Trial:
    """Random inputs laid out like `rows`, and the fp32 result of each example run alone."""

    def __init__(self, problem: Problem, rows: Sequence[Row]) -> None:
        self.problem = problem
        shape, device = problem.shape, problem.device
        self.positions = collate(rows, shape, device).positions
        random = torch.Generator(device).manual_seed(0)
        size = (shape.rows, shape.length, problem.heads, problem.head_size)
        *self.inputs, self.grad = (
            torch.randn(size, generator=random, device=device).to(problem.dtype) for _ in range(4)
        )
        self.is_real = torch.zeros((*size[:2], 1, 1), dtype=torch.bool, device=device)
        self.expected = [torch.zeros(size, device=device) for _ in RESULTS]
        for place in _places(rows):
            self.is_real[place] = True
            alone = _exact([part[place] for part in self.inputs], self.grad[place], problem.scale)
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
        # On a GPU calls are queued back to back, as a model's layers are.
        rounds, calls = (5, 8) if self.problem.device.type == "cuda" else (1, 1)
        seconds = []
        for _ in range(rounds):
            synchronize(self.problem.device)
            start = time.perf_counter()
            for _ in range(calls):
                self._differentiate(backend, layout)
            synchronize(self.problem.device)
            seconds.append((time.perf_counter() - start) / calls)
        return 1000 * statistics.median(seconds)


def _places(rows: Sequence[Row]) -> Iterator[tuple[int, slice]]:
    for index, row in enumerate(rows):
        end = 0
        for example in row:
            start, end = end, end + len(example.input_ids)
            yield index, slice(start, end)


def _exact(inputs: Sequence[Tensor], grad: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Causal attention on one example, [length, heads, head_size], and its gradients."""
    query, key, value = (part.float().detach().requires_grad_() for part in inputs)
    future = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).triu(1)
    outputs = []
    for head in range(query.shape[1]):  # one at a time: the scores are quadratic in the length
        scores = query[:, head] @ key[:, head].T * scale
        outputs.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ value[:, head])
        # Through a product, since cuBLAS warns if it is the first to run in autograd's thread.
        (outputs[-1] * grad[:, head]).sum().backward()
    grads = [part.grad for part in (query, key, value) if part.grad is not None]
    return torch.stack(outputs, 1).detach(), *grads
