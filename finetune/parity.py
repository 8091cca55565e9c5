"""Compare the fast path with the reference: same weights, same rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.batch import Row
from finetune.config.schema import ParityConfig
from finetune.device import keep_random_state
from finetune.engine import Engine
from finetune.model.dropout import without_dropout
from finetune.reference import Reference

# In fp16 a few rows can overflow under a loss scale that suits a whole step.
SHRINKS = (1.0, 16.0, 256.0)


class Parity(NamedTuple):
    loss: float
    reference_loss: float
    loss_delta: float
    grad_cosine: float
    grad_norm_ratio: float

    def metrics(self) -> dict[str, float]:
        return {f"parity/{name}": value for name, value in self._asdict().items()}

    def faults(self, limits: ParityConfig) -> list[str]:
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
        }
        return [fault for fault, passed in tests.items() if not passed]


def check_parity(engine: Engine, reference: Reference, rows: Sequence[Row]) -> Parity:
    """Call between steps. Gradients are zero before and after, and nothing else is changed."""
    with keep_random_state(engine.device):
        loss, grads, scale = _fast_path(engine, rows)
        reference_loss, expected = reference.differentiate([e for row in rows for e in row])
    sums = torch.zeros(3, dtype=torch.float64, device=engine.device)
    for name in grads.keys() | expected.keys():
        ours = grads[name] if name in grads else torch.zeros_like(expected[name])
        theirs = expected[name] if name in expected else torch.zeros_like(ours)
        # sum() adds pairwise. On a CPU, norm() and dot() lose digits over a large matrix.
        sums += torch.stack(
            [(a * b).sum() for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))]
        )
    engine.zero_grad()
    product, (norm, expected_norm) = sums[0], sums[1:].sqrt()
    return Parity(
        loss=loss,
        reference_loss=reference_loss,
        loss_delta=loss - reference_loss,
        grad_cosine=(product / norm / expected_norm).clamp(-1, 1).item(),
        grad_norm_ratio=(norm / scale / expected_norm).item(),
    )


def _fast_path(engine: Engine, rows: Sequence[Row]) -> tuple[float, dict[str, Tensor], float]:
    """The loss, the gradients, and the factor that these are scaled by."""
    for shrink in SHRINKS:
        engine.zero_grad()
        with without_dropout(engine.model):
            loss = engine.backward(rows, shrink).item()
        weights = engine.model.model.named_parameters()
        grads = {name: weight.grad for name, weight in weights if weight.grad is not None}
        if (
            not engine.scaler.is_enabled()
            or torch.nn.utils.get_total_norm(grads.values()).isfinite()
        ):
            break
    return loss, grads, engine.scaler.get_scale() / shrink
