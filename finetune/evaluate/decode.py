"""Generate for one batch of prompts: on our KV cache, or with the model's own `generate`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from finetune.evaluate.kv_cache import KVCache, attending_to
from finetune.evaluate.sampling import TokenSampler
from finetune.memory.generation import cache_slots, prefill_columns
from finetune.models.causal_lm import AttentionLayer
from finetune.models.experts import experts_of
from finetune.models.hf_compat import without_router_logits
from finetune.utils.cuda_graphs import CudaGraphs
from finetune.utils.errors import first_line

log = logging.getLogger(__name__)

Prompts = Sequence[Sequence[int]]

VISIBLE_STEP = 512  # Attention reads a multiple of this many slots, so that a graph lasts a while.
MIN_GRAPHED_TOKENS = 16  # A capture takes as long as a few tokens do.
MIN_DROPPED_ROWS = 16  # On a GPU, a smaller batch is no faster.


def _left_padded(prompts: Prompts, width: int, device: torch.device) -> Tensor:
    """Pad each prompt with its own first token, which is sure to be one that the model knows."""
    return torch.tensor([[ids[0]] * (width - len(ids)) + list(ids) for ids in prompts]).to(device)


@dataclass
class CachedDecoder:
    """Generates on our preallocated KV cache. `layers` has the model's attention layers by path."""

    model: PreTrainedModel
    layers: Mapping[str, AttentionLayer]
    device: torch.device
    uses_graphs: bool

    def run(self, prompts: Prompts, width: int, dtype: torch.dtype, sampler: TokenSampler) -> None:
        """Fill `sampler`. The passes depend only on the shape, which FSDP's ranks must share."""
        if dtype == torch.float32 and experts_of(self.model):
            self.uses_graphs = False  # transformers' loop over the experts waits for the GPU.
        slots = cache_slots(width + sampler.max_new_tokens)
        cache = KVCache([width - len(ids) for ids in prompts], slots, dtype, self.device)
        with attending_to(cache, self.model, self.layers):
            ids, filled = _left_padded(prompts, width, self.device), 0
            for chunk in ids.split(prefill_columns(len(ids), slots), 1):
                filled += chunk.shape[1]
                logits = self._forward(cache, chunk, cache_slots(filled))
            self._decode(cache, logits, filled, sampler)

    def _decode(self, cache: KVCache, logits: Tensor, filled: int, sampler: TokenSampler) -> None:
        graphs, shape, is_on_gpu = None, None, self.device.type == "cuda"
        end, ids = filled + sampler.max_new_tokens, torch.empty(0)
        while (chosen := sampler.choose(logits)) is not None:
            dropped = len(chosen) - sampler.unfinished
            if dropped >= max(sampler.unfinished, MIN_DROPPED_ROWS * is_on_gpu):
                cache.keep(rows := torch.tensor(sampler.drop_finished(), device=self.device))
                chosen = chosen[rows]
            filled += 1
            visible = cache_slots(filled)
            if self.uses_graphs:
                visible = min(filled + -filled % VISIBLE_STEP, cache.slots)
            if graphs and shape == (len(chosen), visible):
                ids.copy_(chosen[:, None])
                graphs.replay("decode")
                continue
            graphs, shape, ids = None, (len(chosen), visible), chosen[:, None].clone()
            logits = self._forward(cache, ids, visible)
            if self.uses_graphs and end - filled >= MIN_GRAPHED_TOKENS:
                graphs = self._capture(partial(self._forward, cache, ids, visible), logits)

    def _capture(self, forward: Callable[[], Tensor], logits: Tensor) -> CudaGraphs | None:
        """Capture a pass that writes to `logits`. If that fails, graphs stay off."""
        graphs = CudaGraphs(self.device)
        try:
            graphs.capture("decode", lambda: logits.copy_(forward()))
        except RuntimeError as error:
            log.info("generation: no CUDA graphs, as the capture failed (%s)", first_line(error))
            self.uses_graphs = False
            return None
        return graphs

    def _forward(self, cache: KVCache, ids: Tensor, visible: int) -> Tensor:
        output = self.model(
            input_ids=ids,
            position_ids=cache.begin_pass(ids.shape[1], visible),
            use_cache=False,
            logits_to_keep=1,
            **without_router_logits(self.model.config),
        )
        return output.logits[:, -1].float()


@dataclass
class StockDecoder:
    """Runs transformers' `generate`, which knows every family's cache and recurrent state."""

    model: PreTrainedModel
    device: torch.device

    def run(self, prompts: Prompts, width: int, dtype: torch.dtype, sampler: TokenSampler) -> None:
        ids, is_over = _left_padded(prompts, width, self.device), False
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]).to(ids)

        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal is_over
            chosen = None if is_over else sampler.choose(logits)
            is_over = chosen is None
            forced = torch.zeros_like(logits)
            return forced if chosen is None else forced.scatter_(1, chosen[:, None], 1.0)

        def stops(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(sequences),), is_over, device=sequences.device)

        # `generate` fills unset options, such as a repetition penalty, from the model's own config.
        model: Any = self.model
        saved_config = model.generation_config
        model.generation_config = GenerationConfig(max_new_tokens=sampler.max_new_tokens)
        try:
            model.generate(
                ids,
                attention_mask=mask,
                logits_processor=[force_choice],
                stopping_criteria=[stops],
                synced_gpus=False,  # The sampler keeps the ranks in step.
                **without_router_logits(model.config),
            )
        finally:
            model.generation_config = saved_config
