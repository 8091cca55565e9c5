"""The lm_head and cross-entropy fused, and computed for one chunk of tokens at a time.

Only one chunk's logits exist at once, and only for tokens that are trained. In training, a chunk's
gradients are computed right after its logits, so nothing is kept or computed twice. The tensors'
shapes are given in `LMHeadLoss.__call__`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.data.batch import IGNORE_INDEX, TILE
from finetune.ops.kernels.epilogues import fastest_library
from finetune.ops.kernels.matmul import TMA_ALIGNMENT, add_product, fp32_product
from finetune.ops.kernels.rows import copy_rows
from finetune.utils.device import has_triton, is_hopper

# The number of logits in a chunk. A GPU needs large matmuls to be busy, and a CPU is faster within
# its caches. The PyTorch code makes several fp32 copies of a chunk, and the Triton kernel none.
KERNEL_CHUNK = 2**28
GPU_CHUNK = 2**26
CPU_CHUNK = 2**22
# Every chunk reads and writes a trained lm_head's whole gradient. Larger chunks amortize that.
LOGITS_PER_TRAINED_WEIGHT = 4  # a chunk's logits for each weight of a trained lm_head
TRAINED_HEAD_CHUNK = 2**30  # the most logits in such a chunk
VOCAB_MULTIPLE = 64  # the lm_head's matmul is slower on a GPU at other vocabulary sizes
LARGE_HEAD = 3 * 2**27  # From this many weights, a frozen lm_head's centred copy is too large.


class TokenRows(NamedTuple):
    """Trainable rows that replace some rows of a frozen embedding or lm_head."""

    ids: Tensor  # [num_rows]
    values: Tensor  # [num_rows, hidden_size]


class LossOutput(NamedTuple):
    loss: Tensor  # summed over the trained tokens
    correct: Tensor | None = None  # how many targets were the top-1 prediction; only under no_grad


class LogitTransform(NamedTuple):
    """What a model does to its lm_head's output, bias included, before the softmax."""

    scale: float = 1.0  # positive
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """Return softcap * tanh(scale * logits / softcap), or scale * logits without a cap."""
        if self.softcap is not None:
            return self.softcap * torch.tanh(logits * (self.scale / self.softcap))
        return logits if self.scale == 1 else logits * self.scale


NO_TRANSFORM = LogitTransform()


def score_chunk(
    logits: Tensor, targets: Tensor, with_grad: bool, transform: LogitTransform = NO_TRANSFORM
) -> Tensor:
    """Return each token's loss for `logits`, [tokens, vocab_size], and `targets`, [tokens].

    If `with_grad` is set, the logits are overwritten with their gradient. A logit of -inf has no
    probability, even under a soft cap.
    """
    targets = targets.unsqueeze(1)
    trained = targets != IGNORE_INDEX
    scores = transform(logits.float())
    slope: Tensor | float = transform.scale
    if transform.softcap is not None:
        slope = (scores / transform.softcap).square_().neg_().add_(1).mul_(transform.scale)
        scores.masked_fill_(logits.isneginf(), -math.inf)
    log_probs = scores.log_softmax(-1)
    del scores
    losses = -(log_probs.gather(1, targets.clamp(min=0)) * trained).squeeze(1)
    if with_grad:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        grad = log_probs.exp_().add_(is_target, alpha=-1).mul_(trained)
        logits.copy_(grad if transform == NO_TRANSFORM else grad.mul_(slope))
    return losses


