"""Run a stock model's attention on our backends, through transformers' AttentionInterface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from finetune.models.causal_lm import AttentionLayer
from finetune.models.hf_compat import set_attention
from finetune.ops.attention import AttentionBackend

# These name our two entries in the interface. The first has no mask function, so transformers
# builds no mask for it.
BACKENDS, RECORDER = "finetune", "finetune_recorder"
# An attention function is handed the model's other arguments too. These do not affect it.
IGNORED_TENSORS = ("position_ids", "cache_position")


@dataclass
class BoundBackend:
    """A backend with its layout for the current micro-batch. Layers of one kind share it."""

    backend: AttentionBackend
    layout: Any = None


def use_backends(model: PreTrainedModel, backends: dict[str, BoundBackend]) -> None:
    """Have the attention module at each path run its backend."""
    for path, backend in backends.items():
        model.get_submodule(path).bound_backend = backend
    set_attention(model, BACKENDS)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Map [batch, heads, seq_len, head_dim] each to [batch, seq_len, num_heads, head_dim]."""
    backend, layout = module.bound_backend.backend, module.bound_backend.layout
    q, k, v = (x.transpose(1, 2).to(backend.spec.dtype) for x in (query, key, value))
    sinks = [] if s_aux is None else [s_aux.float()]
    return backend.attend(q, k, v, layout, dropout, *sinks).contiguous(), None


@dataclass(frozen=True)
class RecordedLayer:
    layer: AttentionLayer
    chunk: int | None  # Attention restarts after this many tokens, which no backend does.


@contextmanager
def recording_layers(model: PreTrainedModel) -> Iterator[dict[str, RecordedLayer]]:
    """Describe, by path, each attention module that runs inside this context.

    The model's output is meaningless there. It raises if a module asks for what no backend does.
    """
    layers: dict[str, RecordedLayer] = {}
    modules = dict(model.named_modules())
    for path, module in modules.items():
        vars(module)["attention_record"] = layers, path
    set_attention(model, RECORDER)
    try:
        yield layers
    finally:
        set_attention(model, "eager")
        for module in modules.values():
            del module.attention_record


class MaskStandIn:
    """Stands in for a layer's mask. A model that computes with its mask fails on this object."""

    def __init__(
        self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
    ) -> None:
        def is_visible(query: int, key: int) -> bool:
            return bool(mask_function(*torch.tensor([0, 0, query, key])))

        if is_visible(0, 1):
            raise ValueError("its attention is not causal")
        slides = bool(local_size) and is_visible(local_size or 0, 1)
        self.window = local_size if slides else None
        self.chunk = None if slides else local_size

    def __getitem__(self, _: Any) -> "MaskStandIn":
        """Allow slicing, with which some models only fit the mask to their keys."""
        return self


def _record(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, MaskStandIn):
        raise ValueError("it builds an attention mask of its own")
    for name, argument in others.items():
        if isinstance(argument, Tensor) and name not in IGNORED_TENSORS:
            raise ValueError(f"its attention takes {name}, which no backend has")
    (batch, num_heads, seq_len, head_dim), value_dim = query.shape, value.shape[-1]
    layer = AttentionLayer(
        *(num_heads, key.shape[1], head_dim),
        value_dim=None if value_dim == head_dim else value_dim,
        window=attention_mask.window,
        softcap=softcap,
        sinks=s_aux is not None,
        scale=None if scaling is None else float(scaling),
        dropout=dropout,
    )
    layers, path = vars(module)["attention_record"]
    recorded = RecordedLayer(layer, attention_mask.chunk)
    if layers.setdefault(path, recorded) != recorded:
        raise ValueError("one of its modules runs several kinds of attention")
    return query.new_ones(batch, seq_len, num_heads, value_dim), None


AttentionInterface.register(BACKENDS, _attend)
AttentionInterface.register(RECORDER, _record)
AttentionMaskInterface.register(RECORDER, MaskStandIn)
