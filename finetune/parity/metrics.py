"""The figures of a comparison with the reference, and the limits on them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.config.schema import ParityLimits
from finetune.distributed import ParallelStrategy, local

Gradients = Mapping[str, Tensor]
SquaredNorms = Mapping[str, float]  # the squared norm of each weight's gradient

_BLOCK = re.compile(r".*?\.\d+(?=\.)")
# A layer that the loss barely depends on has a gradient of pure rounding, in the reference too.
NEGLIGIBLE_SHARE = 1e-4


class ParityResult(NamedTuple):
    loss: float
    reference_loss: float
    loss_delta: float
    grad_cosine: float
    grad_norm_ratio: float
    worst_layer_error: float  # the norm of its gradient's error, over that of its gradient
    worst_layer: str
    tokens: int  # trained tokens compared
    # The reference's loss, minus what it is on the unquantized weights. No limit applies.
    quantization_loss_delta: float | None = None

    def figures(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def metrics(self) -> dict[str, float]:
        return {f"parity/{k}": v for k, v in self.figures().items() if not isinstance(v, str)}

    def faults(self, limits: ParityLimits) -> list[str]:
        """What is out of bounds. Each test is written so that a NaN fails it."""
        tests = {
            f"the loss is off by {self.loss_delta:+.4f} (limit {limits.max_loss_delta})": (
                abs(self.loss_delta) <= limits.max_loss_delta
            ),
            f"the gradient's cosine is {self.grad_cosine:.4f} (limit {limits.min_grad_cosine})": (
                self.grad_cosine >= limits.min_grad_cosine
            ),
            f"the gradient's norm is {self.grad_norm_ratio:.3f} of the reference's": (
                abs(self.grad_norm_ratio - 1) <= limits.max_grad_norm_error
            ),
            f"the gradient of {self.worst_layer} is off by {self.worst_layer_error:.0%}": (
                self.worst_layer_error <= limits.max_layer_error
            ),
        }
        return [fault for fault, passed in tests.items() if not passed]


def squared_norms(
    grads: Gradients, strategy: ParallelStrategy, grad_scale: float = 1.0
) -> dict[str, float]:
    """Of the gradients divided by `grad_scale`."""
    totals = _totals({name: _square(grad) for name, grad in grads.items()}, strategy)
    return {name: square / grad_scale**2 for name, square in totals.items()}


def _totals(own: Mapping[str, Tensor], strategy: ParallelStrategy) -> dict[str, float]:
    sums = torch.stack([square.to(strategy.device) for square in own.values()])
    return dict(zip(own, strategy.sum_over_shards(sums).tolist(), strict=True))


def _square(grad: Tensor) -> Tensor:
    # Row by row: on a CPU the norm of a whole large matrix loses digits.
    return (
        torch.linalg.vector_norm(local(grad), dim=-1, dtype=torch.float32).double().square().sum()
    )


def compare_gradients(
    ours: tuple[float, Gradients],
    reference: tuple[float, Gradients],
    tokens: int,
    strategy: ParallelStrategy,
) -> ParityResult:
    """Each side is a loss and its gradients, which may be in host memory."""
    (loss, grads), (reference_loss, expected) = ours, reference

    def error(name: str) -> Tensor:
        found = [
            local(side[name]).to(strategy.device) for side in (grads, expected) if name in side
        ]
        return found[0] - found[1] if len(found) == 2 else found[0]

    errors = {name: _square(error(name)) for name in {**expected, **grads}}
    sides = squared_norms(grads, strategy), squared_norms(expected, strategy)
    return compare_norms(loss, reference_loss, *sides, _totals(errors, strategy), tokens)


def compare_norms(
    loss: float,
    reference_loss: float,
    ours: SquaredNorms,
    theirs: SquaredNorms,
    errors: SquaredNorms,
    tokens: int,
) -> ParityResult:
    """The lengths of two gradients and of their difference fix the angle between them."""
    norm, expected, error = (np.sqrt(sum(side.values())) for side in (ours, theirs, errors))
    sizes = _by_layer(theirs)
    with np.errstate(all="ignore"):  # a zero or infinite gradient gives NaN, which fails
        cosine = 1 - (error**2 - (norm - expected) ** 2) / (2 * norm * expected)
        ratio = norm / expected
        layers = {
            layer: np.sqrt(square) / max(np.sqrt(sizes[layer]), NEGLIGIBLE_SHARE * expected)
            for layer, square in _by_layer(errors).items()
        }
    # A NaN spreads towards the input, so the last layer that has one is nearest to its source.
    worst = max(reversed(layers), key=lambda k: math.inf if math.isnan(layers[k]) else layers[k])
    return ParityResult(
        loss=loss,
        reference_loss=reference_loss,
        loss_delta=loss - reference_loss,
        grad_cosine=float(np.clip(cosine, -1, 1)),
        grad_norm_ratio=float(ratio),
        worst_layer_error=float(layers[worst]),
        worst_layer=worst,
        tokens=tokens,
    )


def _by_layer(values: SquaredNorms) -> defaultdict[str, float]:
    """A layer is a numbered block, or a module outside the blocks."""
    layers: defaultdict[str, float] = defaultdict(float)
    for name, value in values.items():
        block = _BLOCK.match(name)
        layers[block[0] if block else name.rpartition(".")[0] or name] += value
    return layers
