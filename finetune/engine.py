"""The three things that a run does with its model: backward, update and evaluate."""

import math
from collections.abc import Sequence

import torch
from accelerate import Accelerator
from torch import Tensor

from finetune.batch import Batch, BatchShape, Row, count_trained, micro_batches
from finetune.config.schema import TrainConfig
from finetune.kernels.cross_entropy import Scores
from finetune.model import Family
from finetune.optim import make_adamw, set_learning_rate

FP16_FIRST_SCALE = 1024.0


class Engine:
    """Weights, gradients and moments are fp32. `dtype` is that of the matmuls."""

    def __init__(
        self,
        model: Family,
        shape: BatchShape,
        dtype: torch.dtype,
        config: TrainConfig,
        accelerator: Accelerator,
    ) -> None:
        self.model = model
        self.shape = shape
        self.dtype = dtype
        self.accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.optimizer = make_adamw(model, config)
        self.max_grad_norm = config.max_grad_norm or math.inf
        self.scaler = torch.amp.GradScaler(
            self.device.type, FP16_FIRST_SCALE, enabled=dtype == torch.float16
        )

    def backward(self, rows: Sequence[Row], shrink: float = 1.0) -> Tensor:
        """The mean loss of `rows`. Its gradient, times the loss scale, is added to the weights'.

        Each micro-batch's summed loss is divided by the trained tokens of all rows, so the split
        into micro-batches does not matter. `shrink` divides the gradient further.
        """
        trained_tokens = count_trained(rows)
        total = torch.zeros((), device=self.device)
        for batch in micro_batches(rows, self.shape, self.device):
            loss = self._score(batch).loss / trained_tokens
            self.accelerator.backward(self.scaler.scale(loss / shrink))
            total += loss.detach()
        return total

    def update(self, rate: float, loss: Tensor) -> tuple[float, bool]:
        """Clip and step, unless the loss or a gradient is not finite.

        Returns the gradient's norm before clipping, and whether the step was taken.
        """
        self.scaler.unscale_(self.optimizer)
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), self.max_grad_norm).item()
        finite = math.isfinite(norm) and math.isfinite(loss.item())
        if finite:
            set_learning_rate(self.optimizer, rate)
            self.scaler.step(self.optimizer)
        self.scaler.update()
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
            loss, correct = self._score(batch)
            assert correct is not None
            totals += torch.stack([loss.double(), correct.double()])
        self.model.train()
        loss, accuracy = totals / count_trained(rows)
        return {
            "eval/loss": loss.item(),
            "eval/perplexity": loss.exp().item(),
            "eval/accuracy": accuracy.item(),
        }

    def _score(self, batch: Batch) -> Scores:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(batch)
