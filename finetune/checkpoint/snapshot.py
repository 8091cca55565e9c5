"""A copy of the weights and moments in host memory, which is written while training goes on."""

import ctypes
import logging
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from finetune.checkpoint.tensors import Tensors, pieces
from finetune.engine import Engine
from finetune.errors import first_line
from finetune.memory.allocator import GIB

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**28  # page-locked at a time
MOST_OF_HOST = 0.6
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_bytes() -> int:
    """What is free. A container sees all memory of its host, and may have only some."""
    room = psutil.virtual_memory().available
    for limit in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            room = min(room, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return room


class Snapshot:
    def __init__(self, engine: Engine) -> None:
        self._device = engine.device
        self._stream = torch.cuda.Stream(engine.device) if engine.device.type == "cuda" else None
        self._room = MOST_OF_HOST * host_bytes() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._copies: dict[str, list[Tensor]] = {}
        self._locked: list[Tensor] = []
        self._copied = torch.cuda.Event(blocking=True) if self._stream else None
        # The next step only reads the weights until its update, so the copy runs beside it.
        engine.optimizer.register_step_pre_hook(lambda *_: self._hold_update())

    def __bool__(self) -> bool:
        return bool(self._copies)

    def allocate(self, parts: Mapping[str, Tensors]) -> None:
        """Where the host lacks the memory, the snapshot stays empty."""
        needed = sum(tensor.nbytes for part in parts.values() for tensor in part.values())
        try:
            if needed > self._room:
                raise MemoryError(f"{self._room / GIB:.1f} GiB can be spared")
            self._copies = self._carve(parts, needed)
        except (MemoryError, OSError, RuntimeError) as error:
            self.release()
            log.warning(
                "checkpoint: the host has no room for a copy of %.1f GiB (%s), so training will "
                "wait for each save",
                needed / GIB,
                first_line(error),
            )

    def take(self, parts: Mapping[str, Tensors]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.StreamContext(self._stream):
            for kind, part in parts.items():
                for copy, piece in zip(self._copies[kind], pieces(part), strict=True):
                    copy.copy_(piece, non_blocking=True)
        if self._copied:
            self._copied.record(self._stream)

    def body(self, kind: str) -> Iterator[Tensor]:
        if self._copied:
            self._copied.synchronize()
        yield from self._copies[kind]

    def release(self) -> None:
        if self._copied:
            self._copied.synchronize()
        for block in self._locked:
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(block.data_ptr())
        self._copies, self._locked = {}, []

    def _hold_update(self) -> None:
        if self._copied:
            torch.cuda.current_stream(self._device).wait_event(self._copied)

    def _carve(self, parts: Mapping[str, Tensors], needed: int) -> dict[str, list[Tensor]]:
        copies: dict[str, list[Tensor]] = {kind: [] for kind in parts}
        free = torch.empty(0)
        for kind, part in parts.items():
            for size in map(len, pieces(part)):
                if size > len(free):
                    free = self._block(min(BLOCK_BYTES, needed))
                copies[kind].append(free[:size])
                free, needed = free[size:], needed - size
        return copies

    def _block(self, size: int) -> Tensor:
        """`pin_memory` would fault the pages in under the driver's lock, and so halt training."""
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # fewer pages to lock
        block = torch.frombuffer(pages, dtype=torch.uint8)
        ctypes.memset(block.data_ptr(), 0, size)
        if self._stream:
            with torch.cuda.device(self._device):  # a new thread starts on GPU 0
                runtime = torch.cuda.cudart()
                torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), size, 0))
            self._locked.append(block)
        return block
