"""The metrics that compare a loss and its gradient with the reference's, and their limits."""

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
LossAndGradients = tuple[float, Gradients]
SquaredNorms = Mapping[str, float]  # the squared norm of each weight's gradient

_BLOCK = re.compile(r".*?\.\d+(?=\.)")
# A layer that the loss barely depends on has a gradient of pure rounding error, in the reference
# too. Its error is therefore measured against at least this fraction of the whole gradient's norm.
MIN_NORM_FRACTION = 1e-4
# These are shares of a mixture of experts' routing decisions. A router that is always off by one
# place would be within a near-tie for most tokens, so the ties have a limit too.
MAX_ROUTING_ERRORS, MAX_ROUTING_TIES = 0.01, 0.4


class ParityResult(NamedTuple):
    loss: float
    reference_loss: float
    loss_delta: float
    grad_cosine: float
    grad_norm_ratio: float
    worst_layer_error: float  # the largest relative L2 error of any layer's gradient
    worst_layer: str
    tokens: int  # the number of trained tokens that were compared
    # The reference's loss on the quantized weights minus that on the originals. No limit applies.
    quantization_loss_delta: float | None = None
    # Only a preference objective has this mean over the trained tokens. See `parity.log_probs`.
    log_prob_delta: float | None = None
    # Only a mixture of experts has these. See `parity.routing`.
    routing_ties: float | None = None
    routing_errors: float | None = None
    routing_max_gap: float | None = None

    def figures(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def metrics(self) -> dict[str, float]:
        return {f"parity/{k}": v for k, v in self.figures().items() if not isinstance(v, str)}

    def faults(self, limits: ParityLimits) -> list[str]:
        """Describe each metric that is outside its limit. A NaN is outside every limit."""
        checks = {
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
        if (delta := self.log_prob_delta) is not None:
            fault = f"a token's log-probability is off by {delta:+.4f}"
            checks[f"{fault} (limit {limits.max_loss_delta})"] = abs(delta) <= limits.max_loss_delta
        if (ties := self.routing_ties) is not None and (errors := self.routing_errors) is not None:
            checks[f"{errors:.1%} of the tokens go to the wrong experts"] = (
                errors <= MAX_ROUTING_ERRORS
            )
            checks[f"{ties:.0%} of the tokens go to other, nearly tied experts"] = (
                ties <= MAX_ROUTING_TIES
            )
        return [fault for fault, passed in checks.items() if not passed]


def squared_norms(
    grads: Gradients, strategy: ParallelStrategy, grad_scale: float = 1.0
) -> dict[str, float]:
    """Return the squared L2 norm of each gradient over all ranks, with `grad_scale` undone."""
    totals = _sum_over_shards({name: _squared_norm(g) for name, g in grads.items()}, strategy)
    return {name: square / grad_scale**2 for name, square in totals.items()}


def _sum_over_shards(squares: Mapping[str, Tensor], strategy: ParallelStrategy) -> dict[str, float]:
    stacked = torch.stack([square.to(strategy.device) for square in squares.values()])
    return dict(zip(squares, strategy.sum_over_shards(stacked).tolist(), strict=True))


def _squared_norm(grad: Tensor) -> Tensor:
    # On a CPU the norm of a whole large matrix loses digits, so the rows are summed in fp64.
    row_norms = torch.linalg.vector_norm(local(grad), dim=-1, dtype=torch.float32)
    return row_norms.double().square().sum()


def compare_gradients(
    ours: LossAndGradients, reference: LossAndGradients, tokens: int, strategy: ParallelStrategy
) -> ParityResult:
    """Compare two sets of gradients, which may be in host memory. A missing one counts as zero."""
    (loss, grads), (reference_loss, expected) = ours, reference

    def error(name: str) -> Tensor:
        pair = [local(side[name]).to(strategy.device) for side in (grads, expected) if name in side]
        return pair[0] - pair[1] if len(pair) == 2 else pair[0]

    errors = {name: _squared_norm(error(name)) for name in {**expected, **grads}}
    norms = squared_norms(grads, strategy), squared_norms(expected, strategy)
    return compare_norms(loss, reference_loss, *norms, _sum_over_shards(errors, strategy), tokens)


def compare_norms(
    loss: float,
    reference_loss: float,
    ours: SquaredNorms,
    reference: SquaredNorms,
    errors: SquaredNorms,
    tokens: int,
) -> ParityResult:
    """Compare two gradients from their norms and their difference's, by the law of cosines."""
    norm, expected, error = (np.sqrt(sum(side.values())) for side in (ours, reference, errors))
    squares = _by_layer(reference)
    with np.errstate(all="ignore"):  # A zero or infinite gradient gives NaN, which fails.
        cosine = 1 - (error**2 - (norm - expected) ** 2) / (2 * norm * expected)
        ratio = norm / expected
        layers = {
            layer: np.sqrt(square) / max(np.sqrt(squares[layer]), MIN_NORM_FRACTION * expected)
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
    """Sum the weights' values by layer: a numbered block, or a module outside the blocks."""
    layers: defaultdict[str, float] = defaultdict(float)
    for name, value in values.items():
        block = _BLOCK.match(name)
        layers[block[0] if block else name.rpartition(".")[0] or name] += value
    return layers
