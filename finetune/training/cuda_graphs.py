"""Capture GPU work as CUDA graphs, so that the host launches each with one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from finetune.config.schema import TrainConfig
from finetune.data.batch import (
    IGNORE_INDEX,
    BatchShape,
    count_trained_tokens,
    examples_of,
    round_up_to_tile,
)
from finetune.data.examples import Rows
from finetune.data.packing.sampler import Sampler
from finetune.data.prefixes import Merging, trees

SAMPLED_ROWS, SAMPLED_MICRO_BATCHES, SAMPLED_STEPS = 256, 1024, 16
QUANTILES = (0.2, 0.6, 0.99)
MIN_SPACING = 1 / 32  # Sizes closer than this share of a micro-batch are not worth two graphs.


class CudaGraphs:
    """Named graphs that share one memory pool, which nothing outside them can use.

    One graph overwrites another's intermediate tensors. So whatever outlives a replay, inputs and
    results alike, must be allocated before the capture and keep its address. A tensor that a
    capture allocates is safe only from the graphs that are captured while it lives.

    A name can have graphs of several sizes, each of which also serves every smaller size.
    """

    def __init__(self, device: torch.device) -> None:
        self.peak_bytes = 0  # what a replay uses, which the allocator does not count as allocated
        self._device = device
        self._outside_bytes = 0  # what was allocated outside the pool at the first capture
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[str, dict[int, torch.cuda.CUDAGraph]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._graphs

    def capture(self, name: str, work: Callable[[], None], size: int = 0) -> None:
        """Record the kernels that `work` launches, without running them. It must have run before.

        If this raises, the GPU and its random generator can still be used without graphs.
        """
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream), _own_cublas_workspaces():
            self._outside_bytes = self._outside_bytes or torch.cuda.memory_allocated(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            # NCCL's watchdog thread makes calls that the default mode would take for errors.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with _refusing_to_synchronize():
                    work()
            except BaseException:
                self._abandon(graph)
                raise
            graph.capture_end()
        self._graphs.setdefault(name, {})[size] = graph
        peak = torch.cuda.max_memory_allocated(self._device)
        self.peak_bytes = max(self.peak_bytes, peak - self._outside_bytes)

    def replay(self, name: str, size: int = 0) -> None:
        graphs = self._graphs[name]
        graphs[min(captured for captured in graphs if captured >= size)].replay()

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of an empty graph.
            with suppress(RuntimeError):
                return graph.capture_end()
            # CUDA has invalidated the capture, and PyTorch 2.11 then leaves its allocator and its
            # random generator in capture mode. Only a capture that ends well resets the generator.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
                torch._C._cuda_releasePool(self._stream.device_index, self._pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """Have a capture take cuBLAS's workspaces from its pool, and give them back afterwards.

    PyTorch would keep them for the life of the process, even after the graphs are dropped.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """Have PyTorch raise before it waits for the GPU, which would invalidate a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def scored_sizes(rows: Rows, shape: BatchShape, config: TrainConfig) -> list[int]:
    """Return the sizes of `Batch.scored` to capture a graph for, the largest first.

    The LM head runs only on trained tokens, whose number varies, and a graph has fixed shapes. The
    sizes are quantiles of that number in random micro-batches, and the whole micro-batch.
    """
    tokens = shape.batch_size * shape.seq_len
    trained = (
        _trained_in_trees(rows, shape, config) if shape.shared else _trained_in_rows(rows, shape)
    )
    sizes = [tokens]
    for size in map(round_up_to_tile, np.quantile(trained, QUANTILES[::-1])):
        if 0 < size <= sizes[-1] - MIN_SPACING * tokens:
            sizes.append(size)
    return sizes


def _trained_in_rows(rows: Rows, shape: BatchShape) -> list[int]:
    rng = np.random.default_rng(0)
    sample = rng.choice(len(rows), min(len(rows), SAMPLED_ROWS), replace=False)
    per_row = [count_trained_tokens([rows[int(index)]]) for index in sample]
    return rng.choice(per_row, (SAMPLED_MICRO_BATCHES, shape.batch_size)).sum(1).tolist()


def _trained_in_trees(rows: Rows, shape: BatchShape, config: TrainConfig) -> list[int]:
    sampler, merging, counts = Sampler(rows, config), Merging.of(config.objective), []
    for step in range(1, min(sampler.steps_per_epoch, SAMPLED_STEPS) + 1):
        for tree in trees(examples_of(sampler.rows(step)), shape.seq_len, merging):
            is_trained = np.zeros(shape.seq_len, bool)
            for index, _, path in tree.paths():
                is_trained[path[:-1]] |= tree.examples[index].labels[1:] != IGNORE_INDEX
            counts.append(int(is_trained.sum()))
    return counts
