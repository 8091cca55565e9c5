"""Estimate what the ranks exchange: the weights that FSDP gathers, and the traffic of a step."""

import math
from dataclasses import dataclass

from finetune.memory.settings import FP32, HALF, RunSettings
from finetune.ops.kernels.quantization import BYTES_PER_WEIGHT


@dataclass(frozen=True)
class UnshardedBytes:
    """The whole size of each FSDP unit that `finetune.distributed.sharding` makes, in bytes."""

    run: RunSettings

    @property
    def block(self) -> float:
        """Return the largest block's weights and adapters."""
        run = self.run
        per_weight = BYTES_PER_WEIGHT.get(run.quantization, run.matrix_dtype.itemsize)
        return per_weight * run.dims.block_params + self._block_lora_bytes

    @property
    def block_gradient(self) -> float:
        return self._block_lora_bytes if self.run.lora_params else self.block

    @property
    def head(self) -> float:
        return self._table_itemsize * self.run.dims.lm_head_params

    @property
    def others(self) -> float:
        """Return all weights outside the blocks."""
        return self._table_itemsize * self.run.dims.non_block_params

    @property
    def root(self) -> float:
        """Return the weights that stay gathered for a whole forward and backward pass."""
        return 0 if self.gathers_embeddings_separately else self.others

    @property
    def gathers_embeddings_separately(self) -> bool:
        """True if the embedding and the LM head are each gathered only while they run."""
        return self.run.dims.fused and not self.run.dims.tied_head

    @property
    def _block_lora_bytes(self) -> float:
        """Return what a LoRA run trains in an average block: adapters and `lora.also_train`."""
        run = self.run
        return FP32 * (run.lora_params + run.dims.extra.linear_params) / run.dims.num_layers

    @property
    def _table_itemsize(self) -> int:
        includes = self.run.dims.extra.includes
        is_extra = includes["embedding"] or includes["lm_head"]
        return FP32 if is_extra else self.run.matrix_dtype.itemsize


def bytes_sent_per_step(run: RunSettings, gradient_bytes: float, micro_batches: int) -> int:
    """Return the bytes that one rank sends, and also receives, with ring collectives.

    `micro_batches` counts one rank's. Blocks are taken to compute in bf16 if the run does.
    """
    dims, share = run.dims, (run.world_size - 1) / run.world_size
    if run.strategy != "fsdp":
        return math.ceil(2 * share * gradient_bytes)  # An all-reduce scatters and then gathers.
    sizes = UnshardedBytes(run)
    blocks = sizes.block * sum(block.params for block in dims.blocks) / max(dims.block_params, 1)
    if run.precision == "bf16" and dims.fast and not run.lora_params:
        spared = blocks * (1 - HALF / run.matrix_dtype.itemsize)
        blocks, gradient_bytes = blocks - spared, gradient_bytes - spared
    # Each block is gathered again for the backward pass. Recomputing it needs no third gather.
    return math.ceil(micro_batches * share * (2 * blocks + sizes.others + gradient_bytes))
