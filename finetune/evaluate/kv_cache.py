"""A preallocated KV cache, and the attention that a stock model runs on it while it generates.

The cache also holds the states of Gated DeltaNet layers.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from finetune.models.blocks import override_forward
from finetune.models.causal_lm import AttentionLayer
from finetune.models.hf_compat import attention_name, set_attention
from finetune.models.linear_attention import advance_layer, delta_net_layers, state_shapes

ATTENTION = "finetune_kv_cache"  # It has no mask function, so transformers builds no mask for it.
# cuDNN is left out, as it would build a plan for each new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KVCache:
    """Holds the keys and values of a batch of left-padded rows, which all grow together.

    What changes from token to token is in tensors, so a pass can be a CUDA graph.
    """

    def __init__(
        self, padding: Sequence[int], slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`padding` has each row's number of unused leading slots."""
        self.slots, self._dtype = slots, dtype
        self._starts = torch.tensor(padding, device=device)[:, None]
        self._filled = torch.zeros((), dtype=torch.long, device=device)
        # Each has keys and values, [rows, kv heads, slots, _], or a Gated DeltaNet layer's states.
        self._layers: list[list[Tensor]] = []

    def begin_pass(self, tokens: int, visible: int) -> Tensor:
        """Take the next `tokens` slots of each row, and return their positions, [rows, tokens].

        Attention reads the first `visible` slots, which must include those.
        """
        self._new = self._filled + torch.arange(tokens, device=self._filled.device)
        self._filled += tokens
        self._visible, self._calls = visible, 0
        self._masks: dict[tuple[int | None, int, int], Tensor] = {}
        return (self._new - self._starts).clamp(min=0)

    def keep(self, rows: Tensor) -> None:
        """Drop all but these rows. They move to the front of the same memory."""
        self._starts = self._starts[rows]
        for tensors in self._layers:
            tensors[:] = [tensor[: len(rows)].copy_(tensor[rows]) for tensor in tensors]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Map [rows, heads, tokens, head_dim] each to [rows, tokens, num_heads, head_dim]."""
        (rows, num_heads, tokens, head_dim), num_kv_heads = query.shape, key.shape[1]
        key, value = self._store(key, value)
        # The query heads of one KV head become further queries, so no key is read twice.
        query = query.reshape(rows, num_kv_heads, -1, head_dim)
        mask = self._mask(window, tokens, 1 if tokens == 1 else num_heads // num_kv_heads)
        with torch.autocast(query.device.type, enabled=False):
            if softcap or sinks is not None:
                scores = query.float() @ key.float().mT * (scale or head_dim**-0.5)
                weights = _softmax(scores, mask, softcap, sinks, tokens)
                output = weights.to(self._dtype) @ value
            else:
                query = query.to(self._dtype)
                output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return output.reshape(rows, num_heads, tokens, -1).transpose(1, 2).contiguous()

    def run_delta_net(self, layer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        """Stand in for the forward pass of a Gated DeltaNet layer."""
        states = self._next_layer(state_shapes(layer), torch.float32)
        return advance_layer(layer, hidden_states, self._new >= self._starts, *states)

    def _next_layer(self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
        """Return a layer's tensors, whose rows have `shapes`. Layers run in order."""
        if self._calls == len(self._layers):
            rows, zeros = len(self._starts), self._starts.new_zeros
            self._layers.append([zeros((rows, *shape), dtype=dtype) for shape in shapes])
        self._calls += 1
        return self._layers[self._calls - 1]

    def _store(self, *new: Tensor) -> list[Tensor]:
        """Append a layer's keys and values, and return the visible ones."""
        stored = self._next_layer([(x.shape[1], self.slots, x.shape[3]) for x in new], self._dtype)
        for tensor, x in zip(stored, new, strict=True):
            tensor.index_copy_(2, self._new, x.to(self._dtype))
        return [tensor[:, :, : self._visible] for tensor in stored]

    def _mask(self, window: int | None, tokens: int, repeats: int) -> Tensor:
        """Return the additive mask, [rows, 1, repeats * tokens, visible]. Padding sees itself."""
        if (window, tokens, repeats) not in self._masks:
            # Gemma 4's last layers may get only the queries whose logits are kept.
            queries = self._new[-tokens:].repeat(repeats)[:, None]
            keys = torch.arange(self._visible, device=queries.device)
            first = torch.minimum(self._starts[:, :, None], queries)
            first = torch.maximum(first, queries - window + 1) if window else first
            hidden = ((keys < first) | (keys > queries))[:, None]
            mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, tokens, repeats] = mask
        return self._masks[window, tokens, repeats]


def _softmax(
    scores: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None, tokens: int
) -> Tensor:
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + mask
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float().repeat_interleave(tokens).view(scores.shape[1], -1, 1)
    return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), column)).exp()


@contextmanager
def attending_to(
    cache: KVCache, model: PreTrainedModel, layers: Mapping[str, AttentionLayer]
) -> Iterator[None]:
    """Have the model's attention modules, which `layers` has by path, use `cache`.

    Its Gated DeltaNet layers use it too.
    """
    modules, before = {model.get_submodule(p): x for p, x in layers.items()}, attention_name(model)
    for module, layer in modules.items():
        vars(module)["kv_cache"] = cache, layer.window
    set_attention(model, ATTENTION)
    try:
        with sdpa_kernel(KERNELS), ExitStack() as changes:
            for delta_net in delta_net_layers(model):
                override_forward(delta_net, partial(cache.run_delta_net, delta_net), changes)
            yield
    finally:
        set_attention(model, before)
        for module in modules:
            del vars(module)["kv_cache"]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    cache, window = module.kv_cache
    return cache.attend(query, key, value, window, scaling, softcap, s_aux), None


AttentionInterface.register(ATTENTION, _attend)
