"""Host memory: how much there is, and page-locked blocks of it for fast copies to a GPU."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from finetune.utils import watchdog
from finetune.utils.device import GIB
from finetune.utils.errors import InputError, RunError, first_line

PROC = Path("/proc/self")


class _Files(NamedTuple):
    limit: str
    usage: str
    stat_prefix: str  # of the entries of memory.stat that count the groups below too


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = _Files("memory.max", "memory.current", "")


def free_bytes() -> int | None:
    """Return the room under the tightest limit, or None if no limit is found.

    Slurm puts the limit on the job's group, and the process in a group some levels below it.
    """
    rooms = []
    for folder, files in _memory_groups():
        with suppress(OSError, ValueError):  # no limit is a missing file, or the word "max"
            rooms.append(int((folder / files.limit).read_text()) - _used_bytes(folder, files))
    return max(min(rooms), 0) if rooms else None


def _used_bytes(folder: Path, files: _Files) -> int:
    """Return what all processes of a group use, less the page cache, which the kernel can evict."""
    try:
        stat = dict(line.split() for line in _lines(folder / "memory.stat"))
        cache = sum(int(stat[f"{files.stat_prefix}{age}_file"]) for age in ("active", "inactive"))
        return max(int((folder / files.usage).read_text()) - cache, 0)
    except (OSError, ValueError, KeyError):
        return psutil.Process().memory_info().rss


def _memory_groups() -> Iterator[tuple[Path, _Files]]:
    """Yield the folder of this process's group, and those of its ancestors that are mounted."""
    paths = {}
    for line in _lines(PROC / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths[_V1 if controllers else _V2] = Path(path)
    for line in _lines(PROC / "mountinfo"):
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        is_v1 = kind == "cgroup" and "memory" in options
        files = _V1 if is_v1 else _V2
        if (is_v1 or kind == "cgroup2") and (own := paths.get(files)):
            # A container may have only its own part of the hierarchy mounted.
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from ((mount / folder, files) for folder in (inside, *inside.parents))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").split("\n")[:-1]
    except OSError:
        return []


BLOCK_BYTES = 2**28  # page-locked at a time
ALIGNMENT = 256


def host_bytes() -> int:
    """Return the free memory. A container or a Slurm job may have only some of its host's."""
    available, allowed = psutil.virtual_memory().available, free_bytes()
    return available if allowed is None else min(available, allowed)


def local_world_size() -> int:
    if not (text := os.environ.get("LOCAL_WORLD_SIZE", "1")).isdecimal():
        raise InputError(f"LOCAL_WORLD_SIZE is {text!r}, not a number of processes. Unset it.")
    return int(text)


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
