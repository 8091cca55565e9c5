"""Estimate the peak memory of a run on one device, in bytes.

peak = weights + gradients + optimizer + teacher + max(activations, between steps) + CUDA graphs

The parity check and generation run between steps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch

from finetune.memory.activations import ActivationEstimator
from finetune.memory.exchanged import UnshardedBytes
from finetune.memory.generation import GenerationEstimator
from finetune.memory.reference import ReferenceEstimator
from finetune.memory.settings import FP32, HALF, MicroBatchPlan, RunSettings
from finetune.memory.teacher import TeacherEstimator
from finetune.models.storage import loading_dtype
from finetune.ops.kernels.quantization import BYTES_PER_WEIGHT
from finetune.utils.device import DTYPE_NAMES

# Bytes per parameter for AdamW's two moments. In 8 bits, each has an fp32 scale per 256 values.
ADAMW_STATE = {"fp32": 2 * FP32, "bf16": 2 * HALF, "8bit": 2 * (1 + FP32 / 256)}
# cuBLAS keeps one workspace for the forward pass's thread, and one for the backward pass's.
CUBLAS_WORKSPACE_BYTES = 2 * 2**25


class MemoryEstimate(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    parity: int  # The check runs between steps, so it reuses the activations' memory.
    cuda_graphs: int = 0  # the extra memory of the graphs' pool, which the check cannot reuse
    teacher: int = 0  # A teacher's activations are in `activations` and `parity`, and not here.
    generation: int = 0  # what `eval.metric` needs for one answer at a time

    @property
    def between_steps(self) -> int:
        return max(self.parity, self.generation)

    @property
    def peak(self) -> int:
        state = self.weights + self.gradients + self.optimizer + self.teacher
        return state + max(self.activations, self.between_steps) + self.cuda_graphs

    def with_cuda_graphs(self) -> "MemoryEstimate":
        """Add the check's memory to the activations', and workspaces for the capture's stream."""
        return self._replace(
            cuda_graphs=min(self.activations, self.between_steps) + CUBLAS_WORKSPACE_BYTES
        )


