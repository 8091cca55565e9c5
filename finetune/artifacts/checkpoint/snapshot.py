"""A copy of the weights and moments in host memory, which is written while training goes on."""

import logging
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from finetune.artifacts.checkpoint.tensors import Tensors, pieces
from finetune.memory.allocator import GIB
from finetune.training.step import Engine
from finetune.utils.errors import first_line
from finetune.utils.host_memory import HostArena, host_bytes, neighbours

log = logging.getLogger(__name__)

MOST_OF_HOST = 0.6


class Snapshot:
    def __init__(self, engine: Engine) -> None:
        self._device = engine.device
        self._stream = torch.cuda.Stream(engine.device) if engine.device.type == "cuda" else None
        self._room = MOST_OF_HOST * host_bytes() / neighbours()
        self._copies: dict[str, list[Tensor]] = {}
        self._arena = HostArena(engine.device)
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
            sizes = {kind: list(map(len, pieces(part))) for kind, part in parts.items()}
            self._copies = {kind: self._arena.carve(sizes[kind]) for kind in parts}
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
        self._wait_for_copy()
        yield from self._copies[kind]

    def release(self) -> None:
        self._wait_for_copy()
        self._arena.release()
        self._copies = {}

    def _wait_for_copy(self) -> None:
        if self._copied:
            # A new thread starts on GPU 0, and waiting there would open a CUDA context on it.
            with torch.cuda.device(self._device):
                self._copied.synchronize()

    def _hold_update(self) -> None:
        if self._copied:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
