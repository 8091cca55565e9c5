"""The interface of an attention backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from finetune.data.batch import BatchShape

HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class AttentionSpec:
    """The one attention call that a run makes over and over."""

    shape: BatchShape
    num_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    dropout: float = 0.0
    gqa_groups: int = 1  # query heads that share one head of keys and values
    window: int | None = None  # how many tokens a token sees at most, itself included

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def needs_mask(self) -> bool:
        """Whether being causal is not enough."""
        return self.shape.packed or self.window is not None

    def repeat_kv(self, part: Tensor) -> Tensor:
        """Keys or values with a head for each query head, for a kernel that takes no fewer."""
        return part if self.gqa_groups == 1 else part.repeat_interleave(self.gqa_groups, 2)


@dataclass(frozen=True)
class BackendSupport:
    """What a backend can run. The defaults are those of a kernel that runs anything."""

    min_capability: tuple[int, int] | None = None  # None: a CPU will do
    dtypes: tuple[torch.dtype, ...] = (*HALF, torch.float32)
    head_dims: range = range(1, 65536)
    dropout: bool = True

    def refusal(self, spec: AttentionSpec) -> str | None:
        """Why `spec` is out of reach, if it is."""
        if self.min_capability:
            if spec.device.type != "cuda":
                return "needs a CUDA GPU"
            if torch.cuda.get_device_capability(spec.device) < self.min_capability:
                return "needs compute capability {}.{} or later".format(*self.min_capability)
        if spec.dtype not in self.dtypes:
            return f"does not run in {str(spec.dtype).removeprefix('torch.')}"
        if spec.head_dim not in self.head_dims:
            return f"does not take heads of size {spec.head_dim}"
        if spec.dropout and not self.dropout:
            return "has no attention dropout"
        return None


class AttentionBackend(ABC):
    """Each token attends to itself and to the earlier tokens of its own example, in its window."""

    support: ClassVar[BackendSupport]
    # For a backend that fails where it is supported.
    cure: ClassVar[str] = "Install the build of torch that fits the driver."

    def __init__(self, spec: AttentionSpec) -> None:
        """Load what the backend needs. An error here rules it out, with that reason."""
        self.spec = spec

    @abstractmethod
    def layout(self, positions: Tensor) -> Any:
        """Describe the examples' borders, from positions [rows, length].

        Runs once a micro-batch, outside the compiled blocks. The result's shapes and Python
        values must be the same for every batch, or the blocks recompile.
        """

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Any, dropout: float
    ) -> Tensor:
        """All tensors are [rows, length, heads, head_size], with fewer heads of keys and values
        in groups. Only a head is sure to be contiguous. Must compile as part of one graph.
        """


def first_visible(positions: Tensor, window: int | None) -> Tensor:
    """[rows, length]: for each token, the index in its row of the first token that it sees."""
    back = positions if window is None else positions.clamp(max=window - 1)
    return torch.arange(positions.shape[1], device=positions.device) - back


def cu_seqlens(positions: Tensor, segments: int) -> Tensor:
    """int32 [segments + 1]: where each segment starts in the flattened batch, then the end.

    Segments that this batch does not need are empty, which keeps the shape fixed.
    """
    numbers = (positions.flatten() == 0).cumsum(0)
    wanted = torch.arange(1, segments + 2, device=positions.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)


def visible(positions: Tensor, window: int | None) -> Tensor:
    """bool [rows, 1, queries, keys]: whether a query may attend to a key."""
    index = torch.arange(positions.shape[1], device=positions.device)
    first = first_visible(positions, window)
    return (index <= index.unsqueeze(1)) & (index >= first[:, None, :, None])
