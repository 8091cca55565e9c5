"""Train a few rows of a frozen embedding or LM head, as PEFT's `trainable_token_indices` does.

The layer gains an fp32 parameter whose rows replace those of its matrix. PEFT copies the whole
matrix on each call, and forms a gradient of that size. Here a forward hook corrects the layer's
output, which needs neither.

Find the tokens that a LoRA run needs and that its base model never learned.

A token that pretraining never saw keeps its initial row, or one that decayed to zero, and in the LM
head it gets the same updates as every other unseen token. So its row is nearly a copy of another
row, of the mean row or of zero. No adapter in the blocks can then raise its logit above theirs.
"""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from finetune.data.batch import IGNORE_INDEX, Example
from finetune.ops.kernels.cross_entropy import TokenRows
from finetune.utils.errors import InputError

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
        predicted[labels[labels != IGNORE_INDEX]] = True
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


PARAMETER = "token_rows"


@torch.no_grad()
def require_plain(layers: dict[str, Any]) -> None:
    """Refuse a layer that does more with its rows than PEFT would: look up, scale or multiply."""
    for path, layer in layers.items():
        if isinstance(layer, nn.Embedding):
            ids = torch.arange(len(layer.weight))[:8]
            expected = _scaled(layer, layer.weight[ids].float())
            is_plain = torch.allclose(layer(ids).float(), expected, rtol=0.02, atol=1e-6)
        else:
            is_plain = isinstance(layer, nn.Linear)
        if not is_plain:
            raise InputError(
                "lora.rank: the data has tokens that the model never learned, and single rows of "
                f"its {type(layer).__name__} cannot be trained. Add {path} to lora.also_train."
            )


def add_rows(layer: Any, ids: list[int], values: nn.Parameter) -> None:
    """Have `values` replace the rows `ids`, which are sorted, of an embedding or a linear layer."""
    layer.register_parameter(PARAMETER, values)
    layer.register_buffer("token_ids", torch.tensor(ids), persistent=False)
    hook = _correct_lookup if isinstance(layer, nn.Embedding) else _correct_logits
    layer.token_rows_hook = layer.register_forward_hook(hook)


def rows_of(layer: Any) -> TokenRows | None:
    return TokenRows(layer.token_ids, layer.token_rows) if hasattr(layer, PARAMETER) else None


def merge_rows(layer: Any) -> None:
    """Write the layer's trained rows, if it has any, into its matrix, leaving a stock layer."""
    if rows := rows_of(layer):
        layer.weight.data[rows.ids] = rows.values.data.to(layer.weight.dtype)
        layer.token_rows_hook.remove()
        del layer.token_rows, layer.token_ids, layer.token_rows_hook


def _correct_lookup(layer: Any, inputs: tuple[Tensor], looked_up: Tensor) -> Tensor:
    [input_ids], ids = inputs, layer.token_ids
    slots = torch.searchsorted(ids, input_ids.contiguous()).clamp(max=len(ids) - 1)
    own = _scaled(layer, embedding(slots, layer.token_rows))
    if layer.padding_idx is not None:  # a look-up gives the padding row no gradient
        own = torch.where((input_ids == layer.padding_idx)[..., None], own.detach(), own)
    return torch.where((ids[slots] == input_ids)[..., None], own, looked_up)


def _scaled(layer: nn.Module, rows: Tensor) -> Tensor:
    scale = getattr(layer, "embed_scale", None)  # Gemma's embedding has one, for example
    return rows if scale is None else rows * scale


def _correct_logits(layer: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    [hidden], ids = inputs, layer.token_ids
    own = linear(hidden, layer.token_rows, None if layer.bias is None else layer.bias[ids])
    return logits.index_copy(-1, ids, own.to(logits.dtype))
