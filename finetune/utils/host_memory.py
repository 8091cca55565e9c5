"""Host memory: how much is free, and pinned blocks of it for fast copies to and from a GPU."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from finetune.utils import watchdog
from finetune.utils.device import GIB
from finetune.utils.errors import InputError, RunError, first_line

PROC = Path("/proc/self")
BLOCK_BYTES = 2**28  # how much memory is pinned in one call
ALIGNMENT = 256


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    stat_prefix: str  # marks the entries of memory.stat that include child cgroups


_V1 = _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = _CgroupFiles("memory.max", "memory.current", "")


def cgroup_free_bytes() -> int | None:
    """Return the bytes left under the tightest cgroup limit, or None if there is no limit.

    Slurm puts the limit on the job's cgroup, and the process in a cgroup some levels below it.
    """
    free = []
    for folder, files in _memory_cgroups():
        with suppress(OSError, ValueError):  # no limit is a missing file, or the word "max"
            free.append(int((folder / files.limit).read_text()) - _used_bytes(folder, files))
    return max(min(free), 0) if free else None


def _used_bytes(folder: Path, files: _CgroupFiles) -> int:
    """Return what a cgroup's processes use, less the page cache, which the kernel can evict."""
    try:
        stat = dict(line.split() for line in _lines(folder / "memory.stat"))
        cache = sum(int(stat[f"{files.stat_prefix}{age}_file"]) for age in ("active", "inactive"))
        return max(int((folder / files.usage).read_text()) - cache, 0)
    except (OSError, ValueError, KeyError):
        return psutil.Process().memory_info().rss


def _memory_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield the folder of this process's cgroup, and those of its ancestors that are mounted."""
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
        if (is_v1 or kind == "cgroup2") and (cgroup := paths.get(files)):
            # A container may have only its own part of the hierarchy mounted.
            inside = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
            yield from ((mount / folder, files) for folder in (inside, *inside.parents))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").split("\n")[:-1]
    except OSError:
        return []


def free_host_bytes() -> int:
    """Return the free memory. A container or a Slurm job may have only some of its host's."""
    available, allowed = psutil.virtual_memory().available, cgroup_free_bytes()
    return available if allowed is None else min(available, allowed)


def local_world_size() -> int:
    if not (text := os.environ.get("LOCAL_WORLD_SIZE", "1")).isdecimal():
        raise InputError(f"LOCAL_WORLD_SIZE is {text!r}, not a number of processes. Unset it.")
    return int(text)


class PinnedArena:
    """An allocator of pinned host memory.

    Torch's `pin_memory` would round each size up to a power of two, and fault the pages in under
    the driver's lock, which stalls training.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned: list[Tensor] = []
        weakref.finalize(self, _unpin, self._pinned, device).atexit = False

    def allocate(self, sizes: Sequence[int]) -> list[Tensor]:
        """Return a zeroed uint8 tensor of each size in bytes."""
        padded = [-(-max(size, 1) // ALIGNMENT) * ALIGNMENT for size in sizes]
        buffers, free = [], torch.empty(0)
        for index, (size, stride) in enumerate(zip(sizes, padded, strict=True)):
            if stride > len(free):  # a new block holds as many as fit, and at least this one
                ends = takewhile(lambda end: end <= BLOCK_BYTES, accumulate(padded[index:]))
                free = self._pinned_block(max(ends, default=stride))
            buffers.append(free[:size])
            free = free[stride:]
        return buffers

    def zeros_like(self, templates: Sequence[Tensor], key: str) -> list[Tensor]:
        """Return pinned zeros like each template. An error names the config `key` that asked."""
        sizes = [template.nbytes for template in templates]
        try:
            if sum(sizes) > (free := free_host_bytes()):
                raise MemoryError(f"{free / GIB:.1f} GiB are free")
            carved = zip(self.allocate(sizes), templates, strict=True)
            return [raw.view(template.dtype).view(template.shape) for raw, template in carved]
        except (MemoryError, OSError, RuntimeError) as error:
            raise RunError(
                f"{key}: the host has no room for {sum(sizes) / GIB:.1f} GiB "
                f"({first_line(error)}). `finetune plan` names settings that take less."
            ) from None

    def release(self) -> None:
        _unpin(self._pinned, self._device)

    def _pinned_block(self, size: int) -> Tensor:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # fewer pages to pin
        block = torch.frombuffer(pages, dtype=torch.uint8)
        with watchdog.saving():  # a save waits for the blocks of a checkpoint's snapshot
            ctypes.memset(block.data_ptr(), 0, size)
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):  # a new thread starts on GPU 0
                runtime = torch.cuda.cudart()
                torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), size, 0))
            self._pinned.append(block)
        return block


def _unpin(blocks: list[Tensor], device: torch.device) -> None:
    while blocks:
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(blocks[-1].data_ptr())
        blocks.pop()
