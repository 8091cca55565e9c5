"""The interface of a model in training: hidden states for a batch, and an LM head to score them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.data.batch import Batch, BatchShape
from finetune.models.blocks import MAX_GRAPHS
from finetune.models.linear import Projection
from finetune.models.lm_head import ChunkedLMHead, FullLogitsLMHead, LMHead
from finetune.models.routing import Routing
from finetune.ops.attention import AttentionBackend, AttentionSpec
from finetune.ops.kernels.cross_entropy import LogitTransform
from finetune.ops.kernels.epilogues import import_library


class AttentionLayer(NamedTuple):
    """What one layer asks of its attention backend. `AttentionSpec` explains the fields."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    scale: float | None = None
    dropout: float = 0.0

    def spec(self, shape: BatchShape, dtype: torch.dtype, device: torch.device) -> AttentionSpec:
        """Return the layer's `AttentionSpec`, without the window if every example fits in it."""
        return AttentionSpec(
            shape,
            self.num_heads,
            self.head_dim,
            dtype,
            device,
            self.dropout,
            gqa_groups=self.num_heads // self.num_kv_heads,
            window=self.window if self.window and self.window < shape.max_seqlen else None,
            softmax_scale=self.scale,
            softcap=self.softcap,
            sinks=self.sinks,
            value_dim=self.value_dim,
        )


@dataclass(frozen=True)
class KernelConfig:
    """The kernels and dtypes that a model runs with."""

    # There is a backend for each of the model's `attention_specs`, and this has their names.
    backend_names: tuple[str, ...]
    backends: tuple[AttentionBackend, ...]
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
    def attention(self) -> str:
        """Return the name of the backend of the most common kind of layer."""
        return self.backend_names[0]

    @property
    def backend(self) -> AttentionBackend:
        return self.backends[0]

    @property
    def shape(self) -> BatchShape:
        return self.backend.spec.shape

    @property
    def device(self) -> torch.device:
        return self.backend.spec.device

    @property
    def attention_dtype(self) -> torch.dtype:
        return self.backend.spec.dtype

    def backend_for(self, layer: AttentionLayer) -> AttentionBackend:
        spec = layer.spec(self.shape, self.attention_dtype, self.device)
        return next(backend for backend in self.backends if backend.spec == spec)

    def describe_attention(self) -> list[str]:
        """Describe each kind of attention layer and its backend, for the log."""
        first = self.backend.spec
        is_plain = len(self.backends) == 1 and not (first.window or first.softcap or first.sinks)
        return [
            f"{name} attention" + ("" if is_plain else f" ({backend.spec.describe()})")
            for name, backend in zip(self.backend_names, self.backends, strict=True)
        ]


class ModelOutput(NamedTuple):
    """A micro-batch's results. An objective gives all but `aux_losses`, as far as it has them."""

    loss: Tensor  # summed over the micro-batch
    correct: Tensor | None = None  # how many targets were the top-1 prediction, in an evaluation
    log_probs: Tensor | None = None  # [max_examples]: of each example's trained tokens together
    aux_losses: Tensor | None = None  # [max_examples]: each example's load-balancing loss
    cross_entropy: Tensor | None = None  # summed, in an evaluation whose `loss` is another one


class CausalLM(nn.Module, ABC):
    """The root module of training, which wraps a transformers model."""

    fused: ClassVar[bool] = False  # The blocks are ours, and not the model's own.
    compiles: ClassVar[bool] = True  # `train.compile=auto` compiles the blocks on a GPU.
    kernels: KernelConfig
    lm_head: LMHead
    routing: Routing  # It is set by `fuse`.

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        config = model.config.get_text_config()
        self.num_layers: int = config.num_hidden_layers
        self.hidden_size: int = config.hidden_size
        self.allows_dropout = True  # If False, the transformers model stays in evaluation mode.

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.allows_dropout)
        self.training = mode
        return self

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        """Return the layers of softmax attention. There is at least one."""
        layers = self._declared_attention()
        return layers if self.allows_dropout else [x._replace(dropout=0.0) for x in layers]

    @abstractmethod
    def _declared_attention(self) -> list[AttentionLayer]: ...

    @property
    def runs_trees(self) -> bool:
        """Return True if the branches of a prefix tree get the logits that they get alone."""
        return self.fused

    @property
    def own_attention(self) -> bool:
        """Return True if the model runs transformers' attention, and none of our backends."""
        return False

    @property
    def chunked_loss(self) -> bool:
        return True

    @property
    def fast(self) -> bool:
        return self.chunked_loss and not self.own_attention

    @property
    def num_heads(self) -> int:
        return self.attention_layers[0].num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.attention_layers[0].num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention_layers[0].head_dim

    def attention_specs(
        self, shape: BatchShape, dtype: torch.dtype, device: torch.device
    ) -> list[AttentionSpec]:
        """Return the distinct specs of the layers, the most common first."""
        counts = Counter(layer.spec(shape, dtype, device) for layer in self.attention_layers)
        return [spec for spec, _ in counts.most_common()]

    def unsupported_backends(self) -> dict[str, str]:
        """Return the attention backends that this model cannot use, each with the reason."""
        return {}

    def fuse(self) -> None:
        """Replace the model's modules with ours.

        Call it once: after the weights have their final dtypes and adapters, and before any hook
        is registered.
        """
        self._replace_modules()
        self.routing = Routing(self.model)

    @abstractmethod
    def _replace_modules(self) -> None: ...

    @abstractmethod
    def apply_kernels(self, kernels: KernelConfig) -> str:
        """Set `kernels` and `lm_head`, and describe them for the log. It can be called again."""

    def _set_kernels(self, kernels: KernelConfig) -> None:
        self.kernels = kernels
        if "flex" in kernels.backend_names:
            import_library(kernels.device)
        self._trained = [weight for weight in self.parameters() if weight.requires_grad]

    def _make_lm_head(self, transform: LogitTransform) -> LMHead:
        """Return the chunked LM head, or the full-logits one if `reference_loss` asks for it."""
        kernels, layer = self.kernels, self.model.get_output_embeddings()
        if kernels.reference_loss:
            return FullLogitsLMHead(layer, kernels.dtype, transform)
        return ChunkedLMHead(layer, kernels.dtype, kernels.in_place, transform)

    @contextmanager
    def weights_fixed(self) -> Iterator[None]:
        """Return a context in which no weight changes. Every backward pass must run inside one."""
        if self.kernels.in_place and torch.is_grad_enabled():
            for weight in self._trained:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
            yield

    def cached_projections(self) -> list[Projection]:
        """Return the projections whose weights are cast only once inside `weights_fixed`."""
        return []

    @abstractmethod
    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the input of `lm_head`, as [batch * seq_len, features]."""

    def forward(
        self, batch: Batch, loss_fn: Callable[[Tensor, LMHead, Batch], ModelOutput]
    ) -> ModelOutput:
        """Compute the loss inside the root module's call, where FSDP has gathered the LM head."""
        hidden = self.hidden_states(batch)
        self.routing.keep_choices()
        aux_losses = self.routing.aux_losses(batch)
        return loss_fn(hidden, self.lm_head, batch)._replace(aux_losses=aux_losses)
