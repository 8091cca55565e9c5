"""Probe, fill and read the CUDA caching allocator."""

import gc
import logging
from contextlib import suppress

import torch

from finetune.utils.device import GIB
from finetune.utils.errors import first_line

log = logging.getLogger(__name__)

MIB = 2**20
SPARE_SHARE = 0.01


def probe_allocator(device: torch.device, ours: bool) -> None:
    """Make the first allocation. `ours`: expandable segments were our request, not the user's."""
    try:
        probe = torch.empty(1, device=device)
    except RuntimeError as error:
        if not ours:
            raise
        # WSL2 and some virtual GPUs lack the driver calls.
        log.warning("allocator: expandable segments do not work here (%s)", first_line(error))
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        probe = torch.empty(1, device=device)
    expandable = any(segment["is_expandable"] for segment in _segments())
    log.info("allocator: %s segments", "expandable" if expandable else "fixed")
    del probe


def _segments() -> list[dict[str, object]]:
    return torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []


def release() -> None:
    """Hand what is cached back to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def available_bytes(device: torch.device) -> int:
    """What this process holds, and what it could still get."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def enforce_limit(device: torch.device, limit_gib: float) -> None:
    """The allocator then fails as it would on a smaller GPU. CUDA's own context is not counted."""
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(limit_gib * GIB / total, 1.0), device.index)


def reserve_spare(device: torch.device, small_mib: int) -> None:
    """Grow both of the allocator's pools a little past the rehearsal's needs.

    The reference runs examples at their own lengths, so its blocks differ from check to check.
    Those of up to 1 MiB come from a pool of their own, which training barely uses.
    """
    held = []
    for pool, block, spare in (
        ("small_pool", MIB, small_mib * MIB),
        ("large_pool", 20 * MIB, SPARE_SHARE * torch.cuda.memory_reserved(device)),
    ):
        key = f"reserved_bytes.{pool}.current"
        goal = torch.cuda.memory_stats(device)[key] + spare
        with suppress(torch.OutOfMemoryError):  # then the pools have all that there is
            while (
                torch.cuda.get_allocator_backend() == "native"
                and torch.cuda.memory_stats(device)[key] < goal
            ):
                held.append(torch.empty(block, dtype=torch.uint8, device=device))


class MemoryMeter:
    """The peaks since it was made, and the allocator's requests to the driver since the first
    step that it saw.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._requests_by_step_1: int | None = None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def metrics(self) -> dict[str, float]:
        if self.device.type != "cuda":
            return {}
        stats = torch.cuda.memory_stats(self.device)
        if self._requests_by_step_1 is None:
            self._requests_by_step_1 = stats["num_device_alloc"]
        return {
            "memory/allocated_gib": stats["allocated_bytes.all.peak"] / GIB,
            "memory/reserved_gib": stats["reserved_bytes.all.peak"] / GIB,
            "memory/driver_allocations": stats["num_device_alloc"] - self._requests_by_step_1,
        }
