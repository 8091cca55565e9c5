"""Build models whose weights are on the meta device, and whose buffers have their values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode

MAX_ALLOCATED = 2**24  # elements


@contextmanager
def without_weights() -> Iterator[None]:
    with init_empty_weights(include_buffers=False), _LargeTensorsOnMeta():
        yield


class _LargeTensorsOnMeta(TorchFunctionMode):
    """accelerate allocates a weight before moving it to meta, and experts can be too large."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            tensor = func(*args, **(kwargs or {}) | {"device": "meta"})
            if tensor.ndim == 3 and tensor.numel() > MAX_ALLOCATED:
                return tensor
        return func(*args, **(kwargs or {}))
