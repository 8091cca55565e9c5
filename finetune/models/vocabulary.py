"""Resize the embedding and the lm_head for new tokens, and set the model's EOS tokens."""

import logging
import math

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.ops.kernels.cross_entropy import VOCAB_MULTIPLE

log = logging.getLogger(__name__)

INIT_STD = 0.01  # the noise on a new embedding row, in standard deviations of the old rows


@torch.no_grad()
def add_tokens(
    model: PreTrainedModel, new: list[int], seed: int, multiple: int = VOCAB_MULTIPLE
) -> None:
    """Initialise the rows of the ids `new`, which follow the old tokens, near the mean row.

    With the lm_head's mean row a token gets the mean logit, so it takes almost no probability from
    the others, however large the logits' offset is. Unused padding rows are taken first, and are
    reset, since pretraining left them arbitrary. The embedding grows to a `multiple` of rows if it
    must, and never shrinks.
    """
    if not new:
        return
    num_old, size = new[0], len(model.get_input_embeddings().weight)
    to_init = list(new)
    if new[-1] >= size:
        new_size = math.ceil((new[-1] + 1) / multiple) * multiple
        resize_vocabulary(model, new_size)
        to_init = list(range(min(num_old, size), new_size))
        log.info("new tokens: the embedding grew from %d to %d rows", size, new_size)
    num_old = min(num_old, size)
    embedding, lm_head = model.get_input_embeddings().weight, model.get_output_embeddings()
    for weight in (lm_head.weight, getattr(lm_head, "bias", None), embedding):
        if weight is not None:
            weight[to_init] = weight[:num_old].mean(0)
    noise = torch.randn(len(new), embedding.shape[1], generator=torch.Generator().manual_seed(seed))
    embedding[new] += INIT_STD * embedding[:num_old].std(0) * noise


def resize_vocabulary(model: PreTrainedModel, vocab_size: int) -> None:
    """Resize the embedding and the lm_head. The caller must initialise their new rows.

    Any other table that grows, such as Gemma 4's per-layer one, gets its mean row. No adapter saves
    those rows, so they must come out the same each time.
    """
    if vocab_size == len(model.get_input_embeddings().weight):
        return
    old_bias = getattr(model.get_output_embeddings(), "bias", None)
    old_sizes = {
        path: len(module.weight)
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding) and module is not model.get_input_embeddings()
    }
    with torch.random.fork_rng([]):
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for path, size in old_sizes.items():
        if len(table := model.get_submodule(path).weight.data) > size:
            table[size:] = table[:size].mean(0)
    if old_bias is not None:  # transformers gives the new bias the matrix's dtype
        bias = model.get_output_embeddings().bias
        bias.data = bias.data.to(old_bias.dtype)
        bias.data[: len(old_bias)] = old_bias.data[:vocab_size]


def end_tokens(model: PreTrainedModel) -> list[int]:
    """Return the EOS token ids at which `generate` stops."""
    eos_ids = model.generation_config.eos_token_id
    return [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or ())


def add_eos_token_ids(model: PreTrainedModel, ids: list[int]) -> None:
    """Make `generate` stop at each token that training ends an answer with."""
    eos_ids = end_tokens(model)
    if missing := [token for token in dict.fromkeys(ids) if token not in eos_ids]:
        model.generation_config.eos_token_id = eos_ids + missing
