"""The interface of an attention backend, and the masks and cu_seqlens that backends share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from finetune.data.batch import Batch, BatchShape

HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class AttentionSpec:
    """The shapes and options of the attention call, which are fixed for a whole run."""

    shape: BatchShape
    num_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    dropout: float = 0.0
    gqa_groups: int = 1  # GQA: how many query heads share one KV head
    window: int | None = None  # sliding window: the most tokens that a query sees, with itself
    softmax_scale: float | None = None  # multiplies q . k; None for 1 / sqrt(head_dim)
    softcap: float | None = None  # a scaled score becomes softcap * tanh(score / softcap)
    sinks: bool = False  # each head has a logit that joins its softmax and has no value
    value_dim: int | None = None  # the head size of v and the output, if it is not head_dim

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale

    @property
    def v_head_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def needs_mask(self) -> bool:
        """Return True if packing or a sliding window hides more than the causal mask does."""
        return self.shape.packed or self.window is not None

    @property
    def num_pairs(self) -> int:
        """Return the pairs of a query and a key in a micro-batch, the size of a dense mask."""
        return self.shape.batch_size * self.shape.seq_len**2

    def describe(self) -> str:
        """Return the heads and each option in use, for the log."""
        options = {
            f"values of {self.value_dim}": self.v_head_dim != self.head_dim,
            f"a window of {self.window}": self.window,
            f"a soft cap of {self.softcap}": self.softcap,
            "sinks": self.sinks,
        }
        used = [text for text, is_used in options.items() if is_used]
        return ", ".join([f"{self.num_heads} heads of {self.head_dim}", *used])

    def repeat_kv(self, kv: Tensor) -> Tensor:
        """Repeat [batch, seq_len, num_kv_heads, head_dim] to num_heads for kernels without GQA."""
        return kv if self.gqa_groups == 1 else kv.repeat_interleave(self.gqa_groups, 2)


@dataclass(frozen=True)
class BackendSupport:
    """What a backend can run. The defaults are those of a kernel that runs anything."""

    min_capability: tuple[int, int] | None = None  # CUDA compute capability; None if a CPU will do
    dtypes: tuple[torch.dtype, ...] = (*HALF, torch.float32)
    head_dims: range = range(1, 65536)
    dropout: bool = True
    softcap: bool = True
    sinks: bool = True
    trees: bool = True  # It has a `tree_layout`.
    tree_capability: tuple[int, int] | None = None  # If set, that works on this GPU alone.
    max_tree_head_dim: int = 65535

    def refusal(self, spec: AttentionSpec) -> str | None:
        """Return the reason why the backend cannot run `spec`, or None if it can."""
        on_gpu = spec.device.type == "cuda"
        capability = torch.cuda.get_device_capability(spec.device) if on_gpu else None
        return self.refusal_on(spec, capability)

    def refusal_on(self, spec: AttentionSpec, capability: tuple[int, int] | None) -> str | None:
        """Return the refusal on a GPU of that compute capability, or on a CPU if it is None."""
        if self.min_capability:
            if capability is None:
                return "needs a CUDA GPU"
            if capability < self.min_capability:
                return "needs compute capability {}.{} or later".format(*self.min_capability)
        if spec.dtype not in self.dtypes:
            return f"does not run in {str(spec.dtype).removeprefix('torch.')}"
        for size in (spec.head_dim, spec.v_head_dim):
            if size not in self.head_dims:
                return f"does not take heads of size {size}"
        if spec.dropout and not self.dropout:
            return "has no attention dropout"
        if spec.softcap and not self.softcap:
            return "has no soft cap on attention scores"
        if spec.sinks and not self.sinks:
            return "has no attention sinks"
        return self._tree_refusal(spec, capability) if spec.shape.shared else None

    def _tree_refusal(self, spec: AttentionSpec, capability: tuple[int, int] | None) -> str | None:
        if not self.trees:
            return "has no mask for shared prefixes"
        if self.tree_capability and capability != self.tree_capability:
            return "shares prefixes only on compute capability {}.{}".format(*self.tree_capability)
        if max(spec.head_dim, spec.v_head_dim) > self.max_tree_head_dim:
            return f"shares prefixes only with heads of up to {self.max_tree_head_dim}"
        return None


class QuadraticBytes(NamedTuple):
    """A backend's memory for one micro-batch that grows with the square of seq_len."""

    shared: int = 0  # once for all layers of one kind
    saved: int = 0  # kept for the backward pass by each layer
    temporary: int = 0  # on top of those while one layer runs


