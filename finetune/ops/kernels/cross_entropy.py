"""Cross entropy over a large vocabulary, a chunk of tokens at a time.

Only one chunk's logits exist at once, and only for tokens that are trained. When training, each
chunk's gradients are formed as soon as its logits are, so nothing is kept or computed twice.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.data.batch import IGNORE_INDEX, TILE
from finetune.ops.kernels.matmul import add_product
from finetune.utils.device import has_triton

# Logits a chunk. A GPU needs large matmuls to be busy; a CPU is faster within its caches. The plain
# code has several fp32 copies of a chunk, and the kernel none.
KERNEL_CHUNK = 2**28
GPU_CHUNK = 2**26
CPU_CHUNK = 2**22
ALIGNED_ROWS = 64  # a GPU multiplies by a head of another size more slowly


class TokenRows(NamedTuple):
    """Trained rows that replace some rows of a frozen matrix."""

    ids: Tensor  # [tokens]
    values: Tensor  # [tokens, width]


class LossOutput(NamedTuple):
    loss: Tensor  # summed over the trained tokens
    correct: Tensor | None = None  # trained tokens that were the top guess; without gradients only


def score_chunk(logits: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
    """The summed loss of [tokens, vocabulary]. If asked, its gradient takes their place."""
    targets = targets.unsqueeze(1)
    trained = targets != IGNORE_INDEX
    log_probs = logits.float().log_softmax(-1)
    loss = -(log_probs.gather(1, targets.clamp(min=0)) * trained).sum()
    if differentiate:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        logits.copy_(log_probs.exp_().add_(is_target, alpha=-1).mul_(trained))
    return loss


def chunk_tokens(tokens: int, vocabulary: int, budget: int) -> int:
    """Never all of them, and where that leaves a choice, whole tiles."""
    most = max(min(budget // vocabulary, math.ceil(tokens / 2)), 1)
    return most // TILE * TILE or most


def _scorer(device: torch.device) -> tuple[Callable[[Tensor, Tensor, bool], Tensor], int]:
    """With the logits that it takes at once."""
    if has_triton(device):
        from finetune.ops.kernels import cross_entropy_triton

        return cross_entropy_triton.score_chunk, KERNEL_CHUNK
    return score_chunk, GPU_CHUNK if device.type == "cuda" else CPU_CHUNK


def _centred(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The head in `dtype`. Its mean row shifts all of a token's logits alike, and wastes bits."""
    if dtype == torch.float32:
        return weight.float()
    return torch.sub(weight, weight.mean(0), out=torch.empty_like(weight, dtype=dtype))


