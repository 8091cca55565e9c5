"""Estimate the peak memory of a run on one device, in bytes.

peak = weights + gradients + optimizer state + max(activations, parity check) + CUDA graphs
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch

from finetune.config import Config
from finetune.memory.dims import BlockDims, ExpertDims, LayerKind, ModelDims
from finetune.memory.trace import Trace, TraceSettings
from finetune.models.linear import RANK_MULTIPLE
from finetune.models.storage import loading_dtype
from finetune.models.upcast import SLICE_BYTES
from finetune.ops.kernels.cross_entropy import (
    GPU_CHUNK,
    LogitTransform,
    chunk_tokens,
    copies_head,
    kernel_chunk,
)
from finetune.ops.kernels.grouped import experts_decoded_at_once
from finetune.ops.kernels.quantization import BYTES_PER_WEIGHT
from finetune.utils.device import DTYPE_NAMES, dtype_of

FP32, HALF, FP8, INDEX = 4, 2, 1, 8  # bytes per element
# Bytes per parameter for AdamW's two moments. In 8 bits, each has an fp32 scale per 256 values.
ADAMW_STATE = {"fp32": 2 * FP32, "bf16": 2 * HALF, "8bit": 2 * (1 + FP32 / 256)}
# cuBLAS keeps one workspace for the forward pass's thread, and one for the backward pass's.
CUBLAS_WORKSPACE_BYTES = 2 * 2**25
# A block's backward pass overlaps the next block's all-gather and the last one's reduce-scatter.
FSDP_BLOCKS_IN_FLIGHT = 3


class MicroBatchPlan(NamedTuple):
    micro_batch_size: int
    checkpointing: int  # how many blocks use activation checkpointing


class MemoryEstimate(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    parity: int  # The check runs between steps, so it reuses the activations' memory.
    cuda_graphs: int = 0  # the extra memory of the graphs' pool, which the check cannot reuse

    @property
    def peak(self) -> int:
        state = self.weights + self.gradients + self.optimizer
        return state + max(self.activations, self.parity) + self.cuda_graphs

    def with_cuda_graphs(self) -> "MemoryEstimate":
        """Add the check's memory to the activations', and workspaces for the capture's stream."""
        return self._replace(
            cuda_graphs=min(self.activations, self.parity) + CUBLAS_WORKSPACE_BYTES
        )


class _Bytes(NamedTuple):
    per_token: float
    fixed: float  # copies and gradients of weights

    def of(self, tokens: int) -> float:
        return tokens * self.per_token + self.fixed


class _BlockBytes(NamedTuple):
    saved: _Bytes
    phases: tuple[_Bytes, ...]  # what each phase of the backward pass needs on top of that

    def of(self, tokens: int) -> tuple[float, float]:
        """Return what the block saves, and its peak in the backward pass."""
        saved = self.saved.of(tokens)
        return saved, saved + max(phase.of(tokens) for phase in self.phases)


