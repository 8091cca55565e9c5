"""The interface of a model family."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.attention import Backend
from finetune.batch import Batch
from finetune.kernels.cross_entropy import Scores


class Family(nn.Module, ABC):
    """The root module. It holds a stock model in fp32, and scores a batch with it."""

    # Whether `train.compile: auto` compiles it on a GPU.
    compiles: ClassVar[bool]

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        config = model.config.get_text_config()
        self.layers: int = config.num_hidden_layers
        self.width: int = config.hidden_size
        self.heads: int = getattr(config, "num_attention_heads", 1)
        self.head_size: int = getattr(config, "head_dim", None) or self.width // self.heads
        self.attention_dropout: float = getattr(config, "attention_dropout", 0.0)

    @abstractmethod
    def refusals(self) -> dict[str, str]:
        """The attention backends that this model cannot use, each with the reason."""

    @abstractmethod
    def centre(self, input_ids: Tensor) -> str:
        """Remove offsets that softmax ignores, as measured on [1, length]; say what was done."""

    @abstractmethod
    def tune(self, name: str, backend: Backend, compiled: bool) -> str:
        """Put the model on the fast path, and say what was done. May be called again."""

    @abstractmethod
    def forward(self, batch: Batch) -> Scores:
        """The caller sets autocast."""

    def set_checkpointing(self, enabled: bool) -> None:
        if enabled:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        elif self.model.is_gradient_checkpointing:
            self.model.gradient_checkpointing_disable()
