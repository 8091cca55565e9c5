"""Estimate the memory that generating a batch of answers needs beside the weights, in bytes."""

import math
from dataclasses import dataclass

from finetune.memory.dims import ModelDims
from finetune.memory.settings import FP32, HALF
from finetune.models.upcast import SLICE_BYTES
from finetune.ops.kernels.grouped import CONVERTED_SLICE

CACHE_MULTIPLE = 64  # A KV cache has a multiple of this many slots, which keeps its mask aligned.
# A prefill pass takes this many tokens of each prompt at most, and of all prompts if it can.
MAX_PREFILL_COLUMNS, PREFILL_TOKENS = 256, 8192
MAX_PREFILL_PAIRS = 2**22  # of a query and a key, which bounds the mask of a long prompt
MAX_ROWS = 2048
CPU_BUDGET = 2**31  # A larger batch is no faster on a CPU.
# This bounds any recurrent layer's state, in fp32 values for each of the hidden dimensions.
STATE_PER_HIDDEN = 512
# These bound the fp32 values that exist at once for each feature of a Gated DeltaNet layer's
# convolution, and for each feature of a token's choice of an expert.
CONV_COPIES, EXPERT_COPIES = 8, 4


def cache_slots(tokens: int) -> int:
    return math.ceil(tokens / CACHE_MULTIPLE) * CACHE_MULTIPLE


def prefill_columns(rows: int, slots: int) -> int:
    """Return how many tokens of each of `rows` prompts one prefill pass takes."""
    tokens = min(PREFILL_TOKENS, MAX_PREFILL_PAIRS // slots)
    return max(min(tokens // rows, MAX_PREFILL_COLUMNS), 1)


@dataclass(frozen=True)
class GenerationEstimator:
    dims: ModelDims
    casts_weights: bool  # A block's matrices are decoded, upcast or gathered while it runs.

    def bytes(self, rows: int, prompt: int, new: int, itemsize: int, own_cache: bool) -> float:
        """Return the peak for `rows` prompts of `prompt` tokens, which gain `new` tokens each.

        `itemsize` is that of the matmuls' dtype. Without `own_cache`, transformers generates.
        """
        dims, slots = self.dims, cache_slots(prompt + new)
        layers = [
            layer.num_kv_heads * (layer.head_dim + (layer.value_dim or layer.head_dim))
            for layer in dims.attention_layers
        ]
        # These are a token's working bytes in each kind of sublayer, of which one runs at a time.
        sublayers = [3 * itemsize * dims.intermediate_size]
        sublayers += [FP32 * CONV_COPIES * layer.conv_size for layer in dims.delta_nets]
        sublayers += [
            FP32 * EXPERT_COPIES * e.top_k * max(e.up_size, e.hidden_size) for e in dims.experts
        ]
        per_token = FP32 * (4 * dims.hidden_size + 4 * dims.q_size) + max(sublayers)
        logits = 3 * FP32 * dims.vocab_size
        if own_cache:
            tokens = rows * min(prefill_columns(rows, slots), prompt)
            states = [layer.state_size for layer in dims.delta_nets]
            # Dropping finished rows, and scores in fp32, each copy one layer's cache.
            cache = slots * itemsize * sum(layers) + FP32 * sum(states)
            cache += FP32 * max([slots * max(layers), *states])
            has_scores = any(layer.softcap or layer.sinks for layer in dims.attention_layers)
            groups = dims.q_size // dims.kv_size
            per_pair = 3 * FP32 * dims.num_heads if has_scores else 2 * itemsize * (groups + 1)
        else:
            tokens, per_pair = rows * prompt, 3 * FP32 * dims.num_heads
            cache = slots * FP32 * (sum(layers) + max(layers) + 2 * dims.q_size)
            cache += FP32 * STATE_PER_HIDDEN * dims.hidden_size * dims.num_layers
        working = tokens * (per_token + per_pair * slots)
        return self._weight_copies + rows * (cache + logits) + working

    def max_rows(self, budget: float, prompt: int, new: int, itemsize: int, own_cache: bool) -> int:
        """Return the largest batch that fits in `budget` bytes, or 1 if none does."""
        low, high = 1, MAX_ROWS
        while low < high:
            middle = (low + high + 1) // 2
            fits = self.bytes(middle, prompt, new, itemsize, own_cache) <= budget
            low, high = (middle, high) if fits else (low, middle - 1)
        return low

    @property
    def _weight_copies(self) -> float:
        dims = self.dims
        # Experts are cast a slice at a time, of at least one matrix, which may be copied in fp32.
        sliced = [
            min(e.up_params, max(CONVERTED_SLICE, e.up_params // e.num_experts))
            for e in dims.experts
        ]
        experts = (FP32 + HALF) * max(sliced, default=0)
        if not self.casts_weights:  # Autocast copies one matrix at a time.
            return max(FP32 * dims.max_linear_params, experts)
        block = max((block.dense_params for block in dims.blocks), default=0)
        experts = max(experts, 2 * SLICE_BYTES * bool(dims.experts))
        in_block = FP32 * (block + dims.max_linear_params) + experts
        return max(in_block, min(FP32 * dims.lm_head_params, SLICE_BYTES))