@dataclass(frozen=True)
class MemoryEstimator(RunSettings):
    def estimate(self, plan: MicroBatchPlan, parity_seq_len: int) -> MemoryEstimate:
        weights, gradients = self._weight_bytes / self.shards, self.trained_bytes / self.shards
        weights -= self._offloaded_table_bytes(plan)
        if self.strategy == "fsdp":
            weights += UnshardedBytes(self).root
        elif self.strategy == "ddp":
            gradients *= 2  # Until the first all-reduce, they exist beside DDP's buckets.
        optimizer = self._optimizer_bytes(offloaded="optimizer" in plan.offload) / self.shards
        workspace = CUBLAS_WORKSPACE_BYTES * self.on_gpu
        activations = workspace + self._activations.peak(plan)
        parity = 0.0
        if self.config.parity.every:
            parity = workspace + self._reference_peak(parity_seq_len, "activations" in plan.offload)
        sizes = map(math.ceil, (weights, gradients, optimizer, activations, parity))
        teacher = math.ceil(self.teacher.weight_bytes) if self.teacher else 0
        return MemoryEstimate(*sizes)._replace(teacher=teacher, generation=self._one_answer_bytes)

    @cached_property
    def generation(self) -> GenerationEstimator:
        is_plain = self.matrix_dtype == torch.float32 and self.strategy != "fsdp"
        return GenerationEstimator(self.dims, casts_weights=self.quantized or not is_plain)

    @cached_property
    def _one_answer_bytes(self) -> int:
        """Return the memory in which the longest example can be answered in fp32."""
        if not self.config.eval.metric:
            return 0
        lengths = self.shape.max_seqlen, self.config.eval.max_new_tokens
        size = self.generation.bytes(1, *lengths, FP32, self.dims.takes_kv_cache)
        return math.ceil(size) + CUBLAS_WORKSPACE_BYTES * self.on_gpu

    @cached_property
    def teacher(self) -> TeacherEstimator | None:
        return TeacherEstimator.of(self)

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
        return HALF * self.dims.block_params * self.saves_casts

    def offloaded_bytes(self, plan: MicroBatchPlan) -> int:
        """Return the pinned host memory that one rank needs for what the plan offloads."""
        inputs = self.offloaded_inputs(plan)
        size = self.offloaded_optimizer_bytes(plan) + self._offloaded_table_bytes(plan)
        return math.ceil(size + sum(inputs))

    def offloaded_inputs(self, plan: MicroBatchPlan) -> list[int]:
        """Return the size of each block's host buffer. The reference checkpoints every block."""
        if "activations" not in plan.offload:
            return []
        others = (self.dims.num_blocks - plan.checkpointing) * bool(self.config.parity.every)
        ours = [self.hidden_bytes(self.tokens(plan.micro_batch_size))] * plan.checkpointing
        return ours + [self.hidden_bytes(self.shape.max_seqlen)] * others

    def offloaded_optimizer_bytes(self, plan: MicroBatchPlan) -> float:
        on_device = self._optimizer_bytes(offloaded="optimizer" in plan.offload)
        return (self._optimizer_bytes() - on_device) / self.shards

    @property
    def loading_bytes(self) -> int:
        """Return the host memory in which rank 0 loads the model and any teacher for a GPU."""
        return self.model_loading_bytes + (self.teacher.loading_bytes if self.teacher else 0)

    @property
    def model_loading_bytes(self) -> int:
        """Return the host memory in which rank 0 loads the model for a GPU.

        Weights that keep the checkpoint's dtype are mapped from its files, and take none. Matrices
        that are quantized, or sent to other ranks, are read one at a time.
        """
        dims, dtype = self.dims, loading_dtype(self.config, self.checkpoint_dtype)
        if not self.on_gpu or dtype == self.checkpoint_dtype:
            return 0
        is_deferred = self.quantized or self.world_size > 1
        return dtype.itemsize * (dims.num_params - dims.quantizable_params * is_deferred)

    @property
    def export_bytes(self) -> int:
        """Return the host memory through which rank 0 saves the trained weights from a GPU."""
        return self.trained_bytes * self.on_gpu

    def describe_storage(self, offload: Sequence[str] = ()) -> str:
        config, parts = self.config, [f"{DTYPE_NAMES[self.matrix_dtype]} weights"]
        if self.lora_params:
            base = f"{self.quantization} blocks" if self.quantized else parts[0]
            parts = [f"{self.lora_params:,} LoRA weights of rank {config.lora.rank} on {base}"]
            if others := self.trained_params - self.lora_params:
                parts.append(f"{others:,} other trained weights in fp32")
        parts.append(f"{config.moments} moments")
        if offload:
            parts.append(f"offloading {' and '.join(offload)}")
        return ", ".join(parts)

    @property
    def _weight_bytes(self) -> float:
        dims, itemsize = self.dims, self.matrix_dtype.itemsize
        added = self.lora_params + dims.extra.token_row_params
        fp32 = dims.num_params - dims.tower_params - dims.storable_params + added
        size: float = self._tower_bytes + FP32 * fp32 + itemsize * dims.storable_params
        if self.quantized:
            size -= (itemsize - BYTES_PER_WEIGHT[self.quantization]) * dims.quantizable_params
        return size

    @property
    def _tower_bytes(self) -> int:
        dims, dtype = self.dims, loading_dtype(self.config, self.checkpoint_dtype)
        return FP32 * dims.tower_params - (FP32 - dtype.itemsize) * dims.tower_matrix_params

    def _offloaded_table_bytes(self, plan: MicroBatchPlan) -> int:
        size = self.matrix_dtype.itemsize * self.dims.frozen_table_params
        return size * ("embedding" in plan.offload)

    def _optimizer_bytes(self, offloaded: bool = False) -> float:
        """Return the optimizer state's size on the device. Biases and norms keep fp32 there."""
        vectors = self.dims.extra.vector_params if self.lora_params else self.dims.vector_params
        others = 0 if offloaded else self.trained_params - vectors
        return ADAMW_STATE["fp32"] * vectors + ADAMW_STATE[self.config.moments] * others

    @cached_property
    def _activations(self) -> ActivationEstimator:
        return ActivationEstimator(self, self.teacher)

    @cached_property
    def _reference_peak(self) -> Callable[[int, bool], float]:
        return cache(ReferenceEstimator(self, self.teacher).peak)
