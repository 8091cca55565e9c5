"""Give a model the tokens that its tokenizer has gained."""

import logging
import math

import torch
from transformers import PreTrainedModel

log = logging.getLogger(__name__)

ROW_MULTIPLE = 64  # other sizes make the head's matmul slower
SPREAD = 0.01  # of a new input row around the mean, in standard deviations of the old rows


@torch.no_grad()
def add_tokens(
    model: PreTrainedModel, new: list[int], seed: int, multiple: int = ROW_MULTIPLE
) -> None:
    """Start the rows of `new`, which follow the old tokens, near the mean. Nothing shrinks.

    At the head's mean row a token's logit is the mean logit, so it takes almost no probability
    from the others, however large the logits' offset is. Unused rows that pad the embedding are
    taken first, and are set as well, since training left them arbitrary. An embedding that has
    to grow gets a `multiple` of rows.
    """
    if not new:
        return
    known, rows = new[0], len(model.get_input_embeddings().weight)
    fresh = list(new)
    if new[-1] >= rows:
        grown = math.ceil((new[-1] + 1) / multiple) * multiple
        resize_vocabulary(model, grown)
        fresh = list(range(min(known, rows), grown))
        log.info("new tokens: the embedding grew from %d to %d rows", rows, grown)
    known = min(known, rows)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    for weight in (head.weight, getattr(head, "bias", None), embedding):
        if weight is not None:
            weight[fresh] = weight[:known].mean(0)
    noise = torch.randn(len(new), embedding.shape[1], generator=torch.Generator().manual_seed(seed))
    embedding[new] += SPREAD * embedding[:known].std(0) * noise


def resize_vocabulary(model: PreTrainedModel, rows: int) -> None:
    """Give the embedding and the LM head this many rows. The caller must set any new ones."""
    if rows == len(model.get_input_embeddings().weight):
        return
    old_bias = getattr(model.get_output_embeddings(), "bias", None)
    with torch.random.fork_rng([]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    if old_bias is not None:  # transformers gives the new bias the matrix's dtype
        bias = model.get_output_embeddings().bias
        bias.data = bias.data.to(old_bias.dtype)
        bias.data[: len(old_bias)] = old_bias.data[:rows]


def end_tokens(model: PreTrainedModel) -> list[int]:
    """Those at which `generate` stops."""
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def add_end_tokens(model: PreTrainedModel, ids: list[int]) -> None:
    """Make `generate` stop at each token that training ends an answer with."""
    ends = end_tokens(model)
    if missing := [token for token in dict.fromkeys(ids) if token not in ends]:
        model.generation_config.eos_token_id = ends + missing
