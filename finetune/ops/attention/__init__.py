"""Causal attention over packed rows. A backend is one file and one line in BACKENDS."""

from finetune.ops.attention.base import AttentionBackend, AttentionSpec
from finetune.ops.attention.pytorch import (
    CudnnAttention,
    EagerAttention,
    FlashAttention,
    FlexAttention,
    SdpaAttention,
)
from finetune.ops.attention.xformers import XformersAttention

BACKENDS: dict[str, type[AttentionBackend]] = {
    "cudnn": CudnnAttention,
    "flash": FlashAttention,
    "flex": FlexAttention,
    "xformers": XformersAttention,
    "sdpa": SdpaAttention,
    "eager": EagerAttention,
}

__all__ = ["BACKENDS", "AttentionBackend", "AttentionSpec"]
