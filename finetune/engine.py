"""What a run does with its model: differentiate, update and evaluate."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.batch import Batch, BatchShape, Row, count_trained, micro_batches
from finetune.config import Config
from finetune.distributed import Placement, local
from finetune.emulation import emulate_if_missing
from finetune.loss_scale import LossScale
from finetune.model import Family
from finetune.optim import make_adamw, set_learning_rate

CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_


class Step(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    taken: bool


class Engine:
    """`weights` are those that are trained. A gradient has its weight's dtype.

    Every process is given all rows, works on its share, and gets the result for all.
    """

    def __init__(self, model: Family, config: Config, placement: Placement) -> None:
        self.model = model
        self.placement = placement
        self.group = placement.group
        self.device = placement.device
        self.weights: dict[str, Tensor] = {
            name: w for name, w in model.model.named_parameters() if w.requires_grad
        }
        self._wrapped = placement.wrap(model)
        self.optimizer = make_adamw(model, config)
        self.max_grad_norm = config.train.max_grad_norm or math.inf
        self.loss_scale = LossScale()
        self.last_scale = 0.0  # that of the last backward; 0 if it had no fp16

    @property
    def shape(self) -> BatchShape:
        return self.model.recipe.backend.problem.shape

    def gradients(self) -> dict[str, Tensor]:
        """By the stock model's names."""
        return {name: w.grad for name, w in self.weights.items() if w.grad is not None}

    def step(self, rows: Sequence[Row], rate: float) -> Step:
        """Differentiate, clip and update, unless the loss or a gradient is not finite."""
        loss, norm, gain = self._scaled_backward(rows)
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite:
            # One pass over the gradients both unscales and clips them.
            self._multiply_gradients(min(1.0, self.max_grad_norm / (norm + CLIP_EPS)) / gain)
            set_learning_rate(self.optimizer, rate)
            self.optimizer.step()
            if self.last_scale:
                self.loss_scale.accept(self.last_scale)
        self.zero_grad()
        return Step(loss, norm, taken=finite)

    def backward(self, rows: Sequence[Row]) -> float:
        """The mean loss of `rows`. The gradients must be zero, and become this loss's."""
        loss, _, gain = self._scaled_backward(rows)
        self._multiply_gradients(1 / gain)
        return loss

    def accumulate(self, rows: Sequence[Row], gain: float) -> Tensor:
        """The mean loss of `rows`. Its gradient, times `gain`, is added to the weights'.

        Each micro-batch's summed loss is divided by the trained tokens of all rows, so the split
        into micro-batches and processes does not matter.
        """
        trained_tokens = count_trained(rows)
        total = torch.zeros((), device=self.device)
        for batch, last in self._micro_batches(rows):
            with self._matmuls(), self.placement.accumulating(self._wrapped, last):
                loss = self._wrapped(batch).loss / trained_tokens
                (loss * (gain * self.group.size)).backward()  # the processes' are averaged
            total += loss.detach()
        return self.placement.sum(total)

    def gain(self, rows: Sequence[Row]) -> float:
        """The factor on the mean loss of `rows` that amounts to the last backward's loss scale."""
        return self.last_scale * count_trained(rows) / self.group.size or 1.0

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[Batch, bool]]:
        return micro_batches(rows, self.shape, self.device, self.group.rank, self.group.size)

    def _matmuls(self) -> AbstractContextManager[Any]:
        recipe = self.model.recipe
        return nullcontext() if recipe.compiled else emulate_if_missing(recipe.dtype, self.device)

    def _scaled_backward(self, rows: Sequence[Row]) -> tuple[float, float, float]:
        """The loss, its gradient's norm, and the gain that the weights' gradients carry."""
        recipe = self.model.recipe
        has_fp16 = torch.float16 in (recipe.dtype, recipe.backend.problem.dtype)
        for attempt, scale in enumerate(self.loss_scale.attempts() if has_fp16 else [0.0]):
            if attempt:
                self.zero_grad()
            self.last_scale = scale
            gain = self.gain(rows)
            loss = self.accumulate(rows, gain)
            norm = self._gradient_norm() / gain
            if math.isfinite(norm) or not loss.isfinite():  # no scale mends the forward pass
                break
        return loss.item(), norm, gain

    def _gradient_norm(self) -> float:
        norms: list[Tensor] = []
        for grads in self._gradients_by_dtype():
            norms += torch._foreach_norm(grads, dtype=torch.float32)
        own = torch.linalg.vector_norm(torch.stack(norms))
        return math.sqrt(self.placement.whole(own.double().square()).item())

    def _multiply_gradients(self, factor: float) -> None:
        if factor != 1:
            for grads in self._gradients_by_dtype():
                torch._foreach_mul_(grads, factor)

    def _gradients_by_dtype(self) -> Iterable[list[Tensor]]:
        """One kernel serves a list only if it has one dtype."""
        lists: dict[torch.dtype, list[Tensor]] = {}
        for grad in self.gradients().values():
            lists.setdefault(grad.dtype, []).append(local(grad))
        return lists.values()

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
            for batch, _ in self._micro_batches(rows):
                if must_stop():
                    return {}
                with self._matmuls():
                    loss, correct = self.model(batch)
                assert correct is not None
                totals += torch.stack([loss.double(), correct.double()])
        finally:
            self.model.train()
        loss, accuracy = self.placement.sum(totals) / count_trained(rows)
        return {
            "eval/loss": loss.item(),
            "eval/perplexity": loss.exp().item(),
            "eval/accuracy": accuracy.item(),
        }
