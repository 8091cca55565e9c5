"""The lm_head and the KL divergence from a teacher, fused, for one chunk of tokens at a time.

A token's loss is temperature^2 * KL(teacher || student), with both models' logits divided by the
temperature. The logits are fp32, since the gradient is a difference of two similar distributions.

The two vocabularies may be padded to different sizes. The teacher's softmax leaves out the ids that
the student lacks, and gives no probability to those that only the student has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.ops.kernels.cross_entropy import (
    CPU_CHUNK,
    GPU_CHUNK,
    NO_TRANSFORM,
    LMHeadLoss,
    LogitTransform,
    TokenRows,
    chunk_tokens,
    kernel_chunk,
    normalized,
    prepare_lm_head,
    scaled_gradients,
)
from finetune.ops.kernels.matmul import add_product, fp32_product
from finetune.ops.kernels.rows import copy_rows
from finetune.utils.device import has_triton

# A chunk has this many times fewer logits than the cross-entropy's, as each takes 10 bytes, not 2.
CHUNK_DIVISOR = 4


class TeacherLogits(NamedTuple):
    """A teacher's logits for a micro-batch's scored tokens, which exist only a chunk at a time."""

    states: Tensor  # [num_scored, hidden_size], or without a `weight`, the logits themselves
    weight: Tensor | None = None  # [vocab_size, hidden_size]
    bias: Tensor | None = None
    transform: LogitTransform = NO_TRANSFORM

    def chunk(self, part: slice) -> Tensor:
        """Return the fp32 logits, before `transform`, of a slice of the scored tokens."""
        if self.weight is None:
            return self.states[part].float()
        return _project(self.states[part], self.weight, self.bias)


def _project(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = fp32_product(states, weight.T)
    return logits if bias is None else logits.add_(bias)


def score_chunk(
    logits: Tensor,
    teacher_logits: Tensor,
    grad: Tensor | None,
    transforms: tuple[LogitTransform, LogitTransform],
    temperature: float,
) -> Tensor:
    """Return each token's loss, and write its gradient for `logits` to `grad` if that is given.

    Both logits are fp32 [tokens, vocab_size], and the teacher's vocabulary is no larger than the
    student's. `transforms` has the student's first.
    """
    transform, size = transforms[0], teacher_logits.shape[1]
    scores = transform(logits)
    log_q = (scores / temperature).log_softmax(-1)
    log_p = (transforms[1](teacher_logits) / temperature).log_softmax(-1)
    p = log_p.exp()
    losses = temperature**2 * (p * (log_p - log_q[:, :size])).sum(-1)
    if grad is not None:
        difference = log_q.exp_()
        difference[:, :size] -= p
        if transform.softcap is not None:
            difference *= 1 - (scores / transform.softcap).square_()
        grad.copy_(difference.mul_(temperature * transform.scale))
    return losses


def _scorer(device: torch.device) -> Callable[..., Tensor]:
    """Return the device's `score_chunk` function."""
    if has_triton(device):
        from finetune.ops.kernels import divergence_triton

        return divergence_triton.score_chunk
    return score_chunk


