"""The lm_head and cross-entropy fused, and computed for one chunk of tokens at a time.

Only one chunk's logits exist at once, and only for tokens that are trained. In training, a chunk's
gradients are computed right after its logits, so nothing is kept or computed twice. The tensors'
shapes are given in `LMHeadLoss.__call__`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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
    """Return the summed loss of `logits`, [tokens, vocab_size], against `targets`, [tokens].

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
    loss = -(log_probs.gather(1, targets.clamp(min=0)) * trained).sum()
    if with_grad:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        grad = log_probs.exp_().add_(is_target, alpha=-1).mul_(trained)
        logits.copy_(grad if transform == NO_TRANSFORM else grad.mul_(slope))
    return loss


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


def _prepare_lm_head(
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


class _FusedLinearCrossEntropy(torch.autograd.Function):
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
        settings: "LMHeadLoss",
    ) -> Tensor:
        """Compute the loss and gradients. `row_values` is `rows.values`, exposed to autograd."""
        lm_head, lm_bias = _prepare_lm_head(weight, bias, rows, settings)
        score, transform = _scorer(hidden.device), settings.transform
        loss = hidden.new_zeros((), dtype=torch.float32)
        inputs = hidden, weight, bias, row_values
        hidden_grad, weight_grad, bias_grad, rows_grad = (
            torch.zeros_like(x, dtype=torch.float32) if x is not None and needed else None
            for x, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        )
        fuses_softmax = _has_softmax_matmul(lm_head, lm_bias, transform)
        for index, states, logits in _chunks(hidden, lm_head, scored, weight_grad is not None):
            # Both branches leave the logits' gradient in `logits`. The first leaves each token's
            # row unnormalized, so its factor is applied to the hidden states and their gradient.
            if fuses_softmax:
                from finetune.ops.kernels.softmax_matmul_triton import unnormalized_gradient

                chunk_loss, factors = unnormalized_gradient(
                    states, lm_head, targets[index], logits, fastest_library()
                )
                if weight_grad is not None or rows_grad is not None:
                    copy_rows(hidden, states, gather=index, factors=factors)
            else:
                _project(states, lm_head, lm_bias, logits)
                chunk_loss, factors = score(logits, targets[index], True, transform), None
            loss += chunk_loss
            if hidden_grad is not None:
                copy_rows(
                    fp32_product(logits, lm_head), hidden_grad, scatter=index, factors=factors
                )
            if weight_grad is not None:
                add_product(weight_grad, logits.T, states)
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)
            if rows is not None and rows_grad is not None:
                add_product(rows_grad, logits[:, rows.ids].T, states)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad, rows_grad)
        ctx.accumulated_grad = weight.grad if settings.in_place and weight.requires_grad else None
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        if ctx.accumulated_grad is not None:
            ctx.accumulated_grad.addcmul_(saved[1], grads[0])
            saved[1] = None
        # Scale in place, to avoid a copy of the lm_head. Autograd then refuses a second backward.
        scaled = [None if grad is None else grad.mul_(grads[0]) for grad in saved]
        return *scaled, None, None, None, None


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
    ) -> LossOutput:
        """Return the summed loss. `rows` may be given only with a frozen weight and bias.

        hidden: [tokens, hidden_size]. targets: [tokens].
        weight: [vocab_size, hidden_size]. bias: [vocab_size].
        scored: [num_scored] distinct token indices, which include every token that has a target.
        """
        if torch.is_grad_enabled():
            inputs = hidden, weight, bias, rows.values if rows else None
            return LossOutput(_FusedLinearCrossEntropy.apply(*inputs, rows, targets, scored, self))
        lm_head, bias = _prepare_lm_head(weight, bias, rows, self)
        score = _scorer(hidden.device)
        loss, correct = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        for index, states, logits in _chunks(hidden, lm_head, scored, trains_head=False):
            _project(states, lm_head, bias, logits)
            loss += score(logits, targets[index], False, self.transform)
            correct += (logits.argmax(-1) == targets[index]).sum()
        return LossOutput(loss, correct)


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits.float(), targets, ignore_index=IGNORE_INDEX, reduction="sum"
    )


def logits_loss(logits: Tensor, targets: Tensor) -> LossOutput:
    """Sum the loss of [tokens, vocab_size] logits on [tokens] targets, upcasting chunk by chunk."""
    size = chunk_tokens(len(logits), logits.shape[1], GPU_CHUNK if logits.is_cuda else CPU_CHUNK)
    chunks = zip(logits.split(size), targets.split(size), strict=True)
    if torch.is_grad_enabled():
        losses = [checkpoint(_loss, *chunk, use_reentrant=False) for chunk in chunks]
        return LossOutput(torch.stack(losses).sum())
    loss = torch.stack([_loss(*chunk) for chunk in chunks]).sum()
    return LossOutput(loss, (logits.argmax(-1) == targets).sum())
