"""Estimate what the parity reference needs beside the weights and their state, in bytes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from finetune.memory.dims import BlockDims
from finetune.memory.settings import FP32, RunSettings
from finetune.memory.trace import TraceSettings
from finetune.models.hf_compat import has_standard_loss, own_attention_function
from finetune.models.load import empty_model
from finetune.models.survey import survey_architecture
from finetune.models.upcast import SLICE_BYTES

MAX_UNCHUNKED_TOKENS = 512  # An example of up to this many tokens runs whole.
MIN_CHUNK_ELEMENTS = 2**24
MAX_CHUNK_QUERIES = 512  # Few queries at a time leave out most of the keys that are masked.


def chunk_elements(input_elements: int) -> int:
    """Return the most scores, logits or MLP activations in one chunk of a layer with that input."""
    return max(MIN_CHUNK_ELEMENTS, input_elements // 4)


class ChunkedParts(NamedTuple):
    """Which parts of a model the reference can run in chunks."""

    attention: bool
    loss: bool


def chunked_parts(architecture: PreTrainedConfig) -> ChunkedParts:
    survey, model = survey_architecture(architecture, True), empty_model(architecture)
    layers = [model.get_submodule(path) for path in survey.attention]
    return ChunkedParts(
        bool(layers) and all(own_attention_function(layer, "eager") for layer in layers),
        survey.logit_transform is not None and has_standard_loss(model),
    )


@dataclass(frozen=True)
class ReferenceEstimator:
    run: RunSettings

    def peak(self, seq_len: int, offloaded: bool) -> float:
        """Return the reference's peak: one example in fp32, eager attention, all checkpointed.

        If the blocks' inputs are `offloaded`, the device has only the current one and the next.
        """
        dims, hidden = self.run.dims, self.run.hidden_bytes(seq_len)
        mask, logits = FP32 * seq_len**2, FP32 * seq_len * dims.vocab_size
        blocks = set(zip(dims.blocks or [BlockDims(0, ())], self._reference_bytes, strict=False))
        block = max(self._parity_block_bytes(*block, seq_len) for block in blocks)
        lm_head = FP32 * dims.lm_head_params
        table = FP32 * dims.max_table_params * self.run.trains("embedding")
        gradient = max(lm_head * self.run.trains("lm_head"), table)
        loss = max((4 if dims.logit_softcap else 3) * logits, logits + gradient)
        if self.run.strategy == "fsdp":
            loss += lm_head
        elif self.run.matrix_dtype != torch.float32:
            loss += min(lm_head, SLICE_BYTES)
        live_blocks = 1 if dims.num_blocks else dims.num_layers
        outside = seq_len * self.run.outside_bytes
        inputs = 2 if offloaded and dims.num_blocks else dims.num_layers
        return (inputs + 2) * hidden + outside + mask + max(live_blocks * block, loss)

    @cached_property
    def _reference_bytes(self) -> list[float]:
        """Return each of the reference's blocks' bytes per token, less its scores and experts."""
        dims = self.run.dims
        trained, attention = self.run.trains("norms"), dims.own_attention
        settings = TraceSettings(torch.float32, self.run.seq_len, trained, attention, stock=True)
        if dims.tracer and self.run.trace and (trace := dims.tracer(settings)):
            return [saved + 2 * largest for saved, largest in trace.eager]
        inner = FP32 * (4 if dims.gated_mlp else 2) * dims.intermediate_size
        return [9 * self.run.hidden_bytes(1) + inner] * max(dims.num_blocks, 1)

    def _parity_block_bytes(self, block: BlockDims, per_token: float, seq_len: int) -> float:
        dims, is_fp32 = (
            self.run.dims,
            self.run.matrix_dtype == torch.float32 and not self.run.quantized,
        )
        size = seq_len * per_token + FP32 * block.dense_params * (not is_fp32)
        if self.run.strategy == "fsdp":
            size += FP32 * block.params
        gradients: float = FP32 * dims.max_linear_params * self.run.trains("linears")
        for experts in block.experts:
            trained, matrices = self.run.trains("experts"), FP32 * experts.params
            row = experts.activation_size + experts.inner_size + experts.up_size
            if is_fp32 and not experts.adapted:  # transformers runs all experts at once.
                one_slice: float = matrices
            else:
                one_slice = max(min(matrices, SLICE_BYTES), matrices / experts.num_experts)
                gradients += one_slice * (4 if experts.adapted else 3 if trained else 1)
            per_row = FP32 * (3 * experts.hidden_size + row * one_slice / matrices)
            gradients += matrices * trained + seq_len * experts.top_k * per_row
        scores = FP32 * dims.num_heads * seq_len**2
        return max(size + scores + gradients, size // 2 + 4 * scores)