def kernel_chunk_tokens(tokens: int, vocab_size: int, trained_weights: int) -> int:
    """Return the tokens in a chunk on Triton, for an lm_head with `trained_weights`."""
    return chunk_tokens(tokens, vocab_size, kernel_chunk(trained_weights) // CHUNK_DIVISOR)


def _plain_chunk_tokens(tokens: int, vocab_size: int, device: torch.device) -> int:
    max_logits = GPU_CHUNK // CHUNK_DIVISOR if device.type == "cuda" else CPU_CHUNK
    return chunk_tokens(tokens, vocab_size, max_logits)


@dataclass(frozen=True)
class LMHeadDivergence:
    """The student's lm_head and the distillation loss of one micro-batch, as one operation."""

    head: LMHeadLoss  # has the student's dtype and logit transform
    teacher: TeacherLogits
    temperature: float
    scored: Tensor  # [num_scored] distinct token indices, which include every token that counts
    counts: Tensor  # [tokens]: how many times each token's loss counts

    def __call__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: TokenRows | None = None
    ) -> Tensor:
        """Return the summed loss. The arguments are those of `LMHeadLoss`."""
        if torch.is_grad_enabled():
            values = rows.values if rows else None
            return _SummedDivergence.apply(self, rows, hidden, weight, bias, values)
        return self.loss_and_gradients(hidden, weight, bias, rows, [False] * 4)[0]

    def loss_and_gradients(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: TokenRows | None,
        needed: Sequence[bool],
    ) -> tuple[Tensor, list[Tensor | None], Tensor]:
        """Return the loss, the `needed` fp32 gradients, and a factor that those still lack."""
        lm_head, lm_bias = prepare_lm_head(weight, bias, rows, self.head)
        operands = hidden, weight, bias, rows.values if rows else None
        hidden_grad, weight_grad, bias_grad, rows_grad = grads = [
            torch.zeros_like(x, dtype=torch.float32) if x is not None and is_needed else None
            for x, is_needed in zip(operands, needed, strict=True)
        ]
        size = _plain_chunk_tokens(len(hidden), len(lm_head), hidden.device)
        if has_triton(hidden.device):
            trained_weights = lm_head.numel() * (weight_grad is not None)
            size = kernel_chunk_tokens(len(hidden), len(lm_head), trained_weights)
        # Rows that only pad the lm_head's copy get no logits in the softmax, and no gradient.
        vocab_size, transforms = len(weight), (self.head.transform, self.teacher.transform)
        states_buffer = lm_head.new_empty(size, lm_head.shape[1])
        grad_buffer = lm_head.new_zeros(size * any(needed), len(lm_head))
        score, (weights, largest) = _scorer(hidden.device), normalized(self.counts)
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(self.scored), size):
            index = self.scored[start : start + size]
            states = copy_rows(hidden, states_buffer[: len(index)], gather=index)
            grad, factors = grad_buffer[: len(index)], weights[index]
            losses = score(
                _project(states, lm_head, lm_bias)[:, :vocab_size],
                self.teacher.chunk(slice(start, start + size))[:, :vocab_size],
                grad[:, :vocab_size] if any(needed) else None,
                transforms,
                self.temperature,
            )
            total += (losses * self.counts[index]).sum()
            if weight_grad is not None or rows_grad is not None:
                copy_rows(hidden, states, gather=index, factors=factors)
            if hidden_grad is not None:
                copy_rows(fp32_product(grad, lm_head), hidden_grad, scatter=index, factors=factors)
            if weight_grad is not None:
                add_product(weight_grad, grad.T, states)
            if bias_grad is not None:
                add_product(bias_grad[None], factors[None].to(grad.dtype), grad)
            if rows is not None and rows_grad is not None:
                add_product(rows_grad, grad[:, rows.ids].T, states)
        return total, grads, largest


class _SummedDivergence(torch.autograd.Function):
    """Computes the gradients in the forward pass, and only scales them in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        divergence: LMHeadDivergence,
        rows: TokenRows | None,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        _row_values: Tensor | None,
    ) -> Tensor:
        loss, grads, ctx.largest = divergence.loss_and_gradients(
            hidden, weight, bias, rows, ctx.needs_input_grad[2:]
        )
        ctx.save_for_backward(*grads)  # Once they are scaled, autograd refuses a second backward.
        ctx.weight, ctx.head = weight, divergence.head
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scale = grads[0] * ctx.largest
        return None, None, *scaled_gradients(ctx.saved_tensors, scale, ctx.weight, ctx.head)


def logits_divergence(
    logits: Tensor, teacher: TeacherLogits, temperature: float, scored: Tensor, counts: Tensor
) -> Tensor:
    """Sum the loss of whole [tokens, vocab_size] logits, upcasting chunk by chunk."""

    def summed_loss(chunk: Tensor, part: slice) -> Tensor:
        targets = teacher.chunk(part)[:, : chunk.shape[1]]
        transforms = NO_TRANSFORM, teacher.transform
        losses = score_chunk(chunk.float(), targets, None, transforms, temperature)
        return (losses * counts[scored[part]]).sum()

    size, losses = _plain_chunk_tokens(len(logits), logits.shape[1], logits.device), []
    for number, chunk in enumerate(logits[scored].split(size)):
        part = slice(number * size, (number + 1) * size)
        losses.append(
            checkpoint(summed_loss, chunk, part, use_reentrant=False, preserve_rng_state=False)
        )
    return torch.stack(losses).sum()
