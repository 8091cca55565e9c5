"""Find the tokens that a LoRA run needs and that its base model never learned.

A token that pretraining never saw keeps its initial row, or one that decayed to zero, and in the LM
head it gets the same updates as every other unseen token. So its row is nearly a copy of another
row, of the mean row or of zero. No adapter in the blocks can then raise its logit above theirs.
"""

from collections.abc import Iterable
from typing import Literal, TypedDict

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.data.batch import IGNORED, Example

# A row is untrained if its distance to the nearest other row is at most this share of the usual
# distance. docs/lora.md has the measurements. The limit for an input row is lower, as the blocks'
# norms can enlarge a small difference.
MAX_HEAD_DISTANCE, MAX_INPUT_DISTANCE = 0.1, 0.05
SAMPLED_ROWS = 32  # give the usual distance
CHUNK_ROWS = 4096  # are widened to fp32 at a time


class TrainedToken(TypedDict):
    """An entry of `token_rows` in a run's choices."""

    id: int
    token: str
    reason: Literal["new", "untrained"]


def tokens_to_train(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Iterable[Example],
    new: list[int],
) -> list[TrainedToken]:
    """Return the `new` tokens, and the untrained ones among the added tokens in `examples`.

    A row counts only where the examples use it. An instruction-tuned model may never have
    predicted the marker that opens a turn, and has no need to.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    read, predicted = np.zeros((2, max(len(embedding.weight), len(tokenizer))), bool)
    for input_ids, labels in examples:
        read[input_ids[:-1]] = True
        predicted[labels[labels != IGNORED]] = True
    added = sorted(i for i in tokenizer.added_tokens_decoder.keys() - set(new) if i < len(read))
    padding, known = getattr(embedding, "padding_idx", None), len(tokenizer) - len(new)
    untrained = set()
    for layer, used, limit in (
        (embedding, read, MAX_INPUT_DISTANCE),
        (head, predicted, MAX_HEAD_DISTANCE),
    ):
        if ids := [i for i in added if used[i]]:
            distances = relative_distances(layer.weight, ids, known, padding).tolist()
            untrained |= {i for i, found in zip(ids, distances, strict=True) if found <= limit}
    return [
        TrainedToken(
            id=i,
            token=tokenizer.convert_ids_to_tokens(i),
            reason="untrained" if i in untrained else "new",
        )
        for i in sorted({*untrained, *new})
    ]


@torch.no_grad()
def relative_distances(
    matrix: Tensor, ids: list[int], known: int, padding: int | None = None
) -> Tensor:
    """Return how far each of the rows `ids` is from the nearest other row, the mean row or zero.

    The unit is the median distance to the nearest row among the first `known` rows. The `padding`
    row is initialised to zero on purpose, so it is compared with other rows only.
    """
    sample = torch.linspace(0, min(known, len(matrix)) - 1, SAMPLED_ROWS).long()
    measured = torch.cat([torch.tensor(ids), sample])
    chunks = matrix.split(CHUNK_ROWS)
    # Centred, or an offset that all rows share would take the digits of their differences.
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(matrix)
    rows, nearest = matrix[measured].float() - mean, torch.full(measured.shape, torch.inf)
    for number, chunk in enumerate(chunks):
        distances = torch.cdist(rows, chunk.float() - mean)
        is_itself = measured[:, None] == number * CHUNK_ROWS + torch.arange(len(chunk))
        nearest = nearest.minimum(distances.masked_fill(is_itself, torch.inf).amin(1))
    usual = nearest[len(ids) :].median()
    to_blank = torch.minimum(rows.norm(dim=1), (rows + mean).norm(dim=1))
    if padding is not None:
        to_blank[measured == padding] = torch.inf
    return nearest.minimum(to_blank)[: len(ids)] / usual.clamp(min=torch.finfo().tiny)
