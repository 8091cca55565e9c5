"""Compute a tensor in chunks, each of which the backward pass computes again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Index = tuple[slice, ...]
WHOLE: Index = ()


class Chunk(NamedTuple):
    """`function` maps the inputs, each cut by its index, to one part of the output."""

    function: Callable[..., Tensor]
    inputs: Sequence[Index]
    output: Index


def fill_in_chunks(output: Tensor, chunks: Sequence[Chunk], inputs: Sequence[Tensor]) -> Tensor:
    """Fill the empty `output`, and return it as a differentiable function of `inputs`.

    Only the inputs are saved. A chunk's function must not hold a large tensor of its own, since an
    enclosing activation checkpoint could not free that.
    """
    # Saving comes first, as a checkpoint stops recomputing once it has the last saved tensor.
    result = _Recomputed.apply(chunks, [output], *inputs)
    with torch.no_grad():
        for chunk in chunks:
            result.detach()[chunk.output] = chunk.function(*_cut(inputs, chunk))
    return result


def _cut(inputs: Sequence[Tensor], chunk: Chunk) -> list[Tensor]:
    return [x.detach()[index] for x, index in zip(inputs, chunk.inputs, strict=True)]


class _Recomputed(torch.autograd.Function):
    """Unlike a checkpoint for each chunk, this makes no full-size gradient of any slice."""

    @staticmethod
    def forward(ctx: Any, chunks: Sequence[Chunk], output: list[Tensor], *inputs: Tensor) -> Tensor:
        device = output[0].device.type
        dtype, is_enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.autocast = torch.autocast(device, dtype, is_enabled, cache_enabled=False)
        ctx.chunks = chunks
        ctx.save_for_backward(*inputs)
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = {
            number: torch.zeros_like(x, dtype=torch.float32)
            for number, x in enumerate(inputs)
            if ctx.needs_input_grad[2 + number]
        }
        for chunk in ctx.chunks:
            parts = _cut(inputs, chunk)
            leaves = [parts[number].requires_grad_() for number in totals]
            with torch.enable_grad(), ctx.autocast:
                output = chunk.function(*parts)
            grads = torch.autograd.grad(output, leaves, grad[chunk.output], materialize_grads=True)
            for index, (number, total) in enumerate(totals.items()):
                total[chunk.inputs[number]].add_(grads[index])
            del grads, output
        return None, None, *map(totals.get, range(len(inputs)))


class ModuleWeights:
    """Makes a module's current weights the arguments of a function.

    Weights that are upcast or gathered exist only while their block's forward pass runs, so a
    chunk that is recomputed later must be handed them.
    """

    def __init__(self, module: nn.Module) -> None:
        self._slots = [
            (owner, name)
            for owner in module.modules()
            for name, weight in owner._parameters.items()
            if weight is not None
        ]

    def current(self) -> list[Tensor]:
        return [getattr(owner, name) for owner, name in self._slots]

    @contextmanager
    def replaced(self, weights: Sequence[Tensor]) -> Iterator[None]:
        before = self.current()
        self._assign(weights)
        try:
            yield
        finally:
            self._assign(before)

    def _assign(self, weights: Sequence[Any]) -> None:
        for (owner, name), weight in zip(self._slots, weights, strict=True):
            owner._parameters[name] = weight


def even_slices(length: int, max_size: int) -> list[slice]:
    """Cut `length` into as few slices as hold at most `max_size` each, and at least 1."""
    count = -(-length // max(max_size, 1))
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]
