"""The interface of a model in training: hidden states for a batch, and an LM head to score them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.data.batch import Batch, BatchShape
from finetune.models.lm_head import LMHead
from finetune.ops.attention import AttentionBackend
from finetune.ops.kernels.cross_entropy import LossOutput


@dataclass(frozen=True)
class KernelConfig:
    """The kernels and dtypes that a model runs with."""

    attention: str  # the backend's name
    backend: AttentionBackend
    mlp_dtype: torch.dtype
    dtype: torch.dtype  # for the matmuls outside the blocks
    compiled: bool
    sharded: bool = False  # under FSDP, no copy of a weight may outlive its block's forward pass
    in_place: bool = False  # matmuls accumulate straight into `.grad`, which bypasses hooks
    fp8: bool = False  # the blocks' bf16 matmuls run in fp8
    # The search for a parity failure's culprit swaps these kernels for plain PyTorch.
    reference_rope: bool = False
    reference_loss: bool = False

    @property
    def shape(self) -> BatchShape:
        return self.backend.spec.shape

    @property
    def device(self) -> torch.device:
        return self.backend.spec.device

    @property
    def attention_dtype(self) -> torch.dtype:
        return self.backend.spec.dtype


class CausalLM(nn.Module, ABC):
    """The root module of training, which wraps a transformers model."""

    fused: ClassVar[bool]  # whether the blocks run our kernels
    kernels: KernelConfig
    lm_head: LMHead

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        config = model.config.get_text_config()
        self.num_layers: int = config.num_hidden_layers
        self.hidden_size: int = config.hidden_size
        self.num_heads: int = getattr(config, "num_attention_heads", 1)
        self.num_kv_heads: int = getattr(config, "num_key_value_heads", None) or self.num_heads
        self.head_dim: int = getattr(config, "head_dim", None) or self.hidden_size // self.num_heads
        self.attention_dropout: float = getattr(config, "attention_dropout", 0.0)

    def unsupported_backends(self) -> dict[str, str]:
        """Return the attention backends that this model cannot use, each with the reason."""
        return {}

    def sliding_windows(self, shape: BatchShape) -> list[int | None]:
        """Return the distinct windows that a backend must support. None means full attention."""
        return [None]

    @abstractmethod
    def fuse(self) -> None:
        """Replace the model's modules with ours.

        Call it once: after the weights have their final dtypes and adapters, and before any hook
        is registered.
        """

    @abstractmethod
    def apply_kernels(self, kernels: KernelConfig) -> str:
        """Set `kernels` and `lm_head`, and describe them for the log. It can be called again."""

    def weights_fixed(self) -> AbstractContextManager[None]:
        """Return a context in which no weight changes. Every backward pass must run inside one."""
        return nullcontext()

    @abstractmethod
    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the input of `lm_head`, as [batch * seq_len, features]."""

    def forward(
        self, batch: Batch, loss_fn: Callable[[Tensor, LMHead, Batch], LossOutput]
    ) -> LossOutput:
        """Compute the loss inside the root module's call, where FSDP has gathered the LM head."""
        return loss_fn(self.hidden_states(batch), self.lm_head, batch)
