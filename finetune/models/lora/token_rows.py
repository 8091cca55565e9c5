"""Find the tokens that a LoRA run needs but its base model never learned, and train their rows.

A token that pretraining never saw keeps its initial row, or one that decayed to zero, and in the
lm_head it gets the same updates as every other unseen token. So its row is nearly a copy of another
row, of the mean row or of zero, and no adapter in the blocks can raise its logit above theirs.

The frozen embedding or lm_head gains an fp32 parameter that replaces those rows. PEFT's
`trainable_token_indices` copies the whole matrix on each call, and computes a gradient of that
size. Here a forward hook corrects the layer's output, which needs neither.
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

PARAMETER = "token_rows"  # the name of the trainable rows on their layer
# A row is untrained if its distance to the nearest other row is at most this share of the median
# of that distance. docs/measurements.md has the measurements. The embedding's limit is lower, as
# the blocks' norms can enlarge a small difference.
MAX_HEAD_DISTANCE, MAX_INPUT_DISTANCE = 0.1, 0.05
SAMPLED_ROWS = 32  # the median distance is taken over this many rows
CHUNK_ROWS = 4096  # this many rows are upcast to fp32 at a time


class TrainedToken(TypedDict):
    """An entry of `ExecutionPlan.token_rows`."""

    id: int
    token: str
    reason: Literal["new", "untrained", "adapter"]  # the last is a row of a starting adapter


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
    embedding, lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    is_input, is_target = np.zeros((2, max(len(embedding.weight), len(tokenizer))), bool)
    for input_ids, labels, _ in examples:
        is_input[input_ids[:-1]] = True
        is_target[labels[labels != IGNORE_INDEX]] = True
    added = sorted(i for i in tokenizer.added_tokens_decoder.keys() - set(new) if i < len(is_input))
    padding_idx, num_old = getattr(embedding, "padding_idx", None), len(tokenizer) - len(new)
    untrained = set()
    for layer, used, limit in (
        (embedding, is_input, MAX_INPUT_DISTANCE),
        (lm_head, is_target, MAX_HEAD_DISTANCE),
    ):
        if ids := [i for i in added if used[i]]:
            distances = relative_distances(layer.weight, ids, num_old, padding_idx).tolist()
            untrained |= {
                i for i, distance in zip(ids, distances, strict=True) if distance <= limit
            }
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
    matrix: Tensor, ids: list[int], num_old: int, padding_idx: int | None = None
) -> Tensor:
    """Return how far each of the rows `ids` is from the nearest other row, the mean row or zero.

    `matrix` is [vocab_size, hidden_size]. The unit is the median of the first `num_old` rows'
    distances to their nearest row. The padding row is zero on purpose, so only other rows count.
    """
    sample = torch.linspace(0, min(num_old, len(matrix)) - 1, SAMPLED_ROWS).long()
    measured = torch.cat([torch.tensor(ids), sample])
    chunks = matrix.split(CHUNK_ROWS)
    # Subtract the mean, or an offset that all rows share would swamp their differences in fp32.
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(matrix)
    rows, nearest = matrix[measured].float() - mean, torch.full(measured.shape, torch.inf)
    for number, chunk in enumerate(chunks):
        distances = torch.cdist(rows, chunk.float() - mean)
        is_itself = measured[:, None] == number * CHUNK_ROWS + torch.arange(len(chunk))
        nearest = nearest.minimum(distances.masked_fill(is_itself, torch.inf).amin(1))
    median = nearest[len(ids) :].median()
    to_mean_or_zero = torch.minimum(rows.norm(dim=1), (rows + mean).norm(dim=1))
    if padding_idx is not None:
        to_mean_or_zero[measured == padding_idx] = torch.inf
    return nearest.minimum(to_mean_or_zero)[: len(ids)] / median.clamp(min=torch.finfo().tiny)


@torch.no_grad()
def require_trainable_rows(layers: dict[str, Any]) -> None:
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
    """Have `values`, [len(ids), hidden_size], replace the sorted rows `ids` of a layer's weight."""
    layer.register_parameter(PARAMETER, values)
    layer.register_buffer("token_ids", torch.tensor(ids), persistent=False)
    hook = _correct_lookup if isinstance(layer, nn.Embedding) else _correct_logits
    layer.token_rows_hook = layer.register_forward_hook(hook)


def token_rows_of(layer: Any) -> TokenRows | None:
    return TokenRows(layer.token_ids, layer.token_rows) if hasattr(layer, PARAMETER) else None


def merge_rows(layer: Any) -> None:
    """Write the layer's trained rows, if it has any, into its weight, and remove the hook."""
    if rows := token_rows_of(layer):
        layer.weight.data[rows.ids] = rows.values.data.to(layer.weight.dtype)
        layer.token_rows_hook.remove()
        del layer.token_rows, layer.token_ids, layer.token_rows_hook


def _correct_lookup(layer: Any, inputs: tuple[Tensor], looked_up: Tensor) -> Tensor:
    [input_ids], ids = inputs, layer.token_ids
    slots = torch.searchsorted(ids, input_ids.contiguous()).clamp(max=len(ids) - 1)
    trained = _scaled(layer, embedding(slots, layer.token_rows))
    if layer.padding_idx is not None:  # a look-up gives the padding row no gradient
        is_padding = (input_ids == layer.padding_idx)[..., None]
        trained = torch.where(is_padding, trained.detach(), trained)
    return torch.where((ids[slots] == input_ids)[..., None], trained, looked_up)


def _scaled(layer: nn.Module, rows: Tensor) -> Tensor:
    scale = getattr(layer, "embed_scale", None)  # Gemma's embedding has one, for example
    return rows if scale is None else rows * scale


def _correct_logits(layer: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    [hidden], ids = inputs, layer.token_ids
    row_logits = linear(hidden, layer.token_rows, None if layer.bias is None else layer.bias[ids])
    return logits.index_copy(-1, ids, row_logits.to(logits.dtype))
