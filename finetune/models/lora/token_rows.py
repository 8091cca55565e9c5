"""Train a few rows of a frozen embedding or LM head, as PEFT's `trainable_token_indices` does.

The layer gains an fp32 parameter whose rows replace those of its matrix. PEFT copies the whole
matrix on each call, and forms a gradient of that size. Here a forward hook corrects the layer's
output, which needs neither.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from finetune.ops.kernels.cross_entropy import TokenRows
from finetune.utils.errors import InputError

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
