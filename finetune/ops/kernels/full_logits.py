"""Cross-entropy on logits that exist whole, upcast to fp32 only a chunk at a time."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.data.batch import IGNORE_INDEX
from finetune.ops.kernels.cross_entropy import CPU_CHUNK, GPU_CHUNK, LossOutput, chunk_tokens


def _losses(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits.float(), targets, ignore_index=IGNORE_INDEX, reduction=reduction
    )


def _by_chunk(logits: Tensor, targets: Tensor, reduction: str) -> list[Tensor]:
    size = chunk_tokens(len(logits), logits.shape[1], GPU_CHUNK if logits.is_cuda else CPU_CHUNK)
    chunks = zip(logits.split(size), targets.split(size), strict=True)
    if torch.is_grad_enabled():
        return [checkpoint(_losses, *chunk, reduction, use_reentrant=False) for chunk in chunks]
    return [_losses(*chunk, reduction) for chunk in chunks]


def logits_token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each token's loss for [tokens, vocab_size] logits, upcasting chunk by chunk."""
    return torch.cat(_by_chunk(logits, targets, "none"))


def logits_loss(logits: Tensor, targets: Tensor, counts: Tensor | None = None) -> LossOutput:
    """Sum the loss of [tokens, vocab_size] logits on [tokens] targets, each `counts` times."""
    if counts is None:
        loss = torch.stack(_by_chunk(logits, targets, "sum")).sum()
    else:
        loss = (logits_token_losses(logits, targets) * counts).sum()
    if torch.is_grad_enabled():
        return LossOutput(loss)
    is_correct = logits.argmax(-1) == targets
    return LossOutput(loss, (is_correct if counts is None else is_correct * counts).sum())
