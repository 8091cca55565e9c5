"""The reference of the distillation loss, from two stock models and none of our kernels."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import kl_div
from transformers import PreTrainedModel

from finetune.data.batch import IGNORE_INDEX, Example
from finetune.memory import reference as sizes
from finetune.parity.chunked import stock_logits
from finetune.parity.loss import LazyLogits
from finetune.parity.recompute import WHOLE, Chunk, even_slices, fill_in_chunks


def stock_distillation_loss(
    teacher: PreTrainedModel,
    temperature: float,
    example: Example,
    student: PreTrainedModel,
    device: torch.device,
) -> Tensor:
    """Return the mean loss of the example's trained tokens, plus any load-balancing loss.

    Both models must be those of a `Reference`.
    """
    ids, labels = (torch.tensor(part, dtype=torch.long, device=device) for part in example[:2])
    with torch.no_grad():
        targets, _ = stock_logits(teacher, ids)
    logits, aux_loss = stock_logits(student, ids)
    vocab_size = student.config.get_text_config().vocab_size
    chunks = []
    for tile in even_slices(len(ids), sizes.MIN_CHUNK_ELEMENTS // vocab_size):
        cut = slice(None), tile
        run = partial(_token_losses, logits, targets, tile, temperature)
        chunks.append(Chunk(run, [cut, *[WHOLE] * len(logits.weights)], cut))
    losses = torch.empty(1, len(ids), device=device)
    losses = fill_in_chunks(losses, chunks, [logits.inputs, *logits.weights])
    return losses[0, :-1][labels[1:] != IGNORE_INDEX].mean() + aux_loss


def _token_losses(
    student: LazyLogits, teacher: LazyLogits, tile: slice, temperature: float, *operands: Tensor
) -> Tensor:
    log_q = (student.project(*operands) / temperature).log_softmax(-1)
    with torch.no_grad():
        targets = teacher.project(teacher.inputs[:, tile], *teacher.weights)
        log_p = (targets[..., : log_q.shape[-1]] / temperature).log_softmax(-1)
        del targets
    terms = kl_div(log_q[..., : log_p.shape[-1]], log_p, reduction="none", log_target=True)
    return temperature**2 * terms.sum(-1)
