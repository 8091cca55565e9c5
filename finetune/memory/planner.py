"""The plans worth trying, fastest first. A rehearsal has the last word."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from finetune.config import Config
from finetune.data.batch import BatchShape
from finetune.memory.dims import ModelDims
from finetune.memory.estimate import MemoryEstimate, MemoryModel, MicroBatchPlan
from finetune.models.storage import matrix_dtype

# The share of the memory that a plan may fill by estimate. Several processes get no second try.
FULL, FULL_WITHOUT_RETRY = 0.95, 0.9
# What the allocator reserves for each byte that it hands out.
RESERVED = 1.03
# A plan that has run out of memory gives way to one with at most this share of its activations.
STEP_DOWN = 0.85
SHORTEST_CHECK = 128
FP8_MULTIPLE = 16  # of every side of a matmul

# Tokens times width that keep a GPU busy while the host launches the next kernels. More are no
# faster. The bounds are in tokens.
BUSY_ELEMENTS = 2**26
MIN_BUSY_TOKENS, MAX_TOKENS = 16384, 65536
# A micro-batch takes as long as the slower of two: the host, which launches each block's kernels,
# and the GPU, which also passes over the weights once, at the price of some tokens.
LAUNCH_S_PER_BLOCK, ADAPTED_LAUNCH_S_PER_BLOCK = 0.003, 0.006
TOKENS_PER_WEIGHT_BYTE = 150
USUAL_FLOPS = 150e12  # of a GPU that has no entry in the table of peak rates
USUAL_MFU = 0.5


class Hardware(NamedTuple):
    room: int | None  # bytes on each device; None on a CPU that has no limit
    on_gpu: bool
    precision: str
    processes: int
    launcher_shards: bool = False
    flops: float | None = None


@dataclass(frozen=True)
class Planner:
    """All of it is arithmetic, so it needs no device and no weights."""

    config: Config
    dims: ModelDims
    published: torch.dtype | None  # the checkpoint's
    hardware: Hardware
    shape: BatchShape  # of one row
    rows: int  # of a step, over all processes

    @property
    def compiled(self) -> bool:
        wanted = self.config.train.compile
        return self.hardware.on_gpu and self.dims.fused if wanted == "auto" else wanted

    @property
    def unshardable(self) -> str | None:
        """The setting that rules FSDP out, as that takes one dtype for all of a block's weights."""
        if self.config.model.quantization != "none":
            return "model.quantization"
        return "train.weight_dtype" if self.config.train.weight_dtype == "bf16" else None

    @cached_property
    def strategy(self) -> tuple[str, str]:
        """Its name, and the reason."""
        if (wanted := self.config.distributed.strategy) != "auto":
            return wanted, "distributed.strategy asks"
        if self.hardware.launcher_shards:
            return "fsdp", "the launcher asks"
        if self.hardware.processes == 1:
            return "single", "there is one process"
        if self.unshardable:
            return "ddp", f"{self.unshardable} rules fsdp out"
        peak = self._footprint("ddp").estimate(MicroBatchPlan(1, 0), SHORTEST_CHECK).peak
        if peak <= self._budget:
            return "ddp", "the model fits on one device"
        return "fsdp", "the model does not fit on one device"

    @property
    def refusal(self) -> str | None:
        """Why the settings cannot work on this model, in any amount of memory."""
        config, dims = self.config, self.dims
        checkpointing = config.memory.checkpointing
        if config.model.quantization != "none" and not config.lora.rank:
            return "model.quantization: 4-bit weights cannot be trained. Set lora.rank=16."
        if config.train.weight_dtype == "bf16" and not dims.storable:
            return "train.weight_dtype: this model has no plain layers to store in bf16. Use auto."
        if self.hardware.precision == "fp8" and (need := self._fp8_lacks):
            return f"train.precision: fp8 needs {need}. Use auto."
        if self.strategy[0] == "fsdp" and self.unshardable:
            return (
                f"{self.unshardable}: fsdp needs all of a block's weights in one dtype, and biases "
                "and norms are fp32. Set distributed.strategy=ddp, or leave this key out."
            )
        if checkpointing != "auto" and checkpointing > dims.blocks:
            return (
                f"memory.checkpointing: the model has {dims.blocks} blocks to recompute. "
                "Use auto, or at most that number."
            )
        if config.memory.offload == "activations" and not (checkpointing and dims.blocks):
            return (
                "memory.offload: the activations that it moves are the inputs of recomputed "
                "blocks, and there are none. Set memory.checkpointing=auto, or memory.offload=none."
            )
        return None

    @property
    def _fp8_lacks(self) -> str | None:
        model = self.dims
        if self.config.lora.rank:
            return "matrices that are trained, which LoRA's base is not"
        if not model.fused:
            return "a model on the fast path, and this one runs its own forward"
        sizes = (
            model.hidden_size,
            model.mlp_width,
            model.query_width,
            model.key_width,
            self.shape.seq_len,
        )
        if any(size % FP8_MULTIPLE for size in sizes):
            return f"data.max_length and the model's widths to be multiples of {FP8_MULTIPLE}"
        return None

    @cached_property
    def footprint(self) -> MemoryModel:
        return self._footprint(self.strategy[0])

    @cached_property
    def checked_length(self) -> int:
        """The tokens of an example that a parity check has room for."""
        length = self.shape.max_seqlen
        while length // 2 >= SHORTEST_CHECK:
            parts = self.footprint.estimate(MicroBatchPlan(1, 0), length)
            if parts._replace(activations=0).peak <= self._budget:
                break
            length //= 2
        return length

    def estimate(self, plan: MicroBatchPlan) -> MemoryEstimate:
        return self.footprint.estimate(plan, self.checked_length)

    @cached_property
    def smallest(self) -> MicroBatchPlan:
        return MicroBatchPlan(min(self._sizes()), max(self._recomputed()))

    @property
    def fits(self) -> bool:
        return RESERVED * self.estimate(self.smallest).peak <= (self.hardware.room or math.inf)

    def plans(self) -> list[MicroBatchPlan]:
        """Each is smaller than the one before, and the last is the smallest there is."""
        every = [
            MicroBatchPlan(size, blocks) for size in self._sizes() for blocks in self._recomputed()
        ]
        chosen, most = [], math.inf
        for plan in sorted(every, key=self.cost):
            parts = self.estimate(plan)
            if parts._replace(parity=0).peak <= self._budget and parts.activations <= most:
                chosen.append(plan)
                most = STEP_DOWN * parts.activations
        return list(dict.fromkeys([*chosen, self.smallest]))

    def cost(self, plan: MicroBatchPlan) -> float:
        """A step's seconds, roughly. A short last micro-batch is padded, and costs as much."""
        model, frozen = self.dims, bool(self.config.lora.rank)
        passes = model.num_layers + plan.checkpointing
        host = passes * (ADAPTED_LAUNCH_S_PER_BLOCK if frozen else LAUNCH_S_PER_BLOCK)
        tokens = plan.micro_batch_size * self.shape.seq_len
        tokens += TOKENS_PER_WEIGHT_BYTE * self.footprint.matrices.itemsize
        per_token = (4 if frozen else 6) * (model.num_layers * model.largest_block + model.head)
        per_token += 2 * plan.checkpointing * model.largest_block
        device = tokens * per_token / (USUAL_MFU * (self.hardware.flops or USUAL_FLOPS))
        # The two never overlap fully.
        return math.ceil(self._own_rows / plan.micro_batch_size) * math.hypot(host, device)

    @property
    def _own_rows(self) -> int:
        return math.ceil(self.rows / self.hardware.processes)

    @property
    def _budget(self) -> float:
        can_retry = self.hardware.processes == 1 and self.config.memory.preallocate
        return (FULL if can_retry else FULL_WITHOUT_RETRY) * (self.hardware.room or math.inf)

    def _footprint(self, strategy: str) -> MemoryModel:
        matrices = matrix_dtype(self.config, self.published)
        return MemoryModel(
            self.config,
            self.dims,
            torch.float32 if strategy == "fsdp" else matrices,
            self.shape.seq_len,
            self.hardware.precision,
            self.compiled,
            self.hardware.on_gpu,
            strategy,
            self.hardware.processes,
        )

    def _sizes(self) -> list[int]:
        if (wanted := self.config.train.micro_batch_size) != "auto":
            return [min(wanted, self._own_rows)]
        if not self.hardware.on_gpu:
            return [1]
        tokens = min(max(BUSY_ELEMENTS // self.dims.hidden_size, MIN_BUSY_TOKENS), MAX_TOKENS)
        sizes = range(1, min(max(tokens // self.shape.seq_len, 1), self._own_rows) + 1)
        # Of those that need as many micro-batches, the smallest.
        return sorted({math.ceil(self._own_rows / math.ceil(self._own_rows / s)) for s in sizes})

    def _recomputed(self) -> range:
        wanted, blocks = self.config.memory.checkpointing, self.dims.blocks
        if wanted == "auto":
            # Sharded blocks that kept their rounded weights would add up to a whole model.
            if not (self.strategy[0] == "fsdp" and self.footprint.rounded_weights):
                return range(blocks + 1)
            wanted = True
        count = blocks if wanted is True else min(wanted, blocks)
        return range(count, count + 1)
