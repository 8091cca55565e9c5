"""The settings that decide a run's memory, and the plans that the planner chooses among."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from finetune.config import Config
from finetune.memory.dims import LayerKind, ModelDims
from finetune.memory.trace import Trace, TraceSettings
from finetune.utils.device import dtype_of

FP32, HALF, FP8, INDEX = 4, 2, 1, 8  # bytes per element

OffloadedPart = Literal["embedding", "activations", "optimizer"]


class MicroBatchPlan(NamedTuple):
    micro_batch_size: int
    checkpointing: int  # how many blocks use activation checkpointing
    tiles: int = 1  # Those blocks run their MLP on this many parts of the micro-batch in turn.
    offload: tuple[OffloadedPart, ...] = ()  # what is kept in host memory


@dataclass(frozen=True)
class RunSettings:
    """What every plan for a run has in common."""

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

    @property
    def lora_params(self) -> int:
        return self.config.lora.rank * self.dims.lora_params_per_rank

    @property
    def quantization(self) -> str:
        """Return the format of the blocks' frozen matrices, which a 4-bit checkpoint dictates."""
        published = self.dims.published_format
        return self.config.model.quantization if published == "none" else published

    @property
    def shards(self) -> int:
        return self.world_size if self.strategy == "fsdp" else 1

    @property
    def quantized(self) -> bool:
        return self.quantization != "none"

    @property
    def saves_casts(self) -> bool:
        recasts = self.strategy == "fsdp" and self.dims.fast and self.compiled
        casts = self.element_size < self.matrix_dtype.itemsize and not self.lora_params
        return (casts and not recasts) or self.precision == "fp8"

    @property
    def element_size(self) -> int:
        """Return the bytes per element of activations. The residual stream is always fp32."""
        return FP32 if self.precision == "fp32" else HALF

    def trains(self, kind: LayerKind) -> bool:
        """Return whether any such layer is trained. The estimate then assumes that all are."""
        return not self.lora_params or self.dims.extra.includes[kind]

    def hidden_bytes(self, tokens: int) -> int:
        return FP32 * tokens * self.dims.hidden_size

    @cached_property
    def trace(self) -> Trace | None:
        if not (self.dims.tracer and self.dims.blocks):
            return None
        attention = self.dims.own_attention
        if self.config.attention.backend == "eager" and attention:
            attention = "eager"
        dtype, trained = dtype_of(self.precision), self.trains("norms")
        return self.dims.tracer(TraceSettings(dtype, self.seq_len, trained, attention))

    @property
    def outside_bytes(self) -> float:
        """Return a token's bytes outside the blocks, less the final norm's input for the loss."""
        if self.dims.fused or not self.trace:
            return 0
        return max(self.trace.outside - self.hidden_bytes(1), 0)
