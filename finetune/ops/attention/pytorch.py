"""Attention as two matmuls and a softmax. Runs anywhere, in memory quadratic in the length.

cuDNN's fused attention: causal, and with an additive mask for packed rows or a window.

Its own form for packed rows is not used: PyTorch 2.11 takes the head size for the longest example
when it sizes the backward pass's workspace, which the kernel then overruns.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from finetune.ops.attention.base import (
    HALF,
    AttentionBackend,
    AttentionSpec,
    BackendSupport,
    cu_seqlens,
    first_visible,
    visible,
)


class EagerAttention(AttentionBackend):
    support = BackendSupport()

    def layout(self, positions: Tensor) -> Tensor:
        return ~visible(positions, self.spec.window)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor, dropout: float
    ) -> Tensor:
        key, value = self.spec.repeat_kv(key), self.spec.repeat_kv(value)
        # In fp32, as the fused kernels keep their scores: half precision is too coarse for them.
        scores = torch.einsum("bqhd,bkhd->bhqk", query.float() * self.spec.scale, key.float())
        weights = scores.masked_fill(layout, -torch.inf).softmax(-1)
        weights = torch.nn.functional.dropout(weights, dropout)
        return torch.einsum("bhqk,bkhd->bqhd", weights, value.float()).to(value.dtype)


class SdpaAttention(AttentionBackend):
    support = BackendSupport()

    def layout(self, positions: Tensor) -> Tensor | None:
        return visible(positions, self.spec.window) if self.spec.needs_mask else None

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor | None, dropout: float
    ) -> Tensor:
        # With a mask or in fp32, shared heads would send PyTorch to its slowest kernel.
        key, value = self.spec.repeat_kv(key), self.spec.repeat_kv(value)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        output = scaled_dot_product_attention(
            query, key, value, layout, dropout, is_causal=layout is None, scale=self.spec.scale
        )
        return output.transpose(1, 2)


class CudnnAttention(AttentionBackend):
    support = BackendSupport((8, 0), HALF, head_dims=range(8, 257, 8), dropout=False)

    def layout(self, positions: Tensor) -> Tensor | None:
        if not self.spec.needs_mask:
            return None
        # Finite, so that a tile with nothing visible gives no NaN, and far enough from the
        # fp32 limit for the kernel to scale it.
        hidden = max(-1e30, torch.finfo(self.spec.dtype).min)
        mask = visible(positions, self.spec.window)
        return torch.full_like(mask, hidden, dtype=self.spec.dtype).masked_fill_(mask, 0)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor | None, dropout: float
    ) -> Tensor:
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        # The operator itself is called. A choice made through sdpa_kernel() is not part of the
        # compile cache's key, so a cached block could run another kernel.
        output = torch.ops.aten._scaled_dot_product_cudnn_attention(
            query, key, value, layout, True, is_causal=True, scale=self.spec.scale
        )[0]
        return output.transpose(1, 2)


# Later versions of PyTorch must be told that heads may be shared, and 2.11 must not.
GROUPED: dict[str, Any] = dict.fromkeys(
    {"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True
)


class FlashAttention(AttentionBackend):
    support = BackendSupport((8, 0), HALF, head_dims=range(8, 257, 8), dropout=False)

    def layout(self, positions: Tensor) -> Tensor:
        return cu_seqlens(positions, self.spec.shape.max_segments)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Tensor, dropout: float
    ) -> Tensor:
        longest, window = self.spec.shape.max_seqlen, self.spec.window
        output = varlen_attn(
            query.flatten(0, 1),
            key.flatten(0, 1),
            value.flatten(0, 1),
            layout,
            layout,
            longest,
            longest,
            scale=self.spec.scale,
            window_size=(window - 1 if window else -1, 0),  # to the left, and to the right
            **GROUPED,
        )
        assert isinstance(output, Tensor)
        return output.view(query.shape)


class FlexAttention(AttentionBackend):
    # PyTorch has no backward pass for it on a CPU.
    support = BackendSupport((8, 0), head_dims=range(16, 257), dropout=False)
    cure = "It needs the compiler, and a GPU with enough shared memory."

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        # Uncompiled it holds every score in memory, so it compiles whether or not blocks do.
        self._kernel = torch.compile(flex_attention, fullgraph=True, dynamic=False)

    def layout(self, positions: Tensor) -> BlockMask:
        starts = first_visible(positions, self.spec.window)

        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (key >= starts[row, query])

        rows, length = positions.shape
        return create_block_mask(visible, rows, None, length, length, positions.device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: BlockMask, dropout: float
    ) -> Tensor:
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        scale, grouped = self.spec.scale, self.spec.gqa_groups > 1
        output = self._kernel(query, key, value, None, layout, scale, enable_gqa=grouped)
        assert isinstance(output, Tensor)
        return output.transpose(1, 2)
