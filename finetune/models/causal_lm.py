"""The interface of a model family."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.data.batch import Batch, BatchShape
from finetune.ops.attention import AttentionBackend
from finetune.ops.kernels.cross_entropy import LossOutput

Part = Literal["attention", "mlp"]  # of a block


@dataclass(frozen=True)
class KernelConfig:
    """What a model runs with. The search for a culprit changes one part at a time."""

    attention: str
    backend: AttentionBackend
    mlp_dtype: torch.dtype
    dtype: torch.dtype  # of all other matmuls
    compiled: bool
    sharded: bool = False  # then a weight must not outlive its block's forward pass
    in_place: bool = False  # matmuls add to the weights' gradients, which no hook then sees
    fp8: bool = False  # for those of the blocks' matmuls that would be in bf16
    reference_rope: bool = False
    reference_loss: bool = False


class Rounding(NamedTuple):
    """What bf16 in one part of the blocks does to a centred model's attention, on a sample."""

    layer: int  # the worst
    misplaced: float  # the share of that layer's attention weight that lands on other keys
    largest: float  # the largest value that enters or leaves a matmul of that part


class CausalLM(nn.Module, ABC):
    """The root module. It holds a stock model, and scores a batch with it."""

    # Whether it has kernels of ours. If so, `train.compile: auto` compiles it on a GPU.
    fused: ClassVar[bool]
    centres: ClassVar[bool] = False  # whether `centre` changes weights
    kernels: KernelConfig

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

    @abstractmethod
    def refusals(self) -> dict[str, str]:
        """The attention backends that this model cannot use, each with the reason."""

    def windows(self, shape: BatchShape) -> list[int | None]:
        """The distinct sliding windows that a backend must honour. None stands for no window."""
        return [None]

    def centre(self, input_ids: Tensor) -> str:
        """Remove offsets that softmax ignores, as measured on [1, length]; say what was done."""
        return "none, as the model runs its own forward"

    def measure_rounding(self, input_ids: Tensor, part: Part) -> Rounding | None:
        """Call before `fuse`. None if the blocks cannot have a precision of their own."""
        return None

    def fuse(self) -> None:
        """Swap in code of ours. Call once, on the weights as they will be stored, before
        `apply_kernels` and before any hook is put on the modules.
        """

    @abstractmethod
    def apply_kernels(self, kernels: KernelConfig) -> str:
        """Put the model on the fast path, and say what was done. May be called again."""

    def weights_fixed(self) -> AbstractContextManager[None]:
        """A context for calls between which no weight changes. Gradients must be formed in one."""
        return nullcontext()

    @abstractmethod
    def forward(self, batch: Batch) -> LossOutput:
        """Score `batch` in the recipe's precision."""
