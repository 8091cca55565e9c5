"""Probe, fill and read the CUDA caching allocator."""

import gc
import logging
from contextlib import suppress

import torch

from finetune.utils.device import GIB
from finetune.utils.errors import first_line

log = logging.getLogger(__name__)

MIB = 2**20
SPARE_FRACTION = 0.01


def probe_allocator(device: torch.device, expandable_requested: bool) -> None:
    """Make the first allocation. If it fails, drop expandable segments unless the user set them."""
    try:
        probe = torch.empty(1, device=device)
    except RuntimeError as error:
        if not expandable_requested:
            raise
        # WSL2 and some virtual GPUs lack the driver calls.
        log.warning("allocator: expandable segments do not work here (%s)", first_line(error))
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        probe = torch.empty(1, device=device)
    segments = torch.cuda.memory_snapshot() if _is_native() else []
    expandable = any(segment["is_expandable"] for segment in segments)
    log.info("allocator: %s segments", "expandable" if expandable else "fixed")
    del probe


def _is_native() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def release() -> None:
    """Return cached GPU memory to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def available_bytes(device: torch.device) -> int:
    """Return the free GPU memory, plus what this process has already reserved."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def enforce_limit(device: torch.device, limit_gib: float) -> None:
    """Make the allocator fail as it would on a smaller GPU. The CUDA context is not counted."""
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(limit_gib * GIB / total, 1.0), device.index)


def reserve_spare(device: torch.device, small_mib: int) -> None:
    """Grow both of the allocator's pools a little past what the warm-up needed.

    The parity reference runs examples at their own lengths, so its allocations differ from check
    to check. Those of up to 1 MiB come from the small pool, which training barely uses.
    """
    fillers = []
    for pool, block, spare in (
        ("small_pool", MIB, small_mib * MIB),
        ("large_pool", 20 * MIB, SPARE_FRACTION * torch.cuda.memory_reserved(device)),
    ):
        key = f"reserved_bytes.{pool}.current"
        # An allocation that fails would first release all that the warm-up has reserved.
        goal = torch.cuda.memory_stats(device)[key] + min(spare, _unreserved(device) - 2 * block)
        with suppress(torch.OutOfMemoryError):  # Another process may have taken the memory.
            while _is_native() and torch.cuda.memory_stats(device)[key] < goal:
                fillers.append(torch.empty(block, dtype=torch.uint8, device=device))


def _unreserved(device: torch.device) -> float:
    """Return how much more the allocator may take, from the GPU and under `enforce_limit`."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
    return min(free, allowed - torch.cuda.memory_reserved(device))


class MemoryMeter:
    """Reports peak memory since its creation, and driver allocations since its first report.

    `graph_bytes` is the memory that CUDA graphs hold for their tensors, which counts as allocated.
    """

    def __init__(self, device: torch.device, graph_bytes: int = 0) -> None:
        self.device = device
        self._graph_bytes = graph_bytes
        self._initial_allocations: int | None = None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def metrics(self) -> dict[str, float]:
        if self.device.type != "cuda":
            return {}
        stats = torch.cuda.memory_stats(self.device)
        if self._initial_allocations is None:
            self._initial_allocations = stats["num_device_alloc"]
        return {
            "memory/allocated_gib": (stats["allocated_bytes.all.peak"] + self._graph_bytes) / GIB,
            "memory/reserved_gib": stats["reserved_bytes.all.peak"] / GIB,
            "memory/driver_allocations": stats["num_device_alloc"] - self._initial_allocations,
        }