class AttentionBackend(ABC):
    """Causal attention that stays within each packed example, and within the sliding window."""

    support: ClassVar[BackendSupport]
    # The advice that `finetune doctor` gives if the backend fails on hardware that it supports.
    fix: ClassVar[str] = "Install the build of torch that fits the driver."

    def __init__(self, spec: AttentionSpec) -> None:
        """Load the backend's dependencies. Raising here rules it out, with the error as reason."""
        self.spec = spec

    @classmethod
    def quadratic_bytes(cls, spec: AttentionSpec) -> QuadraticBytes:
        """Return the size of any dense mask and attention scores, without touching the device."""
        return QuadraticBytes()

    @abstractmethod
    def layout(self, positions: Tensor) -> Any:
        """Build the mask or cu_seqlens for `attend` from position ids, [batch, seq_len].

        This runs once per micro-batch, outside the compiled blocks. The result's shapes and Python
        values must be the same for every batch, or the blocks recompile.
        """

    def tree_layout(self, positions: Tensor, ends: Tensor) -> Any:
        """Build the layout of rows with shared prefixes, from those tensors of a `Batch`."""
        raise NotImplementedError

    def layout_of(self, batch: Batch) -> Any:
        if self.spec.shape.shared:
            return self.tree_layout(batch.positions, batch.ends)
        return self.layout(batch.positions)

    @abstractmethod
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Any,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return the attention output, [batch, seq_len, num_heads, v_head_dim].

        q: [batch, seq_len, num_heads, head_dim]. k: [batch, seq_len, num_kv_heads, head_dim].
        v: [batch, seq_len, num_kv_heads, v_head_dim]. sinks: fp32 [num_heads], if the spec has any.

        q, k and v are in the spec's dtype, and only their last dimension is sure to be contiguous.
        This must compile without a graph break, and ignore the caller's autocast.
        """


class DenseMaskBackend(AttentionBackend):
    """A backend whose layout is a mask with an entry for every query and key."""

    def layout(self, positions: Tensor) -> Any:
        if not self.spec.needs_mask:
            return None
        return self.from_mask(attention_mask(positions, self.spec.window))

    def tree_layout(self, positions: Tensor, ends: Tensor) -> Any:
        queries = range(positions.shape[1])
        return self.from_mask(tree_mask(positions, ends, self.spec.window, queries))

    @abstractmethod
    def from_mask(self, mask: Tensor) -> Tensor:
        """Convert [batch, 1, seq_len, seq_len], True where attended, to what the kernel takes."""


def pad_heads(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Pad heads with zeros to one size, for kernels that have no separate size for values."""
    size = max(q.shape[-1], v.shape[-1])
    return [x if x.shape[-1] == size else pad(x, (0, size - x.shape[-1])) for x in (q, k, v)]


def first_visible(positions: Tensor, window: int | None) -> Tensor:
    """Map position ids, [batch, seq_len], to the index of the first key that each query sees."""
    lookback = positions if window is None else positions.clamp(max=window - 1)
    return torch.arange(positions.shape[1], device=positions.device) - lookback


def cu_seqlens(positions: Tensor, max_segments: int) -> Tensor:
    """Turn position ids, [batch, seq_len], into int32 cumulative lengths, [max_segments + 1].

    A segment is an example or a run of padding. Unused segments are empty, so the shape is fixed.
    """
    segment_ids = (positions.flatten() == 0).cumsum(0)
    all_ids = torch.arange(1, max_segments + 2, device=positions.device)
    return torch.searchsorted(segment_ids, all_ids, out_int32=True)


def attention_mask(positions: Tensor, window: int | None) -> Tensor:
    """Map position ids, [batch, seq_len], to [batch, 1, seq_len, seq_len], True where attended."""
    index = torch.arange(positions.shape[1], device=positions.device)
    first = first_visible(positions, window)
    return (index >= first[:, None, :, None]).tril_()


def tree_mask(positions: Tensor, ends: Tensor, window: int | None, queries: range) -> Tensor:
    """Return [batch, 1, queries, keys up to the last query] for trees, True where attended."""
    keys = torch.arange(queries.stop, device=positions.device)
    index = keys[queries.start :, None]
    mask = (index < ends[:, None, None, : queries.stop]) & (keys <= index)
    if window:
        lowest = positions[:, None, queries.start : queries.stop, None] - window
        mask &= positions[:, None, None, : queries.stop] > lowest
    return mask