def _operands(
    weight: Tensor, bias: Tensor | None, rows: TokenRows | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Return the head's matrix in `dtype`, with `rows` in their places, and its bias.

    New tokens leave an adapter's vocabulary at an odd size. The copy is padded to an aligned one,
    with rows whose bias gives them no probability.
    """
    if rows is None:
        return _centred(weight, dtype), bias
    vocabulary, padding = len(weight), -len(weight) % ALIGNED_ROWS
    head = weight.new_empty((vocabulary + padding, weight.shape[1]), dtype=dtype)
    head[vocabulary:] = 0
    if dtype == torch.float32:
        head[:vocabulary], head[rows.ids] = weight, rows.values
    else:
        mean = weight.mean(0)  # see `_centred`
        torch.sub(weight, mean, out=head[:vocabulary])
        head[rows.ids] = (rows.values - mean).to(dtype)
    if padding:
        bias = head.new_zeros(vocabulary) if bias is None else bias
        bias = torch.nn.functional.pad(bias, (0, padding), value=-math.inf)
    return head, bias


def _chunks(
    hidden: Tensor, head: Tensor, bias: Tensor | None, scored: Tensor, budget: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each chunk's indices, states and logits. The logits take the same room in every batch."""
    size = chunk_tokens(len(hidden), len(head), budget)
    room = head.new_empty(size, len(head))
    for start in range(0, len(scored), size):
        index = scored[start : start + size]
        states, logits = hidden.index_select(0, index).to(head.dtype), room[: len(index)]
        if bias is not None:
            torch.addmm(bias.to(head.dtype), states, head.T, out=logits)
        elif head.is_cuda:
            torch.mm(states, head.T, out=logits)
        else:
            logits.copy_(states @ head.T)  # the form that a CPU's bf16 is emulated in
        yield index, states, logits


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_values: Tensor | None,
        rows: TokenRows | None,
        targets: Tensor,
        scored: Tensor,
        settings: "HeadLoss",
    ) -> Tensor:
        """`row_values` is `rows.values` again, as autograd does not look inside a tuple."""
        head, shift = _operands(weight, bias, rows, settings.dtype)
        score, budget = _scorer(hidden.device)
        loss = hidden.new_zeros((), dtype=torch.float32)
        parts = hidden, weight, bias, row_values
        hidden_grad, weight_grad, bias_grad, rows_grad = (
            torch.zeros_like(part, dtype=torch.float32) if part is not None and needed else None
            for part, needed in zip(parts, ctx.needs_input_grad, strict=False)
        )
        for index, states, logits in _chunks(hidden, head, shift, scored, budget):
            loss += score(logits, targets[index], True)
            if hidden_grad is not None:
                states_grad = torch.zeros_like(states, dtype=torch.float32)
                add_product(states_grad, logits, head)
                hidden_grad.index_copy_(0, index, states_grad)
            if weight_grad is not None:
                add_product(weight_grad, logits.T, states)
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)
            if rows is not None and rows_grad is not None:
                add_product(rows_grad, logits[:, rows.ids].T, states)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad, rows_grad)
        ctx.total = weight.grad if settings.in_place and weight.requires_grad else None
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        parts = list(ctx.saved_tensors)
        if ctx.total is not None:
            ctx.total.addcmul_(parts[1], grads[0])
            parts[1] = None
        # In place, to spare a copy of the head. A second backward fails autograd's own check.
        scaled = [None if part is None else part.mul_(grads[0]) for part in parts]
        return *scaled, None, None, None, None


@dataclass(frozen=True)
class HeadLoss:
    """The output head and the loss as one operation."""

    dtype: torch.dtype  # of its matmuls
    in_place: bool = False  # add to the gradient that the head has, past any hooks

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scored: Tensor,
        rows: TokenRows | None = None,
    ) -> LossOutput:
        """hidden: [tokens, width]. weight: [vocabulary, width]. targets: [tokens].
        scored: distinct indices of tokens, with all that have a target among them.
        rows: only for a frozen weight and bias.
        """
        if torch.is_grad_enabled():
            parts = hidden, weight, bias, rows.values if rows else None
            return LossOutput(_HeadFunction.apply(*parts, rows, targets, scored, self))
        head, bias = _operands(weight, bias, rows, self.dtype)
        score, budget = _scorer(hidden.device)
        loss, correct = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        for index, _, logits in _chunks(hidden, head, bias, scored, budget):
            loss += score(logits, targets[index], False)
            correct += (logits.argmax(-1) == targets[index]).sum()
        return LossOutput(loss, correct)


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits.float(), targets, ignore_index=IGNORE_INDEX, reduction="sum"
    )


def logits_loss(logits: Tensor, targets: Tensor) -> LossOutput:
    """For a model that makes its own logits, [tokens, vocabulary]: upcast a chunk at a time."""
    size = chunk_tokens(len(logits), logits.shape[1], GPU_CHUNK if logits.is_cuda else CPU_CHUNK)
    parts = zip(logits.split(size), targets.split(size), strict=True)
    if torch.is_grad_enabled():
        losses = [checkpoint(_loss, *part, use_reentrant=False) for part in parts]
        return LossOutput(torch.stack(losses).sum())
    loss = torch.stack([_loss(*part) for part in parts]).sum()
    return LossOutput(loss, (logits.argmax(-1) == targets).sum())
