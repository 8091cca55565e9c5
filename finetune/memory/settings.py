"""The settings that decide a run's memory, and the plans that the planner chooses among."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal, NamedTuple

import torch

from finetune.config import Config
from finetune.data.batch import BatchShape
from finetune.data.prefixes import SampledSteps, TreeSize
from finetune.memory.dims import LayerKind, ModelDims
from finetune.memory.trace import Trace, TraceSettings
from finetune.ops.attention import AttentionSpec, expected_backend, quadratic_bytes
from finetune.utils.device import dtype_of

FP32, HALF, FP8, INDEX = 4, 2, 1, 8  # bytes per element

OffloadedPart = Literal["embedding", "activations", "optimizer"]


class MicroBatchPlan(NamedTuple):
    micro_batch_size: int
    checkpointing: int  # how many blocks use activation checkpointing
    tiles: int = 1  # Those blocks run their MLP on this many parts of the micro-batch in turn.
    offload: tuple[OffloadedPart, ...] = ()  # what is kept in host memory


class QuadraticPerToken(NamedTuple):
    """Attention's bytes for each token that grow with the row's length: dense masks and scores."""

    shared: float = 0  # once for all layers
    saved: float = 0  # by the average layer
    temporary: float = 0  # while a layer runs


@dataclass(frozen=True)
class RunSettings:
    """What every plan for a run has in common."""

    config: Config
    dims: ModelDims
    matrix_dtype: torch.dtype  # the dtype in which weight matrices are stored
    checkpoint_dtype: torch.dtype | None
    shape: BatchShape
    precision: str  # the matmuls' dtype
    compiled: bool
    on_gpu: bool
    strategy: str
    world_size: int
    capability: tuple[int, int] | None  # the GPU's compute capability
    attention_backends: tuple[str, ...] = ()  # one for each kind of layer, once they are chosen
    trees: SampledSteps | None = None  # None unless prefixes are shared

    @property
    def seq_len(self) -> int:
        return self.shape.seq_len

    def tree_size(self, micro_batch_size: int) -> TreeSize | None:
        """Return the size of the tree that takes the place of so many rows, if there is one."""
        max_tokens = micro_batch_size * max(self.seq_len, self.config.data.max_length)
        return self.trees.best_size(max_tokens, self.world_size) if self.trees else None

    def micro_batch_shape(self, micro_batch_size: int) -> BatchShape:
        if tree := self.tree_size(micro_batch_size):
            return self.shape.as_tree(tree.tokens)
        return replace(self.shape, batch_size=micro_batch_size * self.shape.batch_size)

    def tokens(self, micro_batch_size: int) -> int:
        tree = self.tree_size(micro_batch_size)
        return tree.tokens if tree else micro_batch_size * self.shape.batch_size * self.seq_len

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
        attention = self.dims.own_attention and next(iter(self._backends(self.shape).values()))
        dtype, trained = dtype_of(self.precision), self.trains("norms")
        return self.dims.tracer(TraceSettings(dtype, self.seq_len, trained, attention))

    def quadratic(self, tokens: int) -> QuadraticPerToken:
        """Return attention's quadratic bytes in a micro-batch of `tokens`."""
        return self._quadratic(self.shape.as_tree(tokens) if self.trees else self.shape)

    @cached_property
    def _quadratic(self) -> Callable[[BatchShape], QuadraticPerToken]:
        return cache(self._quadratic_in_row)

    def _quadratic_in_row(self, row: BatchShape) -> QuadraticPerToken:
        shared = saved = temporary = 0.0
        counts = self._attention_specs(row)
        for spec, name in self._backends(row).items():
            size = quadratic_bytes(name, spec)
            shared, temporary = shared + size.shared, max(temporary, size.temporary)
            if not (self.dims.own_attention and self.trace and name == "eager"):  # It has them.
                saved += size.saved * counts[spec] / self.dims.num_layers
        return QuadraticPerToken(*(size / row.seq_len for size in (shared, saved, temporary)))

    def _attention_specs(self, row: BatchShape) -> dict[AttentionSpec, int]:
        """Return each kind of layer's spec for one row, with its count, the most common first."""
        shape, dtype = replace(row, batch_size=1), dtype_of(self.precision)
        device = torch.device("cuda" if self.on_gpu else "cpu")
        specs = (layer.spec(shape, dtype, device) for layer in self.dims.attention_layers)
        return dict(Counter(specs).most_common())

    def _backends(self, row: BatchShape) -> dict[AttentionSpec, str]:
        """Return each kind's backend, or before the trial, the largest that it may end on."""
        specs, requested = self._attention_specs(row), self.config.attention.backend
        if len(self.attention_backends) == len(specs):
            return dict(zip(specs, self.attention_backends, strict=True))
        if own := self.dims.own_attention:
            return dict.fromkeys(specs, "eager" if requested in ("eager", ["eager"]) else own)
        return {spec: expected_backend(requested, spec, {}, self.capability) for spec in specs}

    @property
    def outside_bytes(self) -> float:
        """Return a token's bytes outside the blocks, less the final norm's input for the loss."""
        if self.dims.fused or not self.trace:
            return 0
        return max(self.trace.outside - self.hidden_bytes(1), 0)
