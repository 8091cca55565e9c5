"""Host memory: how much there is, and page-locked blocks of it for fast copies to a GPU."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch
from torch import Tensor

from finetune.memory.allocator import GIB
from finetune.utils import cgroups, watchdog
from finetune.utils.errors import RunError, first_line

BLOCK_BYTES = 2**28  # page-locked at a time
ALIGNMENT = 256


def host_bytes() -> int:
    """Return the free memory. A container or a Slurm job may have only some of its host's."""
    available, allowed = psutil.virtual_memory().available, cgroups.free_bytes()
    return available if allowed is None else min(available, allowed)


def neighbours() -> int:
    """The processes that share this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class HostArena:
    """`pin_memory` would round each size up to a power of two, and fault the pages in under the
    driver's lock, which halts training.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._locked: list[Tensor] = []
        weakref.finalize(self, _unlock, self._locked, device).atexit = False

    def carve(self, sizes: Sequence[int]) -> list[Tensor]:
        """Zeroed bytes."""
        padded = [-(-max(size, 1) // ALIGNMENT) * ALIGNMENT for size in sizes]
        made, free = [], torch.empty(0)
        for index, (size, room) in enumerate(zip(sizes, padded, strict=True)):
            if room > len(free):
                free = self._block(_leading_sum(padded[index:], BLOCK_BYTES))
            made.append(free[:size])
            free = free[room:]
        return made

    def zeros_like(self, forms: Sequence[Tensor], key: str) -> list[Tensor]:
        """`key` is the setting that asks for them."""
        sizes = [form.nbytes for form in forms]
        try:
            if sum(sizes) > (room := host_bytes()):
                raise MemoryError(f"{room / GIB:.1f} GiB are free")
            carved = zip(self.carve(sizes), forms, strict=True)
            return [piece.view(form.dtype).view(form.shape) for piece, form in carved]
        except (MemoryError, OSError, RuntimeError) as error:
            raise RunError(
                f"{key}: the host has no room for {sum(sizes) / GIB:.1f} GiB "
                f"({first_line(error)}). Set train.optimizer_state=8bit, or use a larger machine."
            ) from None

    def release(self) -> None:
        _unlock(self._locked, self._device)

    def _block(self, size: int) -> Tensor:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # fewer pages to lock
        block = torch.frombuffer(pages, dtype=torch.uint8)
        with watchdog.saving():  # a save waits for the blocks of a checkpoint's snapshot
            ctypes.memset(block.data_ptr(), 0, size)
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):  # a new thread starts on GPU 0
                runtime = torch.cuda.cudart()
                torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), size, 0))
            self._locked.append(block)
        return block


def _leading_sum(sizes: Sequence[int], most: int) -> int:
    """Of as many as stay under `most`, and at least one."""
    total = sizes[0]
    for size in sizes[1:]:
        if total + size > most:
            break
        total += size
    return total


def _unlock(blocks: list[Tensor], device: torch.device) -> None:
    while blocks:
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(blocks[-1].data_ptr())
        blocks.pop()
