"""Keep the inputs of checkpointed blocks in pinned host memory until the backward pass."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from finetune.utils.host_memory import PinnedArena

PINNING_THREADS = 8


class OffloadedTensor:
    """A tensor in host memory. Its buffer goes back to the offloader when this object dies."""

    def __init__(self, tensor: Tensor, buffer: Tensor, previous: "OffloadedTensor | None") -> None:
        self.on_host = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        # A copy between the two may be running, until the event `copied`.
        self.on_device: Tensor | None = tensor
        self.copied: Any = None
        self.previous = previous and weakref.ref(previous)

    def release(self) -> Tensor | None:
        """Give up the device's tensor, which the current stream may use or free from now on."""
        tensor, self.on_device = self.on_device, None
        if tensor is not None and self.copied:
            torch.cuda.current_stream(tensor.device).wait_event(self.copied)
        return tensor

    def __del__(self) -> None:
        self.release()


class ActivationOffloader:
    """Copies tensors to the host and back on a stream of its own, behind the blocks' compute.

    The backward pass loads them in the reverse order of `store`, so each load prefetches the tensor
    before. The device holds at most two of them. Host buffers are reused from pass to pass, and
    those of `sizes` bytes are pinned in the background from the start.
    """

    def __init__(self, device: torch.device, sizes: Sequence[int] = ()) -> None:
        self._device, self._arena = device, PinnedArena(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._free: list[Tensor] = []
        self._latest: Any = None
        threads = ThreadPoolExecutor(PINNING_THREADS, "pinning")
        self._pinning: list[Future[Tensor]] = [threads.submit(self._pin, size) for size in sizes]
        threads.shutdown(wait=False)

    def store(self, tensor: Tensor) -> OffloadedTensor:
        if previous := self._latest and self._latest():
            previous.release()
        buffer = self._take_buffer(tensor.nbytes)
        stored = OffloadedTensor(tensor.detach(), buffer, previous)
        weakref.finalize(stored, self._free.append, buffer)
        self._latest = weakref.ref(stored)
        stored.copied = self._copy(tensor.detach(), stored.on_host)
        return stored

    def load(self, stored: OffloadedTensor) -> Tensor:
        for each in (stored, stored.previous and stored.previous()):
            if each and each.on_device is None:
                each.on_device = torch.empty_like(each.on_host, device=self._device)
                each.copied = self._copy(each.on_host, each.on_device)
        tensor = stored.release()
        assert tensor is not None
        return tensor

    def saving(self) -> AbstractContextManager[None]:
        """Return a context that offloads what autograd saves, if that has a gradient.

        The rest is the attention mask and the RoPE tables, which all blocks share, and in PyTorch
        2.11 an empty CPU tensor that `checkpoint` makes.
        """
        return saved_tensors_hooks(
            lambda x: self.store(x) if x.requires_grad and x.numel() else x,
            lambda saved: self.load(saved) if isinstance(saved, OffloadedTensor) else saved,
        )

    def _copy(self, source: Tensor, target: Tensor) -> Any:
        """Start a copy after all work that is queued so far, and return the event of its end."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.StreamContext(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream and self._stream.record_event()

    def _take_buffer(self, size: int) -> Tensor:
        """Return the smallest free buffer of at least `size` bytes, or a new one."""
        while not (fits := [(len(b), i) for i, b in enumerate(self._free) if len(b) >= size]):
            self._free.append(self._pinning.pop(0).result() if self._pinning else self._pin(size))
        return self._free.pop(min(fits)[1])

    def _pin(self, size: int) -> Tensor:
        template = torch.empty(size, dtype=torch.uint8, device="meta")
        return self._arena.zeros_like([template], "memory.offload")[0]