@dataclass(frozen=True)
class MemoryEstimator:
    config: Config
    dims: ModelDims
    matrix_dtype: torch.dtype  # the dtype in which weight matrices are stored
    checkpoint_dtype: torch.dtype | None
    seq_len: int
    precision: str  # the matmuls' dtype
    compiled: bool
    on_gpu: bool
    strategy: str
    world_size: int

    def estimate(self, plan: MicroBatchPlan, parity_seq_len: int) -> MemoryEstimate:
        weights, gradients = self._weight_bytes / self._shards, self.trained_bytes / self._shards
        if self.strategy == "fsdp":
            weights += FP32 * self.dims.non_block_params  # They stay gathered for the whole pass.
        elif self.strategy == "ddp":
            gradients *= 2  # Until the first all-reduce, they exist beside DDP's buckets.
        optimizer = self._optimizer_bytes(on_device=True) / self._shards
        workspace = CUBLAS_WORKSPACE_BYTES * self.on_gpu
        activations = workspace + self._activation_bytes(plan)
        parity = workspace + self._parity_bytes(parity_seq_len) if self.config.parity.every else 0
        return MemoryEstimate(*map(math.ceil, (weights, gradients, optimizer, activations, parity)))

    @property
    def lora_params(self) -> int:
        return self.config.lora.rank * self.dims.lora_params_per_rank

    @property
    def trained_params(self) -> int:
        if not self.lora_params:
            return self.dims.num_params - self.dims.tower_params
        extra = self.dims.extra
        return self.lora_params + extra.matrix_params + extra.vector_params + extra.token_row_params

    @property
    def trained_bytes(self) -> int:
        """Return the size of the trainable parameters, before any sharding."""
        if self.lora_params:
            return FP32 * self.trained_params
        return int(self._weight_bytes - self._tower_bytes)

    @property
    def checkpoint_bytes(self) -> int:
        return self.trained_bytes + math.ceil(self._optimizer_bytes())

    @property
    def cast_weight_bytes(self) -> int:
        """Return the size of the low-precision weight copies that a block saves for backward."""
        return HALF * self.dims.block_params * self._saves_casts

    @property
    def quantization(self) -> str:
        """Return the format of the blocks' frozen matrices, which a 4-bit checkpoint dictates."""
        published = self.dims.published_format
        return self.config.model.quantization if published == "none" else published

    def offloaded_bytes(self, plan: MicroBatchPlan) -> int:
        """Return the host memory that one rank needs for `memory.offload`."""
        optimizer = self._optimizer_bytes() - self._optimizer_bytes(on_device=True)
        inputs = plan.checkpointing * self._hidden_bytes(plan.micro_batch_size * self.seq_len)
        inputs *= self.config.memory.offloads("activations")
        return math.ceil(optimizer / self._shards + inputs)

    def describe_storage(self) -> str:
        config, parts = self.config, [f"{DTYPE_NAMES[self.matrix_dtype]} weights"]
        if self.lora_params:
            base = f"{self.quantization} blocks" if self._quantized else parts[0]
            parts = [f"{self.lora_params:,} LoRA weights of rank {config.lora.rank} on {base}"]
            if others := self.trained_params - self.lora_params:
                parts.append(f"{others:,} other trained weights in fp32")
        parts.append(f"{config.moments} moments")
        if config.memory.offload != "none":
            parts.append(f"offloading {config.memory.offload}")
        return ", ".join(parts)

    @property
    def _shards(self) -> int:
        return self.world_size if self.strategy == "fsdp" else 1

    @property
    def _quantized(self) -> bool:
        return self.quantization != "none"

    @property
    def _saves_casts(self) -> bool:
        recasts = self.strategy == "fsdp" and self.dims.fast and self.compiled
        casts = self._element_size < self.matrix_dtype.itemsize and not self.lora_params
        return (casts and not recasts) or self.precision == "fp8"

    @property
    def _element_size(self) -> int:
        """Return the bytes per element of activations. The residual stream is always fp32."""
        return FP32 if self.precision == "fp32" else HALF

    def _trains(self, kind: LayerKind) -> bool:
        """Return whether any such layer is trained. The estimate then assumes that all are."""
        return not self.lora_params or self.dims.extra.includes[kind]

    @property
    def _weight_bytes(self) -> float:
        dims, itemsize = self.dims, self.matrix_dtype.itemsize
        added = self.lora_params + dims.extra.token_row_params
        fp32 = dims.num_params - dims.tower_params - dims.storable_params + added
        size: float = self._tower_bytes + FP32 * fp32 + itemsize * dims.storable_params
        if self._quantized:
            size -= (itemsize - BYTES_PER_WEIGHT[self.quantization]) * dims.quantizable_params
        return size

    @property
    def _tower_bytes(self) -> int:
        dims, dtype = self.dims, loading_dtype(self.config, self.checkpoint_dtype)
        return FP32 * dims.tower_params - (FP32 - dtype.itemsize) * dims.tower_matrix_params

    def _optimizer_bytes(self, on_device: bool = False) -> float:
        """Return the optimizer state's size. Biases and norms keep theirs on the GPU, in fp32."""
        vectors = self.dims.extra.vector_params if self.lora_params else self.dims.vector_params
        offloaded = on_device and self.config.memory.offloads("optimizer")
        others = 0 if offloaded else self.trained_params - vectors
        return ADAMW_STATE["fp32"] * vectors + ADAMW_STATE[self.config.moments] * others

    def _hidden_bytes(self, tokens: int) -> int:
        return FP32 * tokens * self.dims.hidden_size

    @cached_property
    def _trace(self) -> Trace | None:
        if not (self.dims.tracer and self.dims.blocks):
            return None
        attention = self.dims.own_attention
        if self.config.attention.backend == "eager" and attention:
            attention = "eager"
        dtype, trained = dtype_of(self.precision), self._trains("norms")
        return self.dims.tracer(TraceSettings(dtype, self.seq_len, trained, attention))

    @cached_property
    def _block_bytes(self) -> Callable[[int], list[_BlockBytes]]:
        return cache(self._measure_blocks)

    def _measure_blocks(self, tokens: int) -> list[_BlockBytes]:
        """Return each layer's memory, by a trace if there is one, and else by formula."""
        dims, element = self.dims, self._element_size
        blocks = dims.blocks or (BlockDims(0, ()),) * dims.num_layers
        if not (trace := self._trace):
            per_inner = element * ((1 if self.compiled else 2) + 2 * dims.gated_mlp)
            dense = self._dense_saved_bytes(), per_inner * dims.intermediate_size
            return [self._add_to_block(block, tokens, *dense) for block in blocks]
        sizes, traced = [], trace.compiled if self.compiled else trace.eager
        for block, (saved, largest) in zip(blocks, traced, strict=True):
            if dims.fused and self.compiled and not (self._trains("linears") or block.experts):
                saved -= element * dims.intermediate_size  # The activation function is recomputed.
            # The backward pass of a gated MLP has the gradients of three such tensors.
            temporary = (3 if self.compiled else 4) * largest
            sizes.append(self._add_to_block(block, tokens, saved, temporary))
        return sizes

    def _add_to_block(
        self, block: BlockDims, tokens: int, saved: float, temporary: float
    ) -> _BlockBytes:
        """Complete a block's bytes per token with its experts, options and copies of weights."""
        dims, element = self.dims, self._element_size
        if self.lora_params and self.config.lora.dropout:  # An adapter saves its input and a mask.
            saved += (element + 1) * dims.lora_in_features // dims.num_layers
        if self.lora_params and self._trace:  # Each adapter saves its input times lora_A.
            rank = self.config.lora.rank + -self.config.lora.rank % RANK_MULTIPLE
            saved += element * rank * dims.lora_layers / dims.num_layers
        if self.config.attention.backend == "eager" and not (self._trace and dims.own_attention):
            saved += (FP32 + HALF) * dims.num_heads * self.seq_len
        casts: float = HALF * block.params * self._saves_casts
        casts += HALF * (element == HALF) * dims.extra.linear_params // dims.num_layers
        if self.lora_params:
            weights = (element + FP32 * self._trains("linears")) * dims.max_linear_params
        else:
            weights = self.matrix_dtype.itemsize * block.dense_params
        phases = [_Bytes(temporary, weights)]
        for experts in block.experts:
            its_saved, its_phases = self._expert_bytes(experts, tokens)
            saved, casts = saved + its_saved.per_token, casts + its_saved.fixed
            phases += its_phases
        residual = 2 * self._hidden_bytes(1)  # the gradients of the block's output and input
        return _BlockBytes(_Bytes(saved, casts), tuple(_Bytes(residual + a, b) for a, b in phases))

    def _expert_bytes(self, experts: ExpertDims, tokens: int) -> _BlockBytes:
        """Return what one layer's experts need, besides their input. A token has top_k rows."""
        trained, hidden = self._trains("experts"), experts.hidden_size
        is_stock = not self.dims.fast and self.matrix_dtype == torch.float32 and not self._quantized
        element = FP32 if is_stock else self._element_size
        wide = FP32 if experts.adapted else element  # An adapter's output is added in fp32.
        up, inner, learns = (
            wide * experts.up_size,
            element * experts.inner_size,
            trained or experts.adapted,
        )
        # Uncompiled, the routing weights' gradient also keeps the activation function's output.
        row = up if self.compiled else wide * (experts.activation_size + experts.inner_size)
        row += inner * learns + 4 * INDEX
        if is_stock:  # transformers saves each row's input and output.
            row += 2 * FP32 * hidden
        router = FP32 * hidden * self._trains("linears")  # It saves its input in fp32.

        casts = gradients = 0
        if experts.adapted:
            features = experts.num_experts * (2 * hidden + experts.up_size + experts.inner_size)
            casts = HALF * self.config.lora.rank * features * (element == HALF)
            gradients = FP32 * self.config.lora.rank * features
        elif trained and self.lora_params:
            casts = HALF * experts.params * (element == HALF)
        if trained and (is_stock or self.strategy != "single"):  # Else they are added in place.
            gradients += (FP32 if self.lora_params else self.matrix_dtype.itemsize) * experts.params
        # Each matmul in turn decodes or casts its matrices, or forms their gradient.
        is_copied = trained or self._quantized or self.matrix_dtype != dtype_of(self.precision)

        def copy_bytes(size: int) -> int:
            count = total = experts.num_experts
            if self._quantized and not trained:
                count = experts_decoded_at_once(total, size, tokens * experts.top_k)
            return element * is_copied * size * count // total

        up_copy, down_copy = map(
            copy_bytes, (experts.up_params, experts.params - experts.up_params)
        )
        phases = [
            (element * hidden + inner, down_copy),  # the down projection
            (inner + up * (1 if self.compiled else 2), 0),  # the activation function
            # The up projection's output has been freed, and its gradient takes its place.
            (element * hidden * (1 + learns), up_copy),
        ]
        return _BlockBytes(
            _Bytes(experts.top_k * row + router, casts),
            tuple(_Bytes(experts.top_k * size, fixed + gradients) for size, fixed in phases),
        )

    def _activation_bytes(self, plan: MicroBatchPlan) -> float:
        """Return the highest peak: in the loss, a block's backward pass or the embedding's."""
        dims, tokens = self.dims, plan.micro_batch_size * self.seq_len
        hidden, backward = self._hidden_bytes(tokens), 0.0
        saved = tokens * self._outside_bytes
        sizes = {block: block.of(tokens) for block in set(self._block_bytes(tokens))}
        for index, block in enumerate(self._block_bytes(tokens)):
            own, peak = sizes[block]
            if index < plan.checkpointing:  # Such a block saves only its input.
                saved += hidden * (not self.config.memory.offloads("activations"))
            backward = max(backward, saved + peak)
            saved += own * (index >= plan.checkpointing)
        grad_size = FP32 if self.lora_params else self.matrix_dtype.itemsize
        embedding = grad_size * dims.max_table_params * self._trains("embedding")
        if self.strategy == "fsdp":
            backward += FP32 * (FSDP_BLOCKS_IN_FLIGHT * dims.block_params + dims.lm_head_params)
            embedding = 2 * FP32 * dims.non_block_params  # gradients, and reduce-scatter's buffer
        return max(saved + self._loss_bytes(tokens), backward, embedding + 2 * hidden)

    @property
    def _outside_bytes(self) -> float:
        """Return a token's bytes outside the blocks, less the final norm's input for the loss."""
        if self.dims.fused or not self._trace:
            return 0
        return max(self._trace.outside - self._hidden_bytes(1), 0)

    def _dense_saved_bytes(self) -> float:
        """Return what a dense block saves for each token."""
        dims, element, fp8 = self.dims, self._element_size, self.precision == "fp8"
        # Queries, keys, values and attention's output. transformers repeats the KV heads for GQA.
        per_token = 2 * element * (dims.q_size + (dims.kv_size if dims.fused else dims.q_size))
        if dims.fused and self.compiled:
            matmul_input = FP8 if fp8 else element  # as saved for the weight's gradient
            per_token += FP8 * dims.q_size * fp8
            # The block's input, attention's result if the MLP reads it, and the norms' outputs.
            per_hidden = FP32 + element * (not dims.parallel_residual) + 2 * matmul_input
            # The activation function's inputs, and its output if the next matrix is trained.
            per_inner = element * (1 + dims.gated_mlp) + matmul_input * self._trains("linears")
        else:
            per_hidden = FP32 * (1 if dims.parallel_residual else 2) + 2 * element
            if not dims.fused:
                # Each matmul saves its own copy of its input, and a trained RMSNorm an fp32 one.
                rms_norms = 2 * FP32 * (dims.gated_mlp and self._trains("norms"))
                per_hidden = 2 * FP32 + 4 * element + rms_norms
            per_inner = element * (4 if dims.gated_mlp else 2)
        return per_token + per_hidden * dims.hidden_size + per_inner * dims.intermediate_size

    def _loss_bytes(self, tokens: int) -> float:
        """Return the peak of the LM head and loss. Only the chunked loss avoids full logits."""
        dims, element, hidden = self.dims, self._element_size, self._hidden_bytes(tokens)
        head_copy = HALF * dims.lm_head_params * (element == HALF)
        head_grad = FP32 * dims.lm_head_params
        trained = self._trains("lm_head")
        max_logits = kernel_chunk(dims.lm_head_params * trained) if dims.chunked_loss else GPU_CHUNK
        chunk = dims.vocab_size * chunk_tokens(tokens, dims.vocab_size, max_logits)
        is_extra = dims.extra.includes["lm_head"]
        if not dims.chunked_loss:
            is_fp32 = is_extra if self.lora_params else self.matrix_dtype == torch.float32
            head = head_copy * is_fp32 + head_grad * is_extra
            logits = element * tokens * dims.vocab_size
            return 2.5 * hidden + head + max(2 * logits + 10 * chunk, 3 * logits)
        chunk_bytes = chunk * (element + (FP32 + element) * dims.hidden_size / dims.vocab_size)
        stored = torch.float32 if is_extra else self.matrix_dtype
        dtype, transform = dtype_of(self.precision), LogitTransform(softcap=dims.logit_softcap)
        if dims.extra.token_row_params:  # They are written into a copy of the head, even in fp32.
            head_copy = element * dims.lm_head_params
        elif not copies_head(dims.lm_head_params, stored, trained, dtype, transform):
            head_copy = 0
        return 3 * hidden + head_copy + chunk_bytes + head_grad * trained

    def _parity_bytes(self, seq_len: int) -> float:
        """Return the reference's peak: one example in fp32, eager attention, all checkpointed."""
        dims, hidden = self.dims, self._hidden_bytes(seq_len)
        mask, logits = FP32 * seq_len**2, FP32 * seq_len * dims.vocab_size
        blocks = set(zip(dims.blocks or [BlockDims(0, ())], self._reference_bytes, strict=False))
        block = max(self._parity_block_bytes(*block, seq_len) for block in blocks)
        lm_head = FP32 * dims.lm_head_params
        table = FP32 * dims.max_table_params * self._trains("embedding")
        gradient = max(lm_head * self._trains("lm_head"), table)
        loss = max((4 if dims.logit_softcap else 3) * logits, logits + gradient)
        if self.strategy == "fsdp":
            loss += lm_head
        elif self.matrix_dtype != torch.float32:
            loss += min(lm_head, SLICE_BYTES)
        live_blocks = 1 if dims.num_blocks else dims.num_layers
        outside = seq_len * self._outside_bytes
        return (dims.num_layers + 2) * hidden + outside + mask + max(live_blocks * block, loss)

    @cached_property
    def _reference_bytes(self) -> list[float]:
        """Return each of the reference's blocks' bytes per token, less its scores and experts."""
        dims = self.dims
        trained, attention = self._trains("norms"), dims.own_attention
        settings = TraceSettings(torch.float32, self.seq_len, trained, attention, stock=True)
        if dims.tracer and self._trace and (trace := dims.tracer(settings)):
            return [saved + 2 * largest for saved, largest in trace.eager]
        inner = FP32 * (4 if dims.gated_mlp else 2) * dims.intermediate_size
        return [9 * self._hidden_bytes(1) + inner] * max(dims.num_blocks, 1)

    def _parity_block_bytes(self, block: BlockDims, per_token: float, seq_len: int) -> float:
        dims, is_fp32 = self.dims, self.matrix_dtype == torch.float32 and not self._quantized
        size = seq_len * per_token + FP32 * block.dense_params * (not is_fp32)
        if self.strategy == "fsdp":
            size += FP32 * block.params
        gradients: float = FP32 * dims.max_linear_params * self._trains("linears")
        for experts in block.experts:
            trained, matrices = self._trains("experts"), FP32 * experts.params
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
