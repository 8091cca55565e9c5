"""Capture GPU work as CUDA graphs, so that the host launches each with one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch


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

    def capture(self, name: str, work: Callable[[], object], size: int = 0) -> None:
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