def chunk_tokens(tokens: int, vocab_size: int, max_logits: int) -> int:
    """Return the tokens per chunk: at most half of them, and a multiple of TILE if possible."""
    limit = max(min(max_logits // vocab_size, math.ceil(tokens / 2)), 1)
    return limit // TILE * TILE or limit


def kernel_chunk(trained_weights: int) -> int:
    """Return the most logits in a chunk on Triton, for an lm_head with `trained_weights`."""
    return max(KERNEL_CHUNK, min(LOGITS_PER_TRAINED_WEIGHT * trained_weights, TRAINED_HEAD_CHUNK))


def _scorer(device: torch.device) -> Callable[..., Tensor]:
    """Return the device's `score_chunk` function."""
    if has_triton(device):
        from finetune.ops.kernels import cross_entropy_triton

        return cross_entropy_triton.score_chunk
    return score_chunk


def _has_softmax_matmul(lm_head: Tensor, bias: Tensor | None, transform: LogitTransform) -> bool:
    is_plain = lm_head.dtype == torch.bfloat16 and bias is None and transform == NO_TRANSFORM
    is_aligned = lm_head.is_contiguous() and not any(n % TMA_ALIGNMENT for n in lm_head.shape)
    return is_plain and is_aligned and is_hopper(lm_head.device)


def _gains_from_centring(dtype: torch.dtype, transform: LogitTransform) -> bool:
    """Return True if the lm_head's mean row costs bits and does not affect the loss.

    That row shifts all of a token's logits alike, which softmax ignores and a soft cap does not.
    """
    return dtype != torch.float32 and transform.softcap is None


def copies_head(
    weight_params: int,
    weight_dtype: torch.dtype,
    trained: bool,
    dtype: torch.dtype,
    transform: LogitTransform,
) -> bool:
    """Return True if the loss makes a copy of the lm_head in `dtype`, to cast or to centre it.

    An lm_head with `TokenRows` is copied whatever this returns.
    """
    if weight_dtype != dtype:
        return True
    return _gains_from_centring(dtype, transform) and (trained or weight_params < LARGE_HEAD)


def prepare_lm_head(
    weight: Tensor, bias: Tensor | None, rows: TokenRows | None, settings: "LMHeadLoss"
) -> tuple[Tensor, Tensor | None]:
    """Return the lm_head's weight for the matmuls, with the trainable `rows` put in, and its bias.

    New tokens leave a LoRA model's vocabulary at an odd size, so the copy is padded to
    VOCAB_MULTIPLE with rows whose bias of -inf gives them no probability.
    """
    dtype, transform = settings.dtype, settings.transform
    centres = _gains_from_centring(dtype, transform)
    if rows is None:
        copies = copies_head(weight.numel(), weight.dtype, weight.requires_grad, dtype, transform)
        if not (centres and copies):
            return weight.to(dtype), bias
        centred = torch.empty_like(weight, dtype=dtype)
        return copy_rows(weight, centred, offset=weight.mean(0)), bias
    vocab_size, padding = len(weight), -len(weight) % VOCAB_MULTIPLE
    lm_head = weight.new_empty((vocab_size + padding, weight.shape[1]), dtype=dtype)
    lm_head[vocab_size:] = 0
    if centres:
        mean = weight.mean(0)
        copy_rows(weight, lm_head[:vocab_size], offset=mean)
        lm_head[rows.ids] = (rows.values - mean).to(dtype)
    else:
        lm_head[:vocab_size], lm_head[rows.ids] = weight, rows.values.to(dtype)
    if padding:
        bias = lm_head.new_zeros(vocab_size) if bias is None else bias
        bias = torch.nn.functional.pad(bias, (0, padding), value=-math.inf)
    return lm_head, bias


def _chunks(
    hidden: Tensor, lm_head: Tensor, scored: Tensor, trains_head: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each chunk's token indices, hidden states and unfilled logits, in reused buffers."""
    max_logits = GPU_CHUNK if lm_head.is_cuda else CPU_CHUNK
    if has_triton(lm_head.device):
        max_logits = kernel_chunk(lm_head.numel() * trains_head)
    chunk_size = chunk_tokens(len(hidden), len(lm_head), max_logits)
    states, logits = (lm_head.new_empty(chunk_size, size) for size in lm_head.shape[::-1])
    for start in range(0, len(scored), chunk_size):
        index = scored[start : start + chunk_size]
        yield index, copy_rows(hidden, states[: len(index)], gather=index), logits[: len(index)]


def _project(states: Tensor, lm_head: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    if bias is not None:
        torch.addmm(bias.to(lm_head.dtype), states, lm_head.T, out=logits)
    elif lm_head.is_cuda:
        torch.mm(states, lm_head.T, out=logits)
    else:
        logits.copy_(states @ lm_head.T)  # bf16 emulation does not cover `out=`


class _Operands(NamedTuple):
    """The arguments of `LMHeadLoss.__call__`. Autograd differentiates the first four."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    rows: TokenRows | None
    targets: Tensor
    scored: Tensor

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        return self.hidden, self.weight, self.bias, self.rows.values if self.rows else None


def _losses_and_gradients(
    operands: _Operands, settings: "LMHeadLoss", needed: Sequence[bool], weights: Tensor | None
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Return each chunk's losses, and the `needed` fp32 gradients of their sum.

    `weights`, [tokens], multiply the losses in that sum. They must lie in [-1, 1], as they are
    applied to hidden states that may be in fp16.
    """
    hidden, weight, bias, rows, targets, scored = operands
    lm_head, lm_bias = prepare_lm_head(weight, bias, rows, settings)
    score, transform, losses = _scorer(hidden.device), settings.transform, []
    hidden_grad, weight_grad, bias_grad, rows_grad = grads = [
        torch.zeros_like(x, dtype=torch.float32) if x is not None and is_needed else None
        for x, is_needed in zip(operands.differentiable, needed, strict=True)
    ]
    fuses_softmax = _has_softmax_matmul(lm_head, lm_bias, transform)
    for index, states, logits in _chunks(hidden, lm_head, scored, weight_grad is not None):
        # Both branches leave the logits' gradient in `logits`, but for a factor in each token's
        # row, which is applied to the hidden states and their gradient instead.
        factors = None if weights is None else weights[index]
        if fuses_softmax:
            from finetune.ops.kernels.softmax_matmul_triton import unnormalized_gradient

            chunk_losses, normalizers = unnormalized_gradient(
                states, lm_head, targets[index], logits, fastest_library()
            )
            factors = normalizers if factors is None else normalizers * factors
        else:
            _project(states, lm_head, lm_bias, logits)
            chunk_losses = score(logits, targets[index], any(needed), transform)
        losses.append(chunk_losses)
        if factors is not None and (weight_grad is not None or rows_grad is not None):
            copy_rows(hidden, states, gather=index, factors=factors)
        if hidden_grad is not None:
            copy_rows(fp32_product(logits, lm_head), hidden_grad, scatter=index, factors=factors)
        if weight_grad is not None:
            add_product(weight_grad, logits.T, states)
        if bias_grad is not None and factors is None:
            bias_grad += logits.sum(0, dtype=torch.float32)
        elif bias_grad is not None and factors is not None:
            add_product(bias_grad[None], factors[None].to(logits.dtype), logits)
        if rows is not None and rows_grad is not None:
            add_product(rows_grad, logits[:, rows.ids].T, states)
    return losses, grads


def normalized(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weights` in fp32, divided by their largest magnitude, and that magnitude."""
    weights = weights.float()
    largest = weights.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
    return weights / largest, largest


def scaled_gradients(
    grads: Sequence[Tensor | None], scale: Tensor, weight: Tensor, settings: "LMHeadLoss"
) -> list[Tensor | None]:
    """Scale the gradients in place, to avoid a copy of the lm_head, and return them."""
    grads = list(grads)
    if settings.in_place and weight.grad is not None and grads[1] is not None:
        weight.grad.addcmul_(grads[1], scale)
        grads[1] = None
    return [None if grad is None else grad.mul_(scale) for grad in grads]


class _SummedLoss(torch.autograd.Function):
    """Computes the summed loss, and already in the forward pass its gradients.

    The caller repeats `operands.differentiable` as the last arguments, so that autograd sees them.
    """

    @staticmethod
    def forward(
        ctx: Any, operands: _Operands, settings: "LMHeadLoss", counts: Tensor | None, *_: Any
    ) -> Tensor:
        weights, ctx.largest = (None, 1) if counts is None else normalized(counts)
        losses, grads = _losses_and_gradients(operands, settings, ctx.needs_input_grad[3:], weights)
        ctx.save_for_backward(*grads)  # Once they are scaled, autograd refuses a second backward.
        ctx.weight, ctx.settings = operands.weight, settings
        return _total(losses, operands.scored, counts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scale = grads[0] * ctx.largest
        return (
            None,
            None,
            None,
            *scaled_gradients(ctx.saved_tensors, scale, ctx.weight, ctx.settings),
        )


class _TokenLosses(torch.autograd.Function):
    """Returns each token's loss, whose weight in the objective only the backward pass knows.

    A hidden state's gradient is its token's alone, so it is computed ahead and scaled afterwards.
    A trained lm_head's gradient is a sum over tokens, for which the logits are computed again.
    """

    @staticmethod
    def forward(ctx: Any, operands: _Operands, settings: "LMHeadLoss", *_: Any) -> Tensor:
        ctx.recomputes = any(ctx.needs_input_grad[3:])
        needed = ctx.needs_input_grad[2] and not ctx.recomputes, False, False, False
        losses, grads = _losses_and_gradients(operands, settings, needed, None)
        ctx.save_for_backward(operands.hidden if ctx.recomputes else grads[0])
        ctx.operands, ctx.settings = (
            operands._replace(hidden=operands.hidden.new_empty(0)),
            settings,
        )
        return _scattered(losses, operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [saved] = ctx.saved_tensors
        if not ctx.recomputes:
            return None, None, saved.mul_(grads[0][:, None]), None, None, None
        operands, (weights, largest) = ctx.operands._replace(hidden=saved), normalized(grads[0])
        _, results = _losses_and_gradients(
            operands, ctx.settings, ctx.needs_input_grad[2:], weights
        )
        return None, None, *scaled_gradients(results, largest, operands.weight, ctx.settings)


def _total(by_chunk: Sequence[Tensor], scored: Tensor, counts: Tensor | None) -> Tensor:
    """Sum the chunks' values for the `scored` tokens, each `counts` times."""
    if counts is not None and by_chunk:
        return (torch.cat(list(by_chunk)) * counts[scored]).sum()
    return sum((chunk.sum() for chunk in by_chunk), scored.new_zeros((), dtype=torch.float32))


def _scattered(losses: Sequence[Tensor], operands: _Operands) -> Tensor:
    zeros = torch.zeros_like(operands.targets, dtype=torch.float32)
    return zeros.index_copy_(0, operands.scored, torch.cat([zeros[:0], *losses]))


@dataclass(frozen=True)
class LMHeadLoss:
    """The lm_head and the cross-entropy loss as one operation."""

    dtype: torch.dtype  # the matmuls run in this dtype
    in_place: bool = False  # add to the lm_head's existing `.grad`, bypassing gradient hooks
    transform: LogitTransform = NO_TRANSFORM

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scored: Tensor,
        rows: TokenRows | None = None,
        counts: Tensor | None = None,
    ) -> LossOutput:
        """Return the summed loss. `rows` may be given only with a frozen weight and bias.

        hidden: [tokens, hidden_size]. targets: [tokens].
        weight: [vocab_size, hidden_size]. bias: [vocab_size].
        scored: [num_scored] distinct token indices, which include every token that has a target.
        counts: [tokens], how many times each token's loss counts, or None for once.
        """
        if torch.is_grad_enabled():
            operands = _Operands(hidden, weight, bias, rows, targets, scored)
            return LossOutput(_SummedLoss.apply(operands, self, counts, *operands.differentiable))
        lm_head, bias = prepare_lm_head(weight, bias, rows, self)
        score, losses, correct = _scorer(hidden.device), [], []
        for index, states, logits in _chunks(hidden, lm_head, scored, trains_head=False):
            _project(states, lm_head, bias, logits)
            losses.append(score(logits, targets[index], False, self.transform))
            correct.append(logits.argmax(-1) == targets[index])
        return LossOutput(_total(losses, scored, counts), _total(correct, scored, counts))

    def token_losses(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scored: Tensor,
        rows: TokenRows | None = None,
    ) -> Tensor:
        """Return each token's loss, [tokens], from the same kernels with and without gradients."""
        operands = _Operands(hidden, weight, bias, rows, targets, scored)
        if torch.is_grad_enabled():
            return _TokenLosses.apply(operands, self, *operands.differentiable)
        return _scattered(_losses_and_gradients(operands, self, [False] * 4, None)[0], operands)
