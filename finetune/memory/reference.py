"""Estimate what the parity reference needs beside the weights and their state, in bytes."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from finetune.memory.dims import BlockDims
from finetune.memory.exchanged import UnshardedBytes
from finetune.memory.settings import FP32, RunSettings
from finetune.memory.teacher import TeacherEstimator
from finetune.memory.trace import TracedBytes, TraceSettings
from finetune.models.upcast import SLICE_BYTES

MAX_UNCHUNKED_TOKENS = 512  # An example of up to this many tokens runs whole.
MIN_CHUNK_ELEMENTS = 2**24
MAX_CHUNK_QUERIES = 512  # Few queries at a time leave out most of the keys that are masked.


def chunk_elements(input_elements: int) -> int:
    """Return the most scores, logits or MLP activations in one chunk of a layer with that input."""
    return max(MIN_CHUNK_ELEMENTS, input_elements // 4)


def _tile_tokens(seq_len: int, input_size: int, width: int) -> float:
    """Return how many tokens run at once in a layer whose widest tensor has `width` a token."""
    if seq_len <= MAX_UNCHUNKED_TOKENS:
        return seq_len
    return seq_len / math.ceil(seq_len / max(chunk_elements(seq_len * input_size) // width, 1))


@dataclass(frozen=True)
class ReferenceEstimator:
    """Describes `finetune.parity.chunked`. Sizes are in fp32 elements unless they say bytes."""

    run: RunSettings
    teacher: TeacherEstimator | None = None

    def peak(self, seq_len: int, offloaded: bool) -> float:
        """Return the reference's peak in bytes: one example in fp32, all blocks checkpointed.

        If the blocks' inputs are `offloaded`, the device has only the current one and the next.
        """
        dims, hidden = self.run.dims, seq_len * self.run.dims.hidden_size
        blocks = set(zip(dims.blocks or [BlockDims(0, ())], self._traced, strict=False))
        block = max(self._block(*block, seq_len) for block in blocks)
        live_blocks = 1 if dims.num_blocks else dims.num_layers
        inputs = min(dims.num_layers, 2) if offloaded and dims.num_blocks else dims.num_layers
        outside = seq_len * (self.run.outside_bytes / FP32 + 2 * dims.q_size / dims.num_heads)
        outside += seq_len**2 * (not self._chunks_attention(seq_len))  # the mask
        table = dims.max_table_params * self.run.trains("embedding")
        if self.run.strategy == "fsdp":
            sizes = UnshardedBytes(self.run)
            outside += sizes.head * sizes.gathers_embeddings_separately / FP32
            block += (sizes.block + sizes.block_gradient) / FP32 + table * dims.tied_head
            table *= 3 if dims.tied_head else 1  # The two gradients are summed in a third tensor.
        phases = hidden + live_blocks * block, self._loss(seq_len), table
        size = inputs * hidden + outside + max(phases)
        if teacher := self.teacher:  # It runs first, and keeps its logits or their input.
            its_own = ReferenceEstimator(teacher)
            size = max(size + its_own._kept_logits(seq_len), its_own._forward(seq_len))
        return FP32 * size

    def _forms_logits(self, seq_len: int) -> bool:
        dims = self.run.dims
        is_whole = _tile_tokens(seq_len, dims.hidden_size, dims.vocab_size) == seq_len
        return is_whole or not dims.chunked_reference.loss

    def _kept_logits(self, seq_len: int) -> int:
        """Return the size of the `LazyLogits` of an example."""
        dims = self.run.dims
        return seq_len * (dims.vocab_size if self._forms_logits(seq_len) else dims.hidden_size)

    def _forward(self, seq_len: int) -> float:
        """Return the peak of a frozen model's pass without gradients."""
        run, dims = self.run, self.run.dims
        is_upcast = run.matrix_dtype != torch.float32 or run.quantized
        weights = max((block.dense_params for block in dims.blocks), default=0) * is_upcast
        weights += SLICE_BYTES // FP32 * bool(dims.experts)
        scores = dims.num_heads * seq_len**2
        if self._chunks_attention(seq_len):
            scores = chunk_elements(seq_len * dims.q_size)
        in_attention = 3 * scores + 4 * seq_len * dims.q_size
        inner = dims.intermediate_size
        in_mlp = 3 * inner * _tile_tokens(seq_len, dims.hidden_size, inner)
        in_block = 4 * seq_len * dims.hidden_size + weights + max(in_attention, in_mlp)
        return max(in_block, 2 * self._kept_logits(seq_len) + self._upcast_head)

    @property
    def _upcast_head(self) -> int:
        """Return the slice of the LM head that is in fp32 while it runs."""
        is_upcast = self.run.matrix_dtype != torch.float32
        return min(self.run.dims.lm_head_params, SLICE_BYTES // FP32) * is_upcast

    def _chunks_attention(self, seq_len: int) -> bool:
        dims = self.run.dims
        is_large = dims.num_heads * seq_len**2 > chunk_elements(seq_len * dims.q_size)
        return seq_len > MAX_UNCHUNKED_TOKENS and is_large and dims.chunked_reference.attention

    def _loss(self, seq_len: int) -> float:
        dims, head = self.run.dims, self.run.dims.lm_head_params
        tokens = _tile_tokens(seq_len, dims.hidden_size, dims.vocab_size)
        tokens = tokens if dims.chunked_reference.loss else seq_len
        logits, gradient = tokens * dims.vocab_size, head * self.run.trains("lm_head")
        # The chunks' gradients are summed in a tensor of their own.
        size = 3 * seq_len * dims.hidden_size + gradient * (tokens < seq_len)
        gradient += self._upcast_head
        if self.teacher:  # The KL always runs in tiles. Whole logits have a whole gradient.
            tile = min(seq_len * dims.vocab_size, MIN_CHUNK_ELEMENTS)
            in_teacher = 3 * tile + ReferenceEstimator(self.teacher)._upcast_head
            whole = logits * (3 if dims.logit_softcap else 2) * self._forms_logits(seq_len)
            return size + max(whole + max(6 * tile, in_teacher), whole / 2 + tile + gradient)
        return size + max((4 if dims.logit_softcap else 3) * logits, logits + gradient)

    @cached_property
    def _traced(self) -> list[TracedBytes | None]:
        """Return what each block saves for a token if nothing is tiled, less scores and experts."""
        dims = self.run.dims
        trained, attention = self.run.trains("norms"), dims.own_attention
        settings = TraceSettings(torch.float32, self.run.seq_len, trained, attention, stock=True)
        if dims.tracer and self.run.trace and (trace := dims.tracer(settings)):
            return list(trace.eager)
        return [None] * max(dims.num_blocks, 1)

    def _block(self, block: BlockDims, traced: TracedBytes | None, seq_len: int) -> float:
        """Return the peak of a block's backward pass, less its input and its output's gradient."""
        run, dims = self.run, self.run.dims
        hidden, inner = dims.hidden_size, dims.intermediate_size * (not block.experts)
        qkv, trains = dims.q_size + 2 * dims.kv_size, run.trains("linears")
        # These are what the two halves of the block save for a token, without the MLP's own.
        norm = hidden * (1 + (dims.gated_mlp and run.trains("norms")))
        attention, mlp = norm + qkv + dims.q_size, norm + hidden * (not dims.parallel_residual)
        activations, largest = (4 if dims.gated_mlp else 2) * inner, max(hidden, dims.q_size)
        if traced:
            attention = int(traced.saved / FP32) - hidden - mlp - activations
            largest = int(traced.largest / FP32) if traced.largest > FP32 * inner else largest
        if _tile_tokens(seq_len, hidden, hidden) < seq_len:
            attention, mlp = attention - (norm - hidden), mlp - (norm - hidden)
        saved, gradient = seq_len * (attention + mlp), dims.max_linear_params * trains

        tokens = _tile_tokens(seq_len, hidden, max(inner, hidden))
        in_mlp = tokens * (activations + 2 * inner) + gradient
        if tokens < seq_len:  # Each weight has a tile's gradient, and the sum of those.
            in_mlp += (
                seq_len * hidden + 2 * (2 + dims.gated_mlp) * hidden * inner * trains - gradient
            )
        in_mlp = max(in_mlp + self._experts(block, seq_len), 2 * seq_len * largest + gradient)

        if self._chunks_attention(seq_len):
            groups = dims.q_size // dims.kv_size
            most = chunk_elements(seq_len * dims.q_size)
            scores = min(most, dims.num_heads * MAX_CHUNK_QUERIES * seq_len)
            queries = min(most / (groups * seq_len), MAX_CHUNK_QUERIES)
            # A chunk has its mask, and its keys and values for each query head, with gradients.
            in_attention = seq_len * (qkv + queries) + 3 * scores
            in_attention += 3 * scores / queries * dims.q_size / dims.num_heads
        else:
            scores = dims.num_heads * seq_len**2
            saved += scores + seq_len * (3 * dims.q_size - qkv)
            in_attention = 3 * scores
        is_upcast = run.matrix_dtype != torch.float32 or run.quantized
        weights = block.dense_params * is_upcast
        return weights + max(saved + in_mlp, seq_len * attention + in_attention)

    def _experts(self, block: BlockDims, seq_len: int) -> float:
        is_fp32, size = self.run.matrix_dtype == torch.float32 and not self.run.quantized, 0.0
        for experts in block.experts:
            trained, matrices = self.run.trains("experts"), experts.params
            row = experts.activation_size + experts.inner_size + experts.up_size
            if is_fp32 and not experts.adapted:  # transformers runs all experts at once.
                one_slice: float = matrices
            else:
                one_slice = max(min(matrices, SLICE_BYTES / FP32), matrices / experts.num_experts)
                size += one_slice * (4 if experts.adapted else 3 if trained else 1)
            per_row = 3 * experts.hidden_size + row * one_slice / matrices
            size += matrices * trained + seq_len * experts.top_k * per_row
        return size
