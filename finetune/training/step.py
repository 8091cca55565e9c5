"""What a run does with its model: differentiate, update and evaluate."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.config import Config
from finetune.data.batch import Batch, BatchShape, Row, count_trained_tokens, micro_batches
from finetune.distributed import ParallelStrategy
from finetune.models import CausalLM
from finetune.ops.kernels.matmul import emulate_if_missing
from finetune.optim.adamw import by_dtype, make_adamw, set_learning_rate, step_unless
from finetune.optim.loss_scale import LossScale
from finetune.utils.device import peak_flops

CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_


class StepResult(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    taken: bool


class StepRunner:
    """`weights` are those that are trained. A gradient has its weight's dtype.

    Every process is given all rows, works on its share, and gets the result for all.
    """

    def __init__(self, model: CausalLM, config: Config, strategy: ParallelStrategy) -> None:
        self.model = model
        self.strategy = strategy
        self.group = strategy.group
        self.device = strategy.device
        self.weights: dict[str, Tensor] = {
            name: w for name, w in model.model.named_parameters() if w.requires_grad
        }
        self._wrapped = strategy.wrap(model)
        self.optimizer = make_adamw(model, config)
        self.max_grad_norm = config.train.max_grad_norm or math.inf
        self.loss_scale = LossScale()
        self.last_scale = 0.0  # that of the last backward; 0 if it had no fp16

    @property
    def shape(self) -> BatchShape:
        return self.model.kernels.backend.spec.shape

    @property
    def peak_flops(self) -> float | None:
        """Of all devices in half precision, if the run uses that and the rate is known."""
        each = peak_flops(self.device, self.model.kernels.dtype)
        return each and each * self.group.world_size

    def gradients(self) -> dict[str, Tensor]:
        """By the stock model's names."""
        return {name: w.grad for name, w in self.weights.items() if w.grad is not None}

    def step(self, rows: Sequence[Row], rate: float) -> StepResult:
        """Differentiate, clip and update, unless the loss or a gradient is not finite.

        The device decides that, so the host waits for it only once, when all is queued.
        """
        set_learning_rate(self.optimizer, rate)

        def update(loss: Tensor, norm: Tensor, grad_scale: float) -> None:
            clipping = ((norm + CLIP_EPS) / self.max_grad_norm).clamp(min=1)
            step_unless(~(loss + norm).isfinite(), self.optimizer, (grad_scale * clipping).float())
            self.zero_grad()

        loss, norm = self._scaled_backward(rows, update)
        taken = math.isfinite(loss + norm)
        if taken and self.last_scale:
            self.loss_scale.accept(self.last_scale)
        return StepResult(loss, norm, taken)

    def backward(self, rows: Sequence[Row]) -> float:
        """The mean loss of `rows`. The gradients must be zero, and become this loss's."""
        loss, _ = self._scaled_backward(rows)
        if (grad_scale := self.grad_scale(rows)) != 1:
            for grads in by_dtype(self.gradients().values()):
                torch._foreach_div_(grads, grad_scale)
        return loss

    def accumulate(self, rows: Sequence[Row], grad_scale: float) -> Tensor:
        """The mean loss of `rows`. Its gradient, times `grad_scale`, is added to the weights'.

        Each micro-batch's summed loss is divided by the trained tokens of all rows, so the split
        into micro-batches and processes does not matter.
        """
        trained_tokens = count_trained_tokens(rows)
        total = torch.zeros((), device=self.device)
        with self.model.weights_fixed():
            for batch, last in self._micro_batches(rows):
                with self._matmuls(), self.strategy.accumulating(self._wrapped, last):
                    loss = self._wrapped(batch).loss / trained_tokens
                    (
                        loss * (grad_scale * self.group.world_size)
                    ).backward()  # the processes' are averaged
                total += loss.detach()
        return self.strategy.sum(total)

    def grad_scale(self, rows: Sequence[Row]) -> float:
        """The factor on the mean loss of `rows` that amounts to the last backward's loss scale."""
        return self.last_scale * count_trained_tokens(rows) / self.group.world_size or 1.0

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[Batch, bool]]:
        return micro_batches(rows, self.shape, self.device, self.group.rank, self.group.world_size)

    def _matmuls(self) -> AbstractContextManager[Any]:
        kernels = self.model.kernels
        return nullcontext() if kernels.compiled else emulate_if_missing(kernels.dtype, self.device)

    def _scaled_backward(
        self, rows: Sequence[Row], then: Callable[[Tensor, Tensor, float], None] = lambda *_: None
    ) -> tuple[float, float]:
        """The loss and its gradient's norm. After each attempt, `then` gets both, still on the
        device, and the gain that the weights' gradients carry.
        """
        kernels = self.model.kernels
        has_fp16 = torch.float16 in (kernels.dtype, kernels.backend.spec.dtype)
        for attempt, scale in enumerate(self.loss_scale.attempts() if has_fp16 else [0.0]):
            if attempt:
                self.zero_grad()
            self.last_scale = scale
            grad_scale = self.grad_scale(rows)
            figures = self.accumulate(rows, grad_scale).double(), self._gradient_norm() / grad_scale
            then(*figures, grad_scale)
            loss, norm = torch.stack(figures).tolist()
            if math.isfinite(norm) or not math.isfinite(loss):  # no scale mends the forward pass
                break
        return loss, norm

    def _gradient_norm(self) -> Tensor:
        norms: list[Tensor] = []
        for grads in by_dtype(self.gradients().values()):
            norms += torch._foreach_norm(grads, dtype=torch.float32)
        own = torch.linalg.vector_norm(torch.stack(norms))
        return self.strategy.whole(own.double().square()).sqrt()

    def zero_grad(self) -> None:
        # The gradients stay allocated, so that every micro-batch uses memory alike.
        self.optimizer.zero_grad(set_to_none=False)

    @torch.no_grad()
    def evaluate(
        self, rows: Sequence[Row], must_stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        """Empty if `must_stop`, which is asked before each micro-batch, said so."""
        self.model.eval()
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        try:
            with self.model.weights_fixed():
                for batch, _ in self._micro_batches(rows):
                    if must_stop():
                        return {}
                    with self._matmuls():
                        loss, correct = self.model(batch)
                    assert correct is not None
                    totals += torch.stack([loss.double(), correct.double()])
        finally:
            self.model.train()
        loss, accuracy = self.strategy.sum(totals) / count_trained_tokens(rows)
        return {
            "eval/loss": loss.item(),
            "eval/perplexity": loss.exp().item(),
            "eval/accuracy": accuracy.item(),
        }
