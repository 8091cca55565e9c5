"""Estimate the peak memory of a run on one device, in bytes.

peak = weights + gradients + optimizer state + max(activations, parity check)
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from finetune.config import Config
from finetune.memory.dims import LayerKind, ModelDims
from finetune.ops.kernels.cross_entropy import GPU_CHUNK, KERNEL_CHUNK, chunk_tokens
from finetune.ops.kernels.frozen import NF4_BLOCK
from finetune.utils.device import DTYPE_NAMES

# Bytes per element. NF4 has an fp32 scale per block.
FP32, HALF, FP8, NF4 = 4, 2, 1, 1 / 2 + 4 / NF4_BLOCK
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

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + max(self.activations, self.parity)


@dataclass(frozen=True)
class MemoryEstimator:
    config: Config
    dims: ModelDims
    matrix_dtype: torch.dtype  # the dtype in which weight matrices are stored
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
            return self.dims.num_params
        extra = self.dims.extra
        return self.lora_params + extra.matrix_params + extra.vector_params + extra.token_row_params

    @property
    def trained_bytes(self) -> int:
        """Return the size of the trainable parameters, before any sharding."""
        return FP32 * self.trained_params if self.lora_params else int(self._weight_bytes)

    @property
    def checkpoint_bytes(self) -> int:
        return self.trained_bytes + math.ceil(self._optimizer_bytes())

    @property
    def cast_weight_bytes(self) -> int:
        """Return the size of the low-precision weight copies that a block saves for backward."""
        recasts = self.strategy == "fsdp" and self.dims.fused and self.compiled
        casts = self._element_size < self.matrix_dtype.itemsize and not self.lora_params
        return HALF * self.dims.block_params * ((casts and not recasts) or self.precision == "fp8")

    def offloaded_bytes(self, plan: MicroBatchPlan) -> int:
        """Return the host memory that one rank needs for `memory.offload`."""
        optimizer = self._optimizer_bytes() - self._optimizer_bytes(on_device=True)
        inputs = plan.checkpointing * self._hidden_bytes(plan.micro_batch_size * self.seq_len)
        inputs *= self.config.memory.offloads("activations")
        return math.ceil(optimizer / self._shards + inputs)

    def describe_storage(self) -> str:
        config, parts = self.config, [f"{DTYPE_NAMES[self.matrix_dtype]} weights"]
        if self.lora_params:
            base = f"{config.model.quantization} blocks" if self._quantized else parts[0]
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
        return self.config.model.quantization != "none"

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
        fp32 = dims.num_params - dims.storable_params + added
        nf4 = (dims.linear_params - dims.extra.linear_params) * self._quantized
        return FP32 * fp32 + itemsize * (dims.storable_params - nf4) + NF4 * nf4

    def _optimizer_bytes(self, on_device: bool = False) -> float:
        """Return the optimizer state's size. Biases and norms keep theirs on the GPU, in fp32."""
        vectors = self.dims.extra.vector_params if self.lora_params else self.dims.vector_params
        offloaded = on_device and self.config.memory.offloads("optimizer")
        others = 0 if offloaded else self.trained_params - vectors
        return ADAMW_STATE["fp32"] * vectors + ADAMW_STATE[self.config.moments] * others

    def _hidden_bytes(self, tokens: int) -> int:
        return FP32 * tokens * self.dims.hidden_size

    def _activation_bytes(self, plan: MicroBatchPlan) -> float:
        """Return the highest peak: in the loss, the last block's backward or the embedding's."""
        dims, tokens = self.dims, plan.micro_batch_size * self.seq_len
        block, hidden = self._block_saved_bytes(tokens), self._hidden_bytes(tokens)
        uncheckpointed = max(dims.num_layers - plan.checkpointing, 0)
        saved = uncheckpointed * block
        if not self.config.memory.offloads("activations"):
            saved += plan.checkpointing * hidden  # A checkpointed block saves only its input.
        backward = saved + (0 if uncheckpointed else block) + self._block_backward_bytes(tokens)
        grad_size = FP32 if self.lora_params else self.matrix_dtype.itemsize
        embedding = grad_size * dims.lm_head_params * self._trains("embedding")
        if self.strategy == "fsdp":
            backward += FP32 * (FSDP_BLOCKS_IN_FLIGHT * dims.block_params + dims.lm_head_params)
            embedding = 2 * FP32 * dims.non_block_params  # gradients, and reduce-scatter's buffer
        return max(saved + self._loss_bytes(tokens), backward, embedding + 2 * hidden)

    def _block_saved_bytes(self, tokens: int) -> float:
        """Return what one block saves for its backward pass, without checkpointing."""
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
        per_token += per_hidden * dims.hidden_size + per_inner * dims.intermediate_size
        if self.lora_params and self.config.lora.dropout:  # An adapter saves its input and a mask.
            per_token += (element + 1) * dims.lora_in_features // dims.num_layers
        if self.config.attention.backend == "eager":
            per_token += (FP32 + HALF) * dims.num_heads * self.seq_len
        extra_casts = HALF * (element == HALF) * dims.extra.linear_params / dims.num_layers
        return tokens * per_token + self.cast_weight_bytes + extra_casts

    def _block_backward_bytes(self, tokens: int) -> float:
        """Return the temporary gradients, of activations and weights, in one block's backward."""
        dims, element = self.dims, self._element_size
        per_inner = element * ((1 if self.compiled else 2) + 2 * dims.gated_mlp)
        grads = 2 * self._hidden_bytes(tokens) + tokens * per_inner * dims.intermediate_size
        if self.lora_params:
            return grads + (element + FP32 * self._trains("linears")) * dims.max_linear_params
        return grads + self.matrix_dtype.itemsize * dims.block_params

    def _loss_bytes(self, tokens: int) -> float:
        """Return the peak of the LM head and loss. Only a fused model avoids the full logits."""
        dims, element, hidden = self.dims, self._element_size, self._hidden_bytes(tokens)
        head_copy = HALF * dims.lm_head_params * (element == HALF)
        head_grad = FP32 * dims.lm_head_params
        max_logits = KERNEL_CHUNK if dims.fused else GPU_CHUNK
        chunk = dims.vocab_size * chunk_tokens(tokens, dims.vocab_size, max_logits)
        if not dims.fused:
            is_extra = dims.extra.includes["lm_head"]
            is_fp32 = is_extra if self.lora_params else self.matrix_dtype == torch.float32
            head = head_copy * is_fp32 + head_grad * is_extra
            logits = element * tokens * dims.vocab_size
            return 2.5 * hidden + head + max(2 * logits + 10 * chunk, 3 * logits)
        chunk_bytes = chunk * (element + (FP32 + element) * dims.hidden_size / dims.vocab_size)
        if dims.extra.token_row_params:  # They are written into a copy of the head, even in fp32.
            head_copy = element * dims.lm_head_params
        return 3 * hidden + head_copy + chunk_bytes + head_grad * self._trains("lm_head")

    def _parity_bytes(self, seq_len: int) -> float:
        """Return the reference's peak: one example in fp32, eager attention, all checkpointed."""
        dims, hidden = self.dims, self._hidden_bytes(seq_len)
        copies_weights = self.matrix_dtype != torch.float32 or self.strategy == "fsdp"
        mask = FP32 * seq_len**2
        scores = dims.num_heads * mask
        block = 9 * hidden + FP32 * seq_len * (4 if dims.gated_mlp else 2) * dims.intermediate_size
        block += FP32 * dims.block_params * (copies_weights or self._quantized)
        weight_grad = FP32 * dims.max_linear_params * self._trains("linears")
        block = max(block + scores + weight_grad, block // 2 + 4 * scores)
        logits, lm_head = FP32 * seq_len * dims.vocab_size, FP32 * dims.lm_head_params
        head_grad = lm_head * (self._trains("lm_head") or self._trains("embedding"))
        loss = max(3 * logits, logits + head_grad) + lm_head * copies_weights
        live_blocks = 1 if dims.num_blocks else dims.num_layers
        return (dims.num_layers + 2) * hidden + mask + max(live_blocks * block, loss)
