"""Choose the parallel strategy, the micro-batch size and activation checkpointing, by estimate."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from finetune.config import Config
from finetune.data.batch import BatchShape
from finetune.memory.dims import ModelDims
from finetune.memory.estimate import MemoryEstimate, MemoryEstimator
from finetune.memory.settings import MicroBatchPlan
from finetune.models.storage import matrix_dtype
from finetune.ops.kernels.quantization import FP8_MULTIPLE

# The fraction of memory that a plan may fill by estimate. Several ranks cannot retry after an OOM.
MAX_FILL, SAFE_FILL = 0.95, 0.9
RESERVED_PER_ALLOCATED = 1.03  # the caching allocator's overhead
# After an OOM, the next plan has at most this fraction of the failed one's activations.
STEP_DOWN = 0.85
MIN_PARITY_SEQ_LEN = 128
GRAPHS_DO_NOT_FIT = "their memory does not fit beside the rest of the run's"

# A micro-batch whose tokens * hidden_size reaches this keeps a GPU busy while the host launches the
# next kernels, and a larger one is no faster. The tokens are clamped to the bounds below.
BUSY_ELEMENTS = 2**26
MIN_BUSY_TOKENS, MAX_TOKENS = 16384, 65536
# A micro-batch takes as long as the slower of two: the host, which launches each block's kernels,
# and the GPU, which also reads the weights once. That read is counted as extra tokens.
LAUNCH_S_PER_BLOCK, LORA_LAUNCH_S_PER_BLOCK = 0.003, 0.006
TOKENS_PER_WEIGHT_BYTE = 150
DEFAULT_FLOPS = 150e12  # for a GPU whose peak rate is unknown
TYPICAL_MFU = 0.5


class Hardware(NamedTuple):
    memory_bytes: int | None  # bytes on each device; None on a CPU that has no limit
    on_gpu: bool
    precision: str
    world_size: int
    launcher_fsdp: bool = False  # `accelerate launch` asks for FSDP.
    flops: float | None = None


@dataclass(frozen=True)
class Planner:
    """Plans by arithmetic alone, so it needs no device and no weights."""

    config: Config
    dims: ModelDims
    checkpoint_dtype: torch.dtype | None
    hardware: Hardware
    shape: BatchShape  # with a batch size of 1
    batch_size: int  # rows per step, over all ranks

    @property
    def compiled(self) -> bool:
        requested = self.config.train.compile
        return self.hardware.on_gpu and self.dims.compiles if requested == "auto" else requested

    @property
    def _fsdp_blocker(self) -> str | None:
        """Return the config key, if any, that rules out FSDP by giving a block mixed dtypes."""
        if self.dims.published_format != "none":
            return "model.name"
        if self.config.model.quantization != "none":
            return "model.quantization"
        return "train.weight_dtype" if self.config.train.weight_dtype == "bf16" else None

    @cached_property
    def strategy(self) -> tuple[str, str]:
        """Return the parallel strategy's name, and the reason for it."""
        if (requested := self.config.distributed.strategy) != "auto":
            return requested, "distributed.strategy asks"
        if self.hardware.launcher_fsdp:
            return "fsdp", "the launcher asks"
        if self.hardware.world_size == 1:
            return "single", "there is one process"
        if self._fsdp_blocker:
            return "ddp", f"{self._fsdp_blocker} rules fsdp out"
        peak = self._make_estimator("ddp").estimate(MicroBatchPlan(1, 0), MIN_PARITY_SEQ_LEN).peak
        if peak <= self._budget:
            return "ddp", "the model fits on one device"
        return "fsdp", "the model does not fit on one device"

    @property
    def unsupported_reason(self) -> str | None:
        """Return why the settings cannot work on this model, whatever the memory, or None."""
        config, dims = self.config, self.dims
        checkpointing = config.memory.checkpointing
        if config.model.quantization != "none" and not config.lora.rank:
            weights = "fp8" if config.model.quantization == "fp8" else "4-bit"
            return f"model.quantization: {weights} weights cannot be trained. Set lora.rank=16."
        if config.model.quantization == "fp8" and dims.published_format != "none":
            return "model.quantization: a 4-bit checkpoint cannot be put in fp8. Use none."
        if config.model.quantization == "fp8" and self.hardware.precision in ("fp16", "fp32"):
            return "model.quantization: fp8 runs only with bf16. Set train.precision=bf16."
        if config.lora.rank and self.hardware.precision == "fp8":
            return (
                "train.precision: fp8 needs matrices that are trained, which LoRA's base is not. "
                "Use auto, and set model.quantization=fp8."
            )
        if config.train.weight_dtype == "bf16" and not dims.storable_params:
            return "train.weight_dtype: this model has no plain layers to store in bf16. Use auto."
        if self.hardware.precision == "fp8" and (need := self._unmet_fp8_requirement):
            return f"train.precision: fp8 needs {need}. Use auto."
        if self.strategy[0] == "fsdp" and dims.published_format != "none":
            return (
                "model.name: fsdp cannot shard a 4-bit checkpoint. Set distributed.strategy=ddp, "
                "or give the unquantized model."
            )
        if self.strategy[0] == "fsdp" and self._fsdp_blocker:
            return (
                f"{self._fsdp_blocker}: fsdp needs all of a block's weights in one dtype, and "
                "biases and norms are fp32. Set distributed.strategy=ddp, or leave this key out."
            )
        if checkpointing != "auto" and checkpointing > dims.num_blocks:
            return (
                f"memory.checkpointing: the model has {dims.num_blocks} blocks to recompute. "
                "Use auto, or at most that number."
            )
        if config.train.cuda_graphs is True and (obstacle := self._graphs_obstacle):
            return f"train.cuda_graphs: they cannot be used, as {obstacle}. Use auto."
        if config.memory.offload == "activations" and not (checkpointing and dims.num_blocks):
            return (
                "memory.offload: the activations that it moves are the inputs of recomputed "
                "blocks, and there are none. Set memory.checkpointing=auto, or memory.offload=none."
            )
        return None

    @property
    def _unmet_fp8_requirement(self) -> str | None:
        dims = self.dims
        if not dims.fast:
            return "a model on the fast path, and this one runs its own forward"
        if not dims.fused:
            return "our fused blocks, and this model runs its own"
        if dims.experts:
            return "a dense model, as the experts' grouped matmuls have no fp8 kernel"
        sizes = dims.hidden_size, dims.intermediate_size, dims.q_size, dims.kv_size
        if any(size % FP8_MULTIPLE for size in (*sizes, self.shape.seq_len)):
            return f"data.max_length and the model's widths to be multiples of {FP8_MULTIPLE}"
        return None

    @property
    def _graphs_obstacle(self) -> str | None:
        if not self.hardware.on_gpu:
            return "there is no GPU"
        if self.strategy[0] == "fsdp":
            return "fsdp gathers and frees each block's weights from the host"
        if self.config.memory.offloads("activations"):
            return "memory.offload moves activations to the host"
        return None

    def why_no_graphs(self, plan: MicroBatchPlan) -> str | None:
        """Return why a run with this plan does not try CUDA graphs, or None if it does."""
        train = self.config.train
        if train.cuda_graphs != "auto":
            return None if train.cuda_graphs else "train.cuda_graphs is false"
        if self._graphs_obstacle or not train.fast_path:
            return self._graphs_obstacle or "train.fast_path is false"
        peak = self.estimate(plan, cuda_graphs=True).peak
        if self.hardware.world_size == 1:  # If the estimate is too low, the graphs are dropped.
            fits = RESERVED_PER_ALLOCATED * peak <= (self.hardware.memory_bytes or math.inf)
        else:
            fits = peak <= self._budget
        return None if fits else GRAPHS_DO_NOT_FIT

    @cached_property
    def estimator(self) -> MemoryEstimator:
        return self._make_estimator(self.strategy[0])

    @cached_property
    def parity_seq_len(self) -> int:
        """Return how many tokens of an example the parity check has the memory to compare."""
        length = self.shape.max_seqlen
        while length // 2 >= MIN_PARITY_SEQ_LEN:
            estimate = self.estimator.estimate(MicroBatchPlan(1, 0), length)
            if estimate._replace(activations=0).peak <= self._budget:
                break
            length //= 2
        return length

    def estimate(
        self, plan: MicroBatchPlan, cuda_graphs: bool = False, parity_seq_len: int | None = None
    ) -> MemoryEstimate:
        """Estimate a plan. CUDA graphs are included if the argument or the config demands them."""
        estimate = self.estimator.estimate(plan, parity_seq_len or self.parity_seq_len)
        has_graphs = cuda_graphs or self.config.train.cuda_graphs is True
        return estimate.with_cuda_graphs() if has_graphs else estimate

    @cached_property
    def smallest(self) -> MicroBatchPlan:
        return MicroBatchPlan(min(self._batch_sizes()), max(self._checkpoint_counts()))

    @property
    def fits(self) -> bool:
        reserved = RESERVED_PER_ALLOCATED * self.estimate(self.smallest).peak
        return reserved <= (self.hardware.memory_bytes or math.inf)

    def plans(self) -> list[MicroBatchPlan]:
        """Return the plans for the warm-up to try: the fastest that fits, then smaller ones."""
        sizes, counts = self._batch_sizes(), self._checkpoint_counts()
        candidates = [MicroBatchPlan(size, count) for size in sizes for count in counts]
        chosen, limit = [], math.inf
        for plan in sorted(candidates, key=self.step_seconds):
            estimate = self.estimate(plan)
            if estimate._replace(parity=0).peak <= self._budget and estimate.activations <= limit:
                chosen.append(plan)
                limit = STEP_DOWN * estimate.activations
        return list(dict.fromkeys([*chosen, self.smallest]))

    def step_seconds(self, plan: MicroBatchPlan) -> float:
        """Estimate a step's time. A short last micro-batch is padded, so it counts as full."""
        dims, frozen = self.dims, bool(self.config.lora.rank)
        passes = dims.num_layers + plan.checkpointing
        host = passes * (LORA_LAUNCH_S_PER_BLOCK if frozen else LAUNCH_S_PER_BLOCK)
        tokens = plan.micro_batch_size * self.shape.seq_len

        def flops_per_token(block_params: int) -> int:
            params = dims.num_layers * block_params + dims.lm_head_params
            return (4 if frozen else 6) * params + 2 * plan.checkpointing * block_params

        # A token meets only its own experts, but every micro-batch reads all of them.
        flops = tokens * flops_per_token(max((b.active_params for b in dims.blocks), default=0))
        read_tokens = TOKENS_PER_WEIGHT_BYTE * self.estimator.matrix_dtype.itemsize
        flops += read_tokens * flops_per_token(dims.block_params)
        device = flops / (TYPICAL_MFU * (self.hardware.flops or DEFAULT_FLOPS))
        # The host and the GPU never overlap fully, so this is a little more than their maximum.
        return math.ceil(self._rows_per_rank / plan.micro_batch_size) * math.hypot(host, device)

    @property
    def _rows_per_rank(self) -> int:
        return math.ceil(self.batch_size / self.hardware.world_size)

    @property
    def _budget(self) -> float:
        can_retry = self.hardware.world_size == 1 and self.config.memory.preallocate
        return (MAX_FILL if can_retry else SAFE_FILL) * (self.hardware.memory_bytes or math.inf)

    def _make_estimator(self, strategy: str) -> MemoryEstimator:
        dtype = matrix_dtype(self.config, self.checkpoint_dtype)
        return MemoryEstimator(
            self.config,
            self.dims,
            torch.float32 if strategy == "fsdp" else dtype,
            self.checkpoint_dtype,
            self.shape.seq_len,
            self.hardware.precision,
            self.compiled,
            self.hardware.on_gpu,
            strategy,
            self.hardware.world_size,
        )

    def _batch_sizes(self) -> list[int]:
        rows = self._rows_per_rank
        if (requested := self.config.train.micro_batch_size) != "auto":
            return [min(requested, rows)]
        if not self.hardware.on_gpu:
            return [1]
        tokens = min(max(BUSY_ELEMENTS // self.dims.hidden_size, MIN_BUSY_TOKENS), MAX_TOKENS)
        if self.dims.experts:  # Each expert's matmul gets only a share of the tokens.
            tokens = MAX_TOKENS
        sizes = range(1, min(max(tokens // self.shape.seq_len, 1), rows) + 1)
        # Among sizes that need the same number of micro-batches, keep the smallest.
        return sorted({math.ceil(rows / math.ceil(rows / size)) for size in sizes})

    def _checkpoint_counts(self) -> range:
        requested, blocks = self.config.memory.checkpointing, self.dims.num_blocks
        if requested == "auto":
            # Under FSDP, weight copies saved by every block would add up to an unsharded model.
            if not (self.strategy[0] == "fsdp" and self.estimator.cast_weight_bytes):
                return range(blocks + 1)
            requested = True
        count = blocks if requested is True else min(requested, blocks)
        return range(count, count + 1)
