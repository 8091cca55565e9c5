"""The three things that a run does with its model: backward, update and evaluate."""

import math
from collections.abc import Sequence

import torch
from accelerate import Accelerator
from torch import Tensor

from finetune.batch import BatchShape, Row, count_trained, micro_batches
from finetune.config.schema import TrainConfig
from finetune.loss_scale import LossScale
from finetune.model import Family
from finetune.optim import make_adamw, set_learning_rate


class Engine:
    """Weights, gradients and moments are fp32. The model's recipe sets all other precisions."""

    def __init__(self, model: Family, config: TrainConfig, accelerator: Accelerator) -> None:
        self.model = model
        self.accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.optimizer = make_adamw(model, config)
        self.max_grad_norm = config.max_grad_norm or math.inf
        self.loss_scale = LossScale()
        self.last_scale: float | None = None  # that of the last backward, if any was needed

    @property
    def shape(self) -> BatchShape:
        return self.model.recipe.backend.problem.shape

    def gradients(self) -> dict[str, Tensor]:
        """By the stock model's names."""
        weights = self.model.model.named_parameters()
        return {name: weight.grad for name, weight in weights if weight.grad is not None}

    def backward(self, rows: Sequence[Row]) -> Tensor:
        """The mean loss of `rows`. The gradients must be zero, and become this loss's."""
        recipe = self.model.recipe
        self.last_scale = None
        if torch.float16 not in (recipe.dtype, recipe.backend.problem.dtype):
            return self.accumulate(rows, 1.0)
        for attempt, scale in enumerate(self.loss_scale.attempts()):
            if attempt:
                self.zero_grad()
            self.last_scale = scale
            gain = scale * count_trained(rows)
            loss = self.accumulate(rows, gain)
            overflowed = torch.zeros((), device=self.device)
            torch._amp_foreach_non_finite_check_and_unscale_(
                list(self.gradients().values()), overflowed, torch.full_like(overflowed, 1 / gain)
            )
            if not overflowed or not loss.isfinite():  # no scale mends the forward pass
                break
        return loss

    def accumulate(self, rows: Sequence[Row], gain: float) -> Tensor:
        """The mean loss of `rows`. Its gradient, times `gain`, is added to the weights'.

        Each micro-batch's summed loss is divided by the trained tokens of all rows, so the split
        into micro-batches does not matter.
        """
        trained_tokens = count_trained(rows)
        total = torch.zeros((), device=self.device)
        for batch in micro_batches(rows, self.shape, self.device):
            loss = self.model(batch).loss / trained_tokens
            self.accelerator.backward(loss * gain)
            total += loss.detach()
        return total

    def update(self, rate: float, loss: Tensor) -> tuple[float, bool]:
        """Clip and step, unless the loss or a gradient is not finite.

        Returns the gradient's norm before clipping, and whether the step was taken.
        """
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), self.max_grad_norm).item()
        finite = math.isfinite(norm) and math.isfinite(loss.item())
        if finite:
            set_learning_rate(self.optimizer, rate)
            self.optimizer.step()
            if self.last_scale:
                self.loss_scale.accept(self.last_scale)
        self.zero_grad()
        return norm, finite

    def zero_grad(self) -> None:
        # The gradients stay allocated, so that every micro-batch uses memory alike.
        self.optimizer.zero_grad(set_to_none=False)

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Row]) -> dict[str, float]:
        self.model.eval()
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        for batch in micro_batches(rows, self.shape, self.device):
            loss, correct = self.model(batch)
            assert correct is not None
            totals += torch.stack([loss.double(), correct.double()])
        self.model.train()
        loss, accuracy = totals / count_trained(rows)
        return {
            "eval/loss": loss.item(),
            "eval/perplexity": loss.exp().item(),
            "eval/accuracy": accuracy.item(),
        }
