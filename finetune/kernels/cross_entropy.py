"""Cross entropy over a large vocabulary, a chunk of tokens at a time.

Only one chunk's logits exist at once. When training, each chunk's gradients are formed as soon
as its logits are, so nothing is kept or computed twice.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.batch import IGNORED

# Logits a chunk. A GPU needs large matmuls to be busy; a CPU is faster within its caches.
COMPILED_CHUNK = 2**28
GPU_CHUNK = 2**26
CPU_CHUNK = 2**22


class Scores(NamedTuple):
    loss: Tensor  # summed over the trained tokens
    correct: Tensor | None = None  # trained tokens that were the top guess; without gradients only


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits.float(), targets, ignore_index=IGNORED, reduction="sum"
    )


def _loss_and_correct(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return _loss(logits, targets), (logits.argmax(-1) == targets).sum()


def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """logits: [tokens, vocabulary]. The gradient has their shape and dtype."""
    targets = targets.unsqueeze(1)
    trained = targets != IGNORED
    log_probs = logits.float().log_softmax(-1)
    loss = -(log_probs.gather(1, targets.clamp(min=0)) * trained).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return loss, log_probs.exp_().add_(is_target, alpha=-1).mul_(trained).to(logits.dtype)


def count_chunks(elements: int, budget: int) -> int:
    return max(2, math.ceil(elements / budget))


def _centred(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The head in `dtype`. Its mean row shifts all of a token's logits alike, and wastes bits."""
    if dtype == torch.float32:
        return weight.float()
    return torch.sub(weight, weight.mean(0), out=torch.empty_like(weight, dtype=dtype))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` is fp32 and the factors may be half precision."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        chunks: int,
        loss_and_gradient: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        head = _centred(weight, dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        trains_head = ctx.needs_input_grad[1]
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if trains_head else None
        parts = (whole.chunk(chunks) for whole in (hidden.to(dtype), targets, hidden_grad))
        for states, wanted, states_grad in zip(*parts, strict=True):
            chunk_loss, logits_grad = loss_and_gradient(states @ head.T, wanted)
            loss += chunk_loss
            _add_product(states_grad, logits_grad, head)
            if weight_grad is not None:
                _add_product(weight_grad, logits_grad.T, states)
            del logits_grad  # or it would outlive the making of the next chunk's
        ctx.save_for_backward(hidden_grad, weight_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # In place, to spare a copy of the head. A second backward fails autograd's own check.
        scaled = (None if grad is None else grad.mul_(grads[0]) for grad in ctx.saved_tensors)
        return *scaled, None, None, None, None


class HeadLoss:
    """The output head and the loss as one operation, with its matmuls in `dtype`."""

    def __init__(self, dtype: torch.dtype, compiled: bool) -> None:
        self.dtype = dtype
        self.compiled = compiled
        self._train: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = _loss_and_gradient
        self._score: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = _loss_and_correct
        if compiled:
            self._train = torch.compile(self._train, fullgraph=True, dynamic=False)
            self._score = torch.compile(self._score, fullgraph=True, dynamic=False)

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Scores:
        """hidden: [tokens, width]. weight: [vocabulary, width]. targets: [tokens]."""
        budget = COMPILED_CHUNK if self.compiled else GPU_CHUNK if hidden.is_cuda else CPU_CHUNK
        if not hidden.is_cuda and not self.compiled:  # where shapes are free to vary
            trained = targets != IGNORED
            hidden, targets = hidden[trained], targets[trained]
        chunks = count_chunks(len(hidden) * len(weight), budget)
        if torch.is_grad_enabled():
            return Scores(
                _HeadFunction.apply(hidden, weight, targets, self.dtype, chunks, self._train)
            )
        head = _centred(weight, self.dtype)
        parts = zip(hidden.to(self.dtype).chunk(chunks), targets.chunk(chunks), strict=True)
        return _total([self._score(states @ head.T, wanted) for states, wanted in parts])


def logits_loss(logits: Tensor, targets: Tensor) -> Scores:
    """For a model that makes its own logits, [tokens, vocabulary]: upcast a chunk at a time."""
    chunks = count_chunks(logits.numel(), GPU_CHUNK if logits.is_cuda else CPU_CHUNK)
    parts = zip(logits.chunk(chunks), targets.chunk(chunks), strict=True)
    if torch.is_grad_enabled():
        losses = [checkpoint(_loss, *part, use_reentrant=False) for part in parts]
        return Scores(torch.stack(losses).sum())
    return _total([_loss_and_correct(*part) for part in parts])


def _total(chunks: list[tuple[Tensor, Tensor]]) -> Scores:
    return Scores(*(torch.stack(column).sum() for column in zip(*chunks, strict=True)))
