"""Run a family's own attention function on chunks of queries and of KV heads."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from finetune.memory import reference as sizes
from finetune.models.hf_compat import attention_name, own_attention_function, set_attention
from finetune.parity.recompute import Chunk, even_slices, fill_in_chunks

# These name the entry in transformers' interfaces that stands in for each implementation.
CHUNKED = {"eager": "finetune_chunked_eager", "sdpa": "finetune_chunked_sdpa"}
ALL = slice(None)


def chunk_attention(model: PreTrainedModel) -> None:
    """Have the model's current attention, eager or SDPA, run in chunks on long examples."""
    set_attention(model, CHUNKED[attention_name(model)])


class _LazyMask:
    """Stands in for a dense mask, and has transformers build any rectangle of it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._visible: dict[tuple[int, int], slice] = {}
        self._last: tuple[tuple[slice, slice], Tensor] | None = None

    def __getitem__(self, _: Any) -> "_LazyMask":
        """Allow slicing, with which some models only fit the mask to their keys."""
        return self

    def part(self, queries: slice, keys: slice) -> Tensor:
        """Return the additive mask, [batch, 1, queries, keys]."""
        if not self._last or self._last[0] != (queries, keys):
            arguments = dict(self._arguments)
            for side, span in (("q", queries), ("kv", keys)):
                arguments[f"{side}_offset"] = arguments.get(f"{side}_offset", 0) + span.start
                arguments[f"{side}_length"] = span.stop - span.start
            self._last = (queries, keys), eager_mask(**arguments)
        return self._last[1]

    def visible_keys(self, queries: slice) -> slice:
        """Return the keys from the first to the last that any of the queries sees."""
        if (span := (queries.start, queries.stop)) not in self._visible:
            mask = self.part(queries, slice(0, self._arguments["kv_length"]))
            first, last = (mask.amax((0, 1, 2)) == 0).nonzero()[[0, -1], 0].tolist()
            self._visible[span] = slice(first, last + 1)
        return self._visible[span]


def _mask(name: str, **arguments: Any) -> _LazyMask | Tensor | None:
    is_short = arguments["q_length"] <= sizes.MAX_UNCHUNKED_TOKENS
    if name == "sdpa" and (is_short or not arguments.get("local_size")):
        return sdpa_mask(**arguments)  # SDPA needs no mask for plain causal attention.
    return eager_mask(**arguments) if is_short else _LazyMask(arguments)


def _attend(
    name: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _LazyMask | Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Map [batch, heads, seq_len, head_dim] each to [batch, seq_len, num_heads, head_dim]."""
    function = own_attention_function(module, name)
    if not isinstance(mask := attention_mask, _LazyMask):
        return function(module, query, key, value, mask, **options)
    (batch, num_heads, seq_len, _), (num_kv_heads, num_keys) = query.shape, key.shape[1:3]
    groups, max_scores = num_heads // num_kv_heads, sizes.chunk_elements(query.numel())
    if num_heads * seq_len * num_keys <= max_scores:
        whole = mask.part(slice(0, seq_len), slice(0, num_keys))
        return function(module, query, key, value, whole, **options)

    sinks = [] if (s_aux := options.pop("s_aux", None)) is None else [s_aux]
    num_queries = min(max_scores // (groups * num_keys), sizes.MAX_CHUNK_QUERIES)
    chunks = []
    for queries in even_slices(seq_len, num_queries):
        keys = mask.visible_keys(queries)
        run = partial(_attend_chunk, function, module, partial(mask.part, queries, keys), options)
        scores = groups * (queries.stop - queries.start) * (keys.stop - keys.start)
        for kv_heads in even_slices(num_kv_heads, max_scores // scores):
            heads = slice(kv_heads.start * groups, kv_heads.stop * groups)
            cuts = [(ALL, heads, queries), *[(ALL, kv_heads, keys)] * 2, *[(heads,)] * len(sinks)]
            chunks.append(Chunk(run, cuts, (ALL, queries, heads)))
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    output = value.new_empty((batch, seq_len, num_heads, value.shape[-1]), dtype=dtype)
    return fill_in_chunks(output, chunks, [query, key, value, *sinks]), None


def _attend_chunk(
    function: Callable[..., tuple[Tensor, Any]],
    module: nn.Module,
    mask: Callable[[], Tensor],
    options: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    if sinks is not None:  # Some families read them from the argument, and some from the module.
        module, options = copy.copy(module), options | {"s_aux": sinks}
        vars(module)["sinks"] = sinks
    return function(module, query, key, value, mask(), **options)[0]


for _name, _entry in CHUNKED.items():
    AttentionInterface.register(_entry, partial(_attend, _name))
    AttentionMaskInterface.register(_entry, partial(_mask, _name))
