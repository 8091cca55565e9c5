"""Estimate the memory that a run allocates on one device. docs/memory.md explains the terms."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from finetune.config import Config
from finetune.memory.dims import ModelDims
from finetune.ops.kernels.cross_entropy import GPU_CHUNK, KERNEL_CHUNK, chunk_tokens
from finetune.ops.kernels.frozen import NF4_BLOCK
from finetune.utils.device import DTYPE_NAMES

MOMENT_BYTES = {"fp32": 8, "bf16": 4, "8bit": 2 + 8 / 256}
NF4_BYTES = 1 / 2 + 4 / NF4_BLOCK
# cuBLAS keeps one for the forward pass's thread, and one for the backward pass's.
WORKSPACE_BYTES = 2 * 2**25
# Under FSDP, a block's backward pass overlaps gathering the next and reducing the one before.
BLOCKS_IN_FLIGHT = 3


class MicroBatchPlan(NamedTuple):
    micro_batch_size: int
    checkpointing: int  # how many blocks are recomputed


class MemoryEstimate(NamedTuple):
    """In bytes. The parity check runs between steps, in the room of the activations."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    parity: int

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + max(self.activations, self.parity)


@dataclass(frozen=True)
class MemoryModel:
    config: Config
    dims: ModelDims
    matrices: torch.dtype
    row_length: int
    precision: str  # of the matmuls
    compiled: bool
    on_gpu: bool
    strategy: str
    processes: int

    def estimate(self, plan: MicroBatchPlan, checked_length: int) -> MemoryEstimate:
        """`checked_length`: the tokens of an example that a parity check compares."""
        model, shards = self.dims, self._shards
        weights, gradients = self._weight_bytes / shards, self.trained_bytes / shards
        if self.strategy == "fsdp":
            weights += 4 * model.outside_blocks  # gathered from the first block to the last
        elif self.strategy == "ddp":
            gradients *= 2  # until the first exchange, they exist beside DDP's buckets
        moments = self._moment_bytes(on_device=True) / shards
        fixed = WORKSPACE_BYTES * self.on_gpu
        parity = fixed + self._parity(checked_length) if self.config.parity.every else 0
        parts = weights, gradients, moments, fixed + self._training(plan), parity
        return MemoryEstimate(*map(math.ceil, parts))

    @property
    def half(self) -> bool:
        return self.precision != "fp32"

    @property
    def adapters(self) -> int:
        """How many weights they have."""
        return self.config.lora.rank * self.dims.adapted

    @property
    def trained_weights(self) -> int:
        if not self.adapters:
            return self.dims.weights
        beside = self.dims.beside
        return self.adapters + beside.matrices + beside.vectors + beside.token_rows

    @property
    def trained_bytes(self) -> int:
        """Of the weights that are trained, over all processes."""
        return 4 * self.trained_weights if self.adapters else int(self._weight_bytes)

    @property
    def checkpoint_bytes(self) -> int:
        return self.trained_bytes + math.ceil(self._moment_bytes(on_device=False))

    def offloaded_bytes(self, plan: MicroBatchPlan) -> int:
        """For one process."""
        moments = self._moment_bytes(on_device=False) - self._moment_bytes(on_device=True)
        inputs = plan.checkpointing * self._input_bytes(plan.micro_batch_size * self.row_length)
        return math.ceil(
            moments / self._shards + inputs * self.config.memory.offloads("activations")
        )

    def describe_storage(self) -> str:
        config, matrices = self.config, DTYPE_NAMES[self.matrices]
        parts = [f"{matrices} weights"]
        if self.adapters:
            base = f"{config.model.quantization} blocks" if self._quantized else parts[0]
            parts = [f"{self.adapters:,} LoRA weights of rank {config.lora.rank} on {base}"]
            if others := self.trained_weights - self.adapters:
                parts.append(f"{others:,} other trained weights in fp32")
        parts.append(f"{config.moments} moments")
        if config.memory.offload != "none":
            parts.append(f"offloading {config.memory.offload}")
        return ", ".join(parts)

    @property
    def _shards(self) -> int:
        return self.processes if self.strategy == "fsdp" else 1

    @property
    def _quantized(self) -> bool:
        return self.config.model.quantization != "none"

    def _trains(self, part: Literal["embedding", "head", "linears", "norms"]) -> bool:
        """One trained layer of a kind counts as all of them, so the estimate errs upwards."""
        return not self.adapters or bool(getattr(self.dims.beside, part))

    @property
    def _weight_bytes(self) -> float:
        model, each = self.dims, self.matrices.itemsize
        added = self.adapters + model.beside.token_rows
        stored = each * model.storable + 4 * (model.weights - model.storable + added)
        frozen_linears = model.linears - model.beside.linears
        return stored - (each - NF4_BYTES) * frozen_linears * self._quantized

    def _moment_bytes(self, on_device: bool) -> float:
        model = self.dims
        vectors = model.beside.vectors if self.adapters else model.vectors
        matrices = self.trained_weights - vectors
        hosted = on_device and self.config.memory.offloads("optimizer")
        return 8 * vectors + (0 if hosted else MOMENT_BYTES[self.config.moments] * matrices)

    def _input_bytes(self, tokens: int) -> int:
        return 4 * tokens * self.dims.hidden_size

    def _training(self, plan: MicroBatchPlan) -> float:
        """The peak is in the loss, or in the backward pass of the last block or the embedding."""
        model, tokens = self.dims, plan.micro_batch_size * self.row_length
        block, whole = self._kept_by_block(tokens), max(model.num_layers - plan.checkpointing, 0)
        offloaded = self.config.memory.offloads("activations")
        kept = whole * block + (0 if offloaded else plan.checkpointing * self._input_bytes(tokens))
        backward = kept + (0 if whole else block) + self._backward_of_block(tokens)
        embedding = (4 if self.adapters else self.matrices.itemsize) * model.head
        embedding *= self._trains("embedding")
        if self.strategy == "fsdp":
            backward += 4 * (BLOCKS_IN_FLIGHT * model.largest_block + model.head)
            embedding = 2 * 4 * model.outside_blocks  # their gradients, and the message
        return max(kept + self._loss(tokens), backward, embedding + 2 * self._input_bytes(tokens))

    def _kept_by_block(self, tokens: int) -> float:
        model, each = self.dims, 2 if self.half else 4
        # Queries, keys, values, and attention's output.
        keys = model.key_width if model.fused else model.query_width
        per_token = 2 * each * (model.query_width + keys)
        if model.fused and self.compiled:
            operand = 1 if self.precision == "fp8" else each  # as a weight's gradient takes it
            # Its fp32 input, attention's share if the MLP reads that, and the norms' outputs.
            per_token += (4 + each * (not model.parallel) + 2 * operand) * model.hidden_size
            per_token += model.query_width * (self.precision == "fp8")
            # What enters the activation, and for a trained matrix what leaves it.
            wide = each * (1 + model.gated) + operand * self._trains("linears")
        else:
            narrow = (4 if model.parallel else 8) + 2 * each
            if not model.fused:
                # Each matmul keeps its own copy of its input, and a trained RMS norm two in fp32.
                narrow = 8 + 4 * each + (8 if model.gated and self._trains("norms") else 0)
            per_token += narrow * model.hidden_size
            wide = (4 if model.gated else 2) * each
        per_token += wide * model.mlp_width
        if self.adapters and self.config.lora.dropout:  # each keeps its own input, and a mask
            per_token += (each + 1) * model.adapted_inputs // model.num_layers
        if self.config.attention.backend == "eager":
            per_token += 6 * model.num_heads * self.row_length
        rounded_beside = 2 * self.half * model.beside.linears / model.num_layers
        return tokens * per_token + self.rounded_weights + rounded_beside

    @property
    def rounded_weights(self) -> float:
        """The rounded copies that a block keeps of its trained matrices."""
        model = self.dims
        recast = self.strategy == "fsdp" and model.fused and self.compiled
        keeps = self.half and self.matrices == torch.float32 and not self.adapters and not recast
        return 2 * model.largest_block * (keeps or self.precision == "fp8")

    def _backward_of_block(self, tokens: int) -> float:
        model, each = self.dims, 2 if self.half else 4
        wide = (1 if self.compiled else 2) + 2 * model.gated
        flowing = tokens * (8 * model.hidden_size + each * model.mlp_width * wide)
        if self.adapters:
            return flowing + (each + 4 * self._trains("linears")) * model.largest_matrix
        return flowing + self.matrices.itemsize * model.largest_block

    def _loss(self, tokens: int) -> float:
        model, each = self.dims, 2 if self.half else 4
        logits, head_copy = tokens * model.vocabulary, 2 * model.head * self.half
        budget = KERNEL_CHUNK if model.fused else GPU_CHUNK
        chunk = model.vocabulary * chunk_tokens(tokens, model.vocabulary, budget)
        states = self._input_bytes(tokens)
        if not model.fused:
            is_fp32 = model.beside.head if self.adapters else self.matrices == torch.float32
            copies = head_copy * is_fp32 + 4 * model.head * model.beside.head
            return 2.5 * states + copies + max(2 * each * logits + 10 * chunk, 3 * each * logits)
        working = chunk * (each + (4 + each) * model.hidden_size / model.vocabulary)
        if model.beside.token_rows:  # they go into a copy of the head, in fp32 too
            head_copy = each * model.head
        return 3 * states + head_copy + working + 4 * model.head * self._trains("head")

    def _parity(self, tokens: int) -> float:
        """The reference: one example in fp32, with eager attention and every block recomputed."""
        model, trained = self.dims, self._trains("linears")
        is_copied = self.matrices != torch.float32 or self.strategy == "fsdp"
        scores = 4 * model.num_heads * tokens**2
        block = 4 * tokens * (9 * model.hidden_size + (4 if model.gated else 2) * model.mlp_width)
        block += 4 * model.largest_block * (is_copied or self._quantized)
        block = max(block + scores + 4 * model.largest_matrix * trained, block // 2 + 4 * scores)
        logits, head = 4 * tokens * model.vocabulary, 4 * model.head
        loss = (
            max(3 * logits, logits + head * (self._trains("head") or self._trains("embedding")))
            + head * is_copied
        )
        inputs = (model.num_layers + 2) * self._input_bytes(tokens)
        recomputed = 1 if model.blocks else model.num_layers
        return inputs + 4 * tokens**2 + max(recomputed * block, loss)
