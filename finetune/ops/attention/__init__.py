"""Causal attention over packed sequences. Each backend is listed here and in the config schema."""

from finetune.ops.attention import blockwise, flash4, flex, pytorch, xformers
from finetune.ops.attention.base import AttentionBackend, AttentionSpec

BACKENDS: dict[str, type[AttentionBackend]] = {
    "cudnn": pytorch.CudnnAttention,
    "flash4": flash4.Flash4Attention,
    "flash": pytorch.FlashAttention,
    "flex": flex.FlexAttention,
    "xformers": xformers.XformersAttention,
    "blockwise": blockwise.BlockwiseAttention,
    "sdpa": pytorch.SdpaAttention,
    "eager": pytorch.EagerAttention,
}

__all__ = ["BACKENDS", "AttentionBackend", "AttentionSpec"]
