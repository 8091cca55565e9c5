"""The attention backends that ship with PyTorch: eager, SDPA, cuDNN, FlashAttention and Flex."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from finetune.ops.attention import base
from finetune.ops.attention.base import HALF, AttentionBackend, AttentionSpec, BackendSupport


class EagerAttention(AttentionBackend):
    """Two matmuls and a softmax. This runs anywhere, in memory that is quadratic in seq_len."""

    support = BackendSupport()

    def layout(self, positions: Tensor) -> Tensor:
        return ~base.attention_mask(positions, self.spec.window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Tensor, dropout: float) -> Tensor:
        k, v = self.spec.repeat_kv(k), self.spec.repeat_kv(v)
        # The scores are fp32, as in the fused kernels, because half precision is too coarse.
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float() * self.spec.scale, k.float())
        weights = scores.masked_fill(layout, -torch.inf).softmax(-1)
        weights = torch.nn.functional.dropout(weights, dropout)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).to(v.dtype)


class SdpaAttention(AttentionBackend):
    support = BackendSupport()

    def layout(self, positions: Tensor) -> Tensor | None:
        return base.attention_mask(positions, self.spec.window) if self.spec.needs_mask else None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Tensor | None, dropout: float
    ) -> Tensor:
        # With a mask or in fp32, enable_gqa would send PyTorch to its slowest kernel.
        k, v = self.spec.repeat_kv(k), self.spec.repeat_kv(v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        output = scaled_dot_product_attention(
            q, k, v, layout, dropout, is_causal=layout is None, scale=self.spec.scale
        )
        return output.transpose(1, 2)


class CudnnAttention(AttentionBackend):
    """cuDNN's fused causal attention, with an additive mask for packing or a sliding window.

    Its varlen form is unsafe: PyTorch 2.11 takes head_dim for max_seqlen when it sizes the backward
    pass's workspace, which the kernel then overruns.
    """

    support = BackendSupport((8, 0), HALF, head_dims=range(8, 257, 8), dropout=False)

    def layout(self, positions: Tensor) -> Tensor | None:
        if not self.spec.needs_mask:
            return None
        # The fill value is finite, so that a fully masked tile gives no NaN, and far enough from
        # the fp32 limit for the kernel to scale it.
        masked_score = max(-1e30, torch.finfo(self.spec.dtype).min)
        mask = base.attention_mask(positions, self.spec.window)
        return torch.full_like(mask, masked_score, dtype=self.spec.dtype).masked_fill_(mask, 0)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Tensor | None, dropout: float
    ) -> Tensor:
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
    support = BackendSupport((8, 0), HALF, head_dims=range(8, 257, 8), dropout=False)

    def layout(self, positions: Tensor) -> Tensor:
        return base.cu_seqlens(positions, self.spec.shape.max_segments)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Tensor, dropout: float) -> Tensor:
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
        return output.view(q.shape)


class FlexAttention(AttentionBackend):
    # FlexAttention has no backward pass on a CPU.
    support = BackendSupport((8, 0), head_dims=range(16, 257), dropout=False)
    fix = "It needs the compiler, and a GPU with enough shared memory."

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        # Uncompiled, flex_attention materialises all scores, so compile it even if blocks are not.
        self._kernel = torch.compile(flex_attention, fullgraph=True, dynamic=False)

    def layout(self, positions: Tensor) -> BlockMask:
        starts = base.first_visible(positions, self.spec.window)

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return (kv_idx <= q_idx) & (kv_idx >= starts[b, q_idx])

        batch, seq_len = positions.shape
        return create_block_mask(mask_mod, batch, None, seq_len, seq_len, positions.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: BlockMask, dropout: float) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        scale, is_gqa = self.spec.scale, self.spec.gqa_groups > 1
        output = self._kernel(q, k, v, None, layout, scale, enable_gqa=is_gqa)
        assert isinstance(output, Tensor)
        return output.transpose(1, 2)
