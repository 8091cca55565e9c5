"""One training step: forward and backward over the micro-batches, clipping, and the update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.artifacts.checkpoint.tensors import ModelState
from finetune.data.batch import Batch, BatchShape, Row, batch_buffer, micro_batches
from finetune.distributed import ParallelStrategy
from finetune.models import CausalLM
from finetune.objectives import Objective
from finetune.ops.kernels.cross_entropy import LossOutput
from finetune.ops.kernels.matmul import emulate_cpu_bf16
from finetune.optim.adamw import by_dtype, set_learning_rate, step_unless
from finetune.optim.loss_scale import LossScale

CLIP_EPS = 1e-6  # torch's clip_grad_norm_ uses the same.


class StepResult(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    taken: bool  # False if the update was skipped
    aux_loss: float | None = None  # the routers' load-balancing loss, which `loss` does not include


class StepRunner:
    """Trains and evaluates a model on rows, a micro-batch at a time.

    Every rank is given all rows, computes its share, and gets the result for all of them. The
    micro-batch's input buffer and the gradients, each in its weight's dtype, are allocated once and
    keep their addresses.
    """

    def __init__(
        self,
        model: CausalLM,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        strategy: ParallelStrategy,
        shape: BatchShape,
        max_grad_norm: float,
    ) -> None:
        self.model = model
        self.objective = objective
        self.optimizer = optimizer
        self.strategy = strategy
        self.group = strategy.group
        self.device = strategy.device
        self.max_grad_norm = max_grad_norm or math.inf
        self.weights: dict[str, Tensor] = {
            name: w for name, w in model.model.named_parameters() if w.requires_grad
        }
        self.state = ModelState(self.weights, optimizer, strategy)
        self.loss_scale = LossScale()
        self._last_scale = 0.0  # It is 0 if the last backward pass used no fp16.
        self._batch_buffer = batch_buffer(shape, self.device)
        self._aux_coefficient = model.routing.aux_loss_coefficient
        self._wrapped = strategy.wrap(model)

    @property
    def shape(self) -> BatchShape:
        return self.model.kernels.shape

    def step(self, rows: Sequence[Row], lr: float) -> StepResult:
        """Compute the gradient, clip it and update the weights, unless something is not finite.

        The device decides whether to skip, so the host synchronizes only once, at the end.
        """
        set_learning_rate(self.optimizer, lr)

        def update(loss: Tensor, norm: Tensor, grad_scale: float) -> None:
            clipping = ((norm + CLIP_EPS) / self.max_grad_norm).clamp(min=1)
            step_unless(~(loss + norm).isfinite(), self.optimizer, (grad_scale * clipping).float())
            self.zero_grad()

        loss, aux_loss, norm = self._scaled_backward(rows, update)
        taken = math.isfinite(loss + aux_loss + norm)
        if taken and self._last_scale:
            self.loss_scale.accept(self._last_scale)
        return StepResult(loss, norm, taken, aux_loss if self._aux_coefficient else None)

    def backward(self, rows: Sequence[Row]) -> float:
        """Return the loss of `rows`, and leave its unscaled gradient. Zero the gradients first.

        The loss includes any weighted load-balancing loss, as the transformers model's does.
        """
        loss, aux_loss, _ = self._scaled_backward(rows)
        if (grad_scale := self.grad_scale(rows)) != 1:
            for grads in by_dtype(self.gradients().values()):
                torch._foreach_div_(grads, grad_scale)
        return loss + self._aux_coefficient * aux_loss

    def accumulate(self, rows: Sequence[Row], grad_scale: float) -> Tensor:
        """Add `grad_scale` times the gradient. Return the loss and the load-balancing loss, [2]."""
        normalizer = self.objective.normalizer(rows)
        totals = torch.zeros(2, device=self.device)
        with self.model.weights_fixed():
            for batch, is_last in self._micro_batches(rows):
                with self._cpu_bf16(), self.strategy.accumulating(self._wrapped, is_last):
                    output = self._wrapped(batch, self.objective.loss)
                    loss = output.loss / normalizer
                    totals[0] += loss.detach()
                    if output.aux_loss is not None:
                        totals[1] += output.aux_loss.detach() / normalizer
                        loss = loss + self._aux_coefficient * output.aux_loss / normalizer
                    # DDP and FSDP average the ranks' gradients, and the step needs their sum.
                    (loss * (grad_scale * self.group.world_size)).backward()
        return self.strategy.all_reduce_sum(totals)

    @torch.no_grad()
    def evaluate(
        self, rows: Sequence[Row], must_stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        """Return the `eval/` metrics, or none if `must_stop` is true before some micro-batch."""
        self.model.eval()
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        try:
            with self.model.weights_fixed():
                for batch, _ in self._micro_batches(rows):
                    if must_stop():
                        return {}
                    with self._cpu_bf16():
                        loss, correct, _ = self.model(batch, self.objective.loss)
                    totals += torch.stack([loss.double(), correct.double()])
        finally:
            self.model.train()
        means = self.strategy.all_reduce_sum(totals) / self.objective.normalizer(rows)
        return self.objective.eval_metrics(LossOutput(*means))

    def gradients(self) -> dict[str, Tensor]:
        """Return the gradients under the transformers model's parameter names."""
        return {name: w.grad for name, w in self.weights.items() if w.grad is not None}

    def zero_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)

    def grad_scale(self, rows: Sequence[Row]) -> float:
        """Convert the last loss scale, which applies to the summed loss, to one for the mean."""
        return self._last_scale * self.objective.normalizer(rows) / self.group.world_size or 1.0

    def _scaled_backward(
        self, rows: Sequence[Row], then: Callable[[Tensor, Tensor, float], None] = lambda *_: None
    ) -> tuple[float, float, float]:
        """Return both losses and the gradient norm, and lower the loss scale if fp16 overflows.

        After each attempt, `then` gets the losses' sum and the norm as device tensors, and the
        gradients' scale.
        """
        kernels = self.model.kernels
        uses_fp16 = torch.float16 in (kernels.dtype, kernels.attention_dtype)
        for attempt, scale in enumerate(self.loss_scale.attempts() if uses_fp16 else [0.0]):
            if attempt:
                self.zero_grad()
            self._last_scale = scale
            grad_scale = self.grad_scale(rows)
            losses = self.accumulate(rows, grad_scale).double()
            grad_norm = self._grad_norm() / grad_scale
            then(losses.sum(), grad_norm, grad_scale)
            loss, aux_loss, norm = torch.cat([losses, grad_norm[None]]).tolist()
            # A lower scale cannot help if the forward pass itself overflowed.
            if math.isfinite(norm) or not math.isfinite(loss):
                break
        return loss, aux_loss, norm

    def _grad_norm(self) -> Tensor:
        norms: list[Tensor] = []
        for grads in by_dtype(self.gradients().values()):
            norms += torch._foreach_norm(grads, dtype=torch.float32)
        local_norm = torch.linalg.vector_norm(torch.stack(norms))
        return self.strategy.sum_over_shards(local_norm.double().square()).sqrt()

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[Batch, bool]]:
        group = self.group
        return micro_batches(rows, self.shape, self._batch_buffer, group.rank, group.world_size)

    def _cpu_bf16(self) -> AbstractContextManager[Any]:
        """Emulate bf16 matmuls on a CPU that lacks them. Compiled code cannot run under that."""
        kernels = self.model.kernels
        return nullcontext() if kernels.compiled else emulate_cpu_bf16(kernels.dtype, self.device)
