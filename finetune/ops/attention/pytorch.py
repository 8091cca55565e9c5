"""The attention backends that ship with PyTorch: eager, SDPA, cuDNN and FlashAttention."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from finetune.ops.attention import base
from finetune.ops.attention.base import (
    HALF,
    AttentionBackend,
    AttentionSpec,
    BackendSupport,
    DenseMaskBackend,
    QuadraticBytes,
)
from finetune.ops.attention.sinks import attend_with_sinks


class EagerAttention(DenseMaskBackend):
    """Two matmuls and a softmax. This runs anywhere, in memory that is quadratic in seq_len."""

    support = BackendSupport()

    @classmethod
    def quadratic_bytes(cls, spec: AttentionSpec) -> QuadraticBytes:
        scores = 4 * spec.num_heads * spec.num_pairs
        saved = 1 + bool(spec.softcap) + 2 * bool(spec.dropout)
        return QuadraticBytes(spec.num_pairs, saved * scores, 2 * scores)

    def layout(self, positions: Tensor) -> Tensor:
        return self.from_mask(base.attention_mask(positions, self.spec.window))

    def from_mask(self, mask: Tensor) -> Tensor:
        return ~mask

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Tensor,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        spec = self.spec
        k, v = spec.repeat_kv(k), spec.repeat_kv(v)
        # The scores are fp32, as in the fused kernels, because half precision is too coarse.
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.einsum("bqhd,bkhd->bhqk", q.float() * spec.scale, k.float())
            if spec.softcap:
                scores = spec.softcap * torch.tanh(scores / spec.softcap)
            scores = scores.masked_fill(layout, -torch.inf)
            if sinks is None:
                weights = scores.softmax(-1)
            else:
                column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
                weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
            weights = torch.nn.functional.dropout(weights, dropout)
            return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).to(v.dtype)


class ChunkedEagerAttention(EagerAttention):
    """Eager attention in linear memory, on chunks of queries that the backward pass recomputes."""

    @classmethod
    def quadratic_bytes(cls, spec: AttentionSpec) -> QuadraticBytes:
        return QuadraticBytes()

    def layout(self, positions: Tensor) -> Tensor:
        return base.first_visible(positions, self.spec.window)

    def tree_layout(self, positions: Tensor, ends: Tensor) -> Tensor:
        return torch.stack([positions, ends])

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Tensor,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        def attend_chunk(start: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            end = start + q.shape[1]
            if self.spec.shape.shared:
                masked = ~base.tree_mask(layout[0], layout[1], self.spec.window, range(start, end))
            else:
                keys = torch.arange(end, device=q.device)
                masked = (keys > keys[start:, None]) | (keys < layout[:, None, start:end, None])
            return EagerAttention.attend(self, q, k[:, :end], v[:, :end], masked, dropout, sinks)

        size = max(self.spec.head_dim // 2, 1)  # A chunk's scores are then half the size of q.
        outputs = [
            checkpoint(attend_chunk, index * size, chunk, k, v, use_reentrant=False)
            for index, chunk in enumerate(q.split(size, 1))
        ]
        return torch.cat(outputs, 1)


class SdpaAttention(DenseMaskBackend):
    support = BackendSupport(softcap=False, sinks=False)

    @classmethod
    def quadratic_bytes(cls, spec: AttentionSpec) -> QuadraticBytes:
        if spec.device.type == "cuda":
            is_fused = spec.head_dim % 8 == spec.v_head_dim % 8 == 0
        else:
            is_fused = not spec.dropout and spec.head_dim == spec.v_head_dim
        if not is_fused:  # PyTorch falls back to its math kernel.
            return EagerAttention.quadratic_bytes(spec)
        # Each call turns the boolean mask into an additive one, and saves that.
        mask = spec.num_pairs * spec.needs_mask
        return QuadraticBytes(mask, mask * spec.dtype.itemsize)

    def from_mask(self, mask: Tensor) -> Tensor:
        return mask

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Tensor | None,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        # With a mask or in fp32, enable_gqa would send PyTorch to its slowest kernel.
        k, v = self.spec.repeat_kv(k), self.spec.repeat_kv(v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            output = scaled_dot_product_attention(
                q, k, v, layout, dropout, is_causal=layout is None, scale=self.spec.scale
            )
        return output.transpose(1, 2)


class CudnnAttention(DenseMaskBackend):
    """cuDNN's fused causal attention, with an additive mask for packing or a sliding window.

    Its varlen form is unsafe: PyTorch 2.11 takes head_dim for max_seqlen when it sizes the backward
    pass's workspace, which the kernel then overruns.
    """

    support = BackendSupport((8, 0), HALF, head_dims=range(8, 257, 8), dropout=False, softcap=False)

    @classmethod
    def quadratic_bytes(cls, spec: AttentionSpec) -> QuadraticBytes:
        mask = spec.num_pairs * spec.needs_mask
        return QuadraticBytes(mask * spec.dtype.itemsize, 0, mask)

    def from_mask(self, mask: Tensor) -> Tensor:
        # The fill value is finite, so that a fully masked tile gives no NaN, and far enough from
        # the fp32 limit for the kernel to scale it.
        masked_score = max(-1e30, torch.finfo(self.spec.dtype).min)
        return torch.full_like(mask, masked_score, dtype=self.spec.dtype).masked_fill_(mask, 0)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Tensor | None,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if sinks is not None:
            return attend_with_sinks("cudnn", q, k, v, sinks, layout, self.spec)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        # Call the operator directly. A choice made through sdpa_kernel() is not part of the
        # compile cache's key, so a cached block could run another kernel.
        output = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, layout, True, is_causal=True, scale=self.spec.scale
        )[0]
        return output.transpose(1, 2)


# For GQA, varlen_attn needs enable_gqa=True after PyTorch 2.11, which has no such argument.
GQA_KWARGS: dict[str, Any] = dict.fromkeys(
    {"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True
)


class FlashAttention(AttentionBackend):
    support = BackendSupport(
        (8, 0), HALF, head_dims=range(8, 257, 8), dropout=False, softcap=False, trees=False
    )

    def layout(self, positions: Tensor) -> Tensor:
        return base.cu_seqlens(positions, self.spec.shape.max_segments)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Tensor,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        q, k, v = base.pad_heads(q, k, v)
        if sinks is not None:
            padded = attend_with_sinks("flash", q, k, v, sinks, layout, self.spec)
            return padded[..., : self.spec.v_head_dim]
        max_seqlen, window = self.spec.shape.max_seqlen, self.spec.window
        output = varlen_attn(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            layout,
            layout,
            max_seqlen,
            max_seqlen,
            scale=self.spec.scale,
            window_size=(window - 1 if window else -1, 0),  # (left, right)
            **GQA_KWARGS,
        )
        assert isinstance(output, Tensor)
        return output.view(q.shape)[..., : self.spec.v_head_dim]
