"""Choose the parallel strategy and the micro-batch plan, by estimates of memory and of time."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple

import torch

from finetune.config import Config, with_values
from finetune.data.batch import BatchShape
from finetune.data.prefixes import SampledSteps
from finetune.memory import support
from finetune.memory.dims import ModelDims
from finetune.memory.estimate import CUBLAS_WORKSPACE_BYTES, MemoryEstimate, MemoryEstimator
from finetune.memory.exchanged import bytes_sent_per_step
from finetune.memory.settings import MicroBatchPlan, OffloadedPart
from finetune.memory.timing import TimeEstimator
from finetune.models.storage import matrix_dtype

# The fraction of memory that a plan may fill by estimate, with and without a warm-up to try it.
MAX_FILL, SAFE_FILL = 0.95, 0.9
MAX_EXACT_FILL = 0.97  # replaces MAX_FILL for dense fused blocks, whose estimate is the closest
RESERVED_PER_ALLOCATED = 1.03  # the caching allocator's overhead
# After an OOM, the next plan has at most this fraction of the failed one's activations.
STEP_DOWN = 0.85
MAX_SLOWDOWN = 1.01  # The smallest plan that is this close to the fastest is chosen.
GRAPHS_DO_NOT_FIT = "their memory does not fit beside the rest of the run's"

# A micro-batch whose tokens * hidden_size reaches this keeps a GPU busy while the host launches the
# next kernels, and a larger one is no faster. The tokens are clamped to the bounds below.
BUSY_ELEMENTS = 2**26
MIN_BUSY_TOKENS, MAX_TOKENS = 16384, 65536
MAX_CPU_TREE_TOKENS = 4096
MIN_TILE_TOKENS = 1024

# The first and the last parity check together may take this share of the training time.
MAX_PARITY_SHARE = 0.1
# A check is never cut below the first of these tokens for time, nor below the second for memory.
ALWAYS_AFFORDED_TOKENS, MIN_PARITY_SEQ_LEN = 2048, 128

Offload = tuple[OffloadedPart, ...]


class Hardware(NamedTuple):
    memory_bytes: int | None  # bytes on each device; None on a CPU that has no limit
    on_gpu: bool
    precision: str
    world_size: int
    launcher_fsdp: bool = False  # `accelerate launch` asks for FSDP.
    flops: float | None = None
    capability: tuple[int, int] = (8, 0)  # the GPU's compute capability
    host_bytes: int | None = None  # the host memory that a machine's ranks may take together
    local_world_size: int = 1


@dataclass(frozen=True)
class Planner:
    """Plans by arithmetic alone, so it needs no device and no weights."""

    config: Config
    dims: ModelDims
    checkpoint_dtype: torch.dtype | None
    hardware: Hardware
    shape: BatchShape  # of one row, which is two if its pair's sides cannot be packed
    batch_size: int  # rows per step, over all ranks
    steps: int | None = None  # None if the data is not known
    attention_backends: tuple[str, ...] = ()  # what the attention trial has chosen, if it has run
    trees: SampledSteps | None = None  # None unless prefixes are shared
    sharing_reason: str = ""

    @property
    def compiled(self) -> bool:
        requested = self.config.train.compile
        return self.hardware.on_gpu and self.dims.compiles if requested == "auto" else requested

    @cached_property
    def strategy(self) -> tuple[str, str]:
        """Return the parallel strategy's name, and the reason for it."""
        if (requested := self.config.distributed.strategy) != "auto":
            return requested, "distributed.strategy asks"
        if self.hardware.launcher_fsdp:
            return "fsdp", "the launcher asks"
        if self.hardware.world_size == 1:
            return "single", "there is one process"
        settings = {"distributed.strategy": "ddp"}
        if self.config.memory.offload == "auto":  # Sharding goes before offloading.
            settings["memory.offload"] = "none"
        ddp = replace(self, config=with_values(self.config, settings))
        # Whoever stores weights in fewer bits is short of memory, and accepts checkpointing.
        is_compact = ddp.estimator.quantized or self.config.train.weight_dtype == "bf16"
        plain_peak = ddp.estimator.estimate(MicroBatchPlan(1, 0), MIN_PARITY_SEQ_LEN).peak
        if plain_peak <= self._budget or (is_compact and ddp.fits):
            return "ddp", "the model fits on one device"
        return "fsdp", "the model does not fit on one device"

    @property
    def unsupported_reason(self) -> str | None:
        return support.unsupported_reason(self.estimator)

    @cached_property
    def estimator(self) -> MemoryEstimator:
        hardware = self.hardware
        return MemoryEstimator(
            self.config,
            self.dims,
            matrix_dtype(self.config, self.checkpoint_dtype),
            self.checkpoint_dtype,
            self.shape,
            hardware.precision,
            self.compiled,
            hardware.on_gpu,
            self.strategy[0],
            hardware.world_size,
            hardware.capability if hardware.on_gpu else None,
            self.attention_backends,
            self.trees,
        )

    def estimate(
        self, plan: MicroBatchPlan, cuda_graphs: bool = False, parity_seq_len: int | None = None
    ) -> MemoryEstimate:
        """Estimate a plan. CUDA graphs are included if the argument or the config demands them."""
        estimate = self._estimate(plan, parity_seq_len or self.parity_seq_len(plan))
        has_graphs = cuda_graphs or self.config.train.cuda_graphs is True
        return estimate.with_cuda_graphs() if has_graphs else estimate

    def step_seconds(self, plan: MicroBatchPlan) -> float:
        """Estimate a step's time. Only our own blocks are sure to be captured in CUDA graphs."""
        return self._timing.step_seconds(plan, self.dims.fused and not self.why_no_graphs(plan))

    def why_no_graphs(self, plan: MicroBatchPlan) -> str | None:
        """Return why a run with this plan does not try CUDA graphs, or None if it does."""
        train = self.config.train
        if train.cuda_graphs != "auto":
            return None if train.cuda_graphs else "train.cuda_graphs is false"
        obstacle = support.graphs_obstacle(self.estimator, "activations" in plan.offload)
        if obstacle or not train.fast_path:
            return obstacle or "train.fast_path is false"
        peak = self.estimate(plan, cuda_graphs=True).peak
        if self.hardware.world_size == 1:  # If the estimate is too low, the graphs are dropped.
            fits = RESERVED_PER_ALLOCATED * peak <= (self.hardware.memory_bytes or math.inf)
        else:
            fits = peak <= self._budget
        return None if fits else GRAPHS_DO_NOT_FIT

    @cached_property
    def parity_tokens(self) -> int:
        """Return how many tokens of a row a parity check has the time to compare."""
        tokens, least = self.shape.seq_len, max(self.config.parity.tokens, ALWAYS_AFFORDED_TOKENS)
        step_s = self._timing.step_seconds(MicroBatchPlan(1, 0), cuda_graphs=True)
        allowed_s = MAX_PARITY_SHARE * step_s * (self.steps or math.inf)
        while tokens > least and 2 * self._timing.reference_seconds(tokens) > allowed_s:
            tokens = max(tokens // 2, least)
        return tokens

    def parity_seq_len(self, plan: MicroBatchPlan) -> int:
        """Return how many tokens of an example a check has the time and the memory to compare."""
        bare = MicroBatchPlan(1, 0, offload=plan.offload)
        for length in self._parity_lengths:
            if self._estimate(bare, length)._replace(activations=0).peak <= self._budget:
                break
        return length

    def least_bytes(self, plan: MicroBatchPlan) -> float:
        """Return the memory in which a plan runs, with the shortest parity check."""
        peak = self.estimate(plan, parity_seq_len=self._parity_lengths[-1]).peak
        return RESERVED_PER_ALLOCATED * peak

    def room_between_steps(self, plan: MicroBatchPlan, cuda_graphs: bool) -> tuple[float, float]:
        """Return the planned memory that is free between steps, and how much more would fit."""
        estimate = self.estimate(plan, cuda_graphs)
        room = max(estimate.between_steps, 0 if estimate.cuda_graphs else estimate.activations)
        workspace = CUBLAS_WORKSPACE_BYTES * self.hardware.on_gpu
        spare = SAFE_FILL * (self.hardware.memory_bytes or 0) - estimate.peak
        return room - workspace, max(spare, 0)

    def host_bytes(self, plan: MicroBatchPlan) -> int:
        """Return the host memory that the first machine needs, to load or to train and save."""
        estimator = self.estimator
        offloaded = self.hardware.local_world_size * estimator.offloaded_bytes(plan)
        return max(estimator.loading_bytes, offloaded + estimator.export_bytes)

    def sent_bytes(self, plan: MicroBatchPlan) -> int:
        """Return what each rank sends to the others in a step."""
        micro_batches = math.ceil(self._timing.micro_batches(plan))
        return bytes_sent_per_step(self.estimator, self.estimator.trained_bytes, micro_batches)

    @cached_property
    def smallest(self) -> MicroBatchPlan:
        return self._smallest_of([each for group in self._offload_groups for each in group])

    @property
    def fits(self) -> bool:
        return self._is_accepted(self.smallest)

    @cached_property
    def best(self) -> MicroBatchPlan:
        return next(self.plans())

    def plans(self) -> Iterator[MicroBatchPlan]:
        """Yield the plans for the warm-up to try, the best first and `smallest` last."""
        plan = None
        for offloads in self._offload_groups:
            limit, last_resort = math.inf, self._smallest_of(offloads)
            if plan:  # Offloading is worth a try only if it beats the plan that has failed.
                limit = STEP_DOWN * self.estimate(plan).activations
            while following := self._best_of(offloads, limit):
                yield (plan := following)
                limit = STEP_DOWN * self.estimate(plan).activations
            # Several ranks cannot retry a parity check, so they offload before they overfill.
            may_overfill = self.hardware.world_size == 1 or offloads is self._offload_groups[-1]
            if plan != last_resort and may_overfill and self._is_accepted(last_resort):
                yield (plan := last_resort)
        if plan is None:
            yield self.smallest

    def more_memory(self) -> tuple[float, float] | None:
        """Return the bytes in which the run is fastest and its speed-up there, if it has one."""
        ample = replace(self, hardware=self.hardware._replace(memory_bytes=None))
        speed_up = self.step_seconds(self.best) / ample.step_seconds(ample.best)
        if speed_up <= MAX_SLOWDOWN or not self.hardware.on_gpu:
            return None
        return ample._peak(ample.best) / self._fill, speed_up

    def _best_of(self, offloads: list[Offload], max_activations: float) -> MicroBatchPlan | None:
        """Return the smallest plan that fits and is about as fast as the fastest that does."""

        def fits(plan: MicroBatchPlan, needs_graphs: bool) -> bool:
            estimate = self.estimate(plan)._replace(parity=0)
            if estimate.peak > self._budget or estimate.activations > max_activations:
                return False
            return not (needs_graphs and self.why_no_graphs(plan))

        counts, seconds = self._checkpoint_counts(), {}
        for size, offload, graphs in product(self._batch_sizes(), offloads, (False, True)):
            for tiles in self._tile_counts(size):
                # Each further checkpointed block takes time and saves memory, so the fewest win.
                plans = [MicroBatchPlan(size, n, tiles if n else 1, offload) for n in counts]
                first = 0
                if not fits(plans[0], graphs):
                    first = bisect_left(plans, True, 1, key=partial(fits, needs_graphs=graphs))
                # With all blocks checkpointed, only one kind of them has to be compiled.
                for plan in (plans[first], plans[-1]) if first < len(plans) else ():
                    if self._fits_host(plan) and fits(plan, graphs):
                        seconds[plan] = self.step_seconds(plan)

        def sort_key(plan: MicroBatchPlan) -> tuple[float, ...]:
            """Order plans by the parts that they offload, and only then by their memory."""
            activations = self.estimate(plan).activations
            return len(plan.offload), self._peak(plan), activations, seconds[plan]

        allowed = MAX_SLOWDOWN * min(seconds.values(), default=0)
        return min((p for p in seconds if seconds[p] <= allowed), key=sort_key, default=None)

    def _smallest_of(self, offloads: list[Offload]) -> MicroBatchPlan:
        size, count = min(self._batch_sizes()), max(self._checkpoint_counts())
        tile_counts = self._tile_counts(size) if count else [1]
        plans = [MicroBatchPlan(size, count, *rest) for rest in product(tile_counts, offloads)]
        return min([p for p in plans if self._fits_host(p)] or plans[:1], key=self.least_bytes)

    def _is_accepted(self, plan: MicroBatchPlan) -> bool:
        return self.least_bytes(plan) <= (self.hardware.memory_bytes or math.inf)

    def _fits_host(self, plan: MicroBatchPlan) -> bool:
        return self.host_bytes(plan) <= (self.hardware.host_bytes or math.inf)

    def _peak(self, plan: MicroBatchPlan) -> int:
        return self.estimate(plan, cuda_graphs=not self.why_no_graphs(plan)).peak

    @cached_property
    def _offload_groups(self) -> list[list[Offload]]:
        """Return the choices of what to offload. A group is used only if none before it fits."""
        config, dims, requested = self.config, self.dims, self.config.memory.offload
        is_frozen = config.lora.rank and dims.frozen_table_params and self.strategy[0] != "fsdp"
        table: Offload = ("embedding",) if is_frozen and self.hardware.on_gpu else ()
        if requested == "all":
            return [[(*table, "activations", "optimizer")]]
        if requested != "auto":
            return [[() if requested == "none" else (requested,)]]
        if not self.hardware.on_gpu:  # The host's memory is the device's.
            return [[()]]
        inputs: list[Offload] = [()]
        if max(self._checkpoint_counts()) and config.train.cuda_graphs is not True:
            inputs.append(("activations",))
        hidden_by_compute = [table + each for each in inputs if table + each]
        with_moments: list[Offload] = [(*table, *each, "optimizer") for each in inputs]
        groups: list[list[Offload]] = [[()], hidden_by_compute, with_moments]
        return [group for group in groups if group]

    @cached_property
    def _parity_lengths(self) -> list[int]:
        lengths = [min(self.shape.max_seqlen, self.parity_tokens)]
        while lengths[-1] // 2 >= MIN_PARITY_SEQ_LEN:
            lengths.append(lengths[-1] // 2)
        return lengths

    @cached_property
    def _estimate(self) -> Callable[[MicroBatchPlan, int], MemoryEstimate]:
        return cache(self.estimator.estimate)

    @cached_property
    def _timing(self) -> TimeEstimator:
        return TimeEstimator(self.estimator, self._rows_per_rank, self.hardware.flops)

    @property
    def _rows_per_rank(self) -> int:
        return math.ceil(self.batch_size / self.hardware.world_size)

    @property
    def _budget(self) -> float:
        return self._fill * (self.hardware.memory_bytes or math.inf)

    @property
    def _fill(self) -> float:
        if self.hardware.world_size > 1 or not self.config.memory.preallocate:
            return SAFE_FILL
        return MAX_EXACT_FILL if self.dims.fused and not self.dims.tracer else MAX_FILL

    def _tile_counts(self, micro_batch_size: int) -> list[int]:
        if not any(map(self.dims.is_tiled, range(self.dims.num_blocks))):
            return [1]
        most = max(self.estimator.tokens(micro_batch_size) // MIN_TILE_TOKENS, 1)
        return [2**power for power in range(most.bit_length())]

    def _batch_sizes(self) -> list[int]:
        rows = self._rows_per_rank
        if (requested := self.config.train.micro_batch_size) != "auto":
            return [min(requested, rows)]
        if not (self.hardware.on_gpu or self.trees):
            return [1]
        tokens = min(max(BUSY_ELEMENTS // self.dims.hidden_size, MIN_BUSY_TOKENS), MAX_TOKENS)
        if self.dims.experts:  # Each expert's matmul gets only a share of the tokens.
            tokens = MAX_TOKENS
        tokens = tokens if self.hardware.on_gpu else MAX_CPU_TREE_TOKENS
        sizes = range(
            1, min(max(tokens // self.shape.seq_len // self.shape.batch_size, 1), rows) + 1
        )
        if self.trees:  # Among sizes that give the same tree, keep the smallest.
            return sorted({self.estimator.tokens(size): size for size in sizes[::-1]}.values())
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
