"""The dimensions and parameter counts that decide a model's memory. They need no weights."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.config.schema import PREFERENCE_OBJECTIVES, LoraConfig
from finetune.memory.trace import Tracer
from finetune.models import CausalLM, lora, wrap_model
from finetune.models.blocks import blocks_of
from finetune.models.causal_lm import AttentionLayer
from finetune.models.decoder import FusedCausalLM
from finetune.models.dropout import is_random_in_training
from finetune.models.experts import experts_of
from finetune.models.generic import GenericCausalLM
from finetune.models.hf_compat import (
    default_attention,
    expert_activation,
    expert_matrices,
    experts_per_token,
    is_tied,
)
from finetune.models.host_embedding import untied_tables
from finetune.models.linear_attention import delta_net_layers, state_shapes
from finetune.models.load import empty_model
from finetune.models.lora.also_train import also_trained, weights_of
from finetune.models.multimodal import non_text_weights, text_modules
from finetune.models.published import published_format
from finetune.models.storage import block_linears, matrix_shape, quantizable, storable
from finetune.models.survey import ChunkedParts, chunked_parts, survey_architecture
from finetune.models.teacher import about_teacher, teacher_architecture, teacher_config

LayerKind = Literal["embedding", "lm_head", "linears", "experts", "norms"]


class ExtraTrainables(NamedTuple):
    """What a LoRA run trains besides its adapters: `lora.also_train`, and single tokens' rows."""

    matrix_params: int
    vector_params: int  # biases and norms
    linear_params: int  # the part of `matrix_params` that is in the blocks' linear layers
    token_row_params: int  # 0 until the model's weights are loaded
    includes: dict[LayerKind, bool]

    @classmethod
    def of(cls, hf_model: PreTrainedModel, config: LoraConfig) -> Self:
        weights = weights_of(also_trained(hf_model, config).values())
        linears = weights & {layer.weight for layer in block_linears(hf_model).values()}
        frozen = {layer.weight for layer in lora.frozen_token_layers(hf_model, config).values()}
        return cls(
            matrix_params=sum(weight.numel() for weight in weights if weight.ndim > 1),
            vector_params=sum(weight.numel() for weight in weights if weight.ndim <= 1),
            linear_params=sum(weight.numel() for weight in linears),
            token_row_params=len(lora.trained_tokens(hf_model)) * sum(w.shape[1] for w in frozen),
            includes={
                "embedding": hf_model.get_input_embeddings().weight in weights,
                "lm_head": hf_model.get_output_embeddings().weight in weights,
                "linears": bool(linears),
                "experts": bool(weights & weights_of(experts_of(hf_model))),
                "norms": any(w.ndim <= 1 for w in weights & weights_of(blocks_of(hf_model))),
            },
        )


class ExpertDims(NamedTuple):
    """One MoE layer's experts. A row is one of a token's top_k choices."""

    num_experts: int
    top_k: int
    hidden_size: int
    up_size: int  # the up projection's out_features
    inner_size: int  # the down projection's in_features
    activation_size: int  # the elements that the activation function saves for a row, uncompiled
    adapted: bool

    @classmethod
    def of(cls, experts: Any, top_k: int, adapted: bool) -> Self:
        up, down = (matrix_shape(experts, name) for name in expert_matrices(experts))
        saved: dict[int, int] = {}

        def pack(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
            return tensor

        with torch.enable_grad(), saved_tensors_hooks(pack, lambda tensor: tensor):
            expert_activation(experts, torch.zeros(1, up[1], requires_grad=True))
        return cls(up[0], min(top_k, up[0]), up[2], up[1], down[2], sum(saved.values()), adapted)

    @property
    def params(self) -> int:
        return self.num_experts * self.hidden_size * (self.up_size + self.inner_size)

    @property
    def up_params(self) -> int:
        return self.num_experts * self.hidden_size * self.up_size


class DeltaNetDims(NamedTuple):
    """One Gated DeltaNet layer."""

    conv_size: int  # the features of q, k and v together
    state_size: int  # the fp32 values that it keeps for each answer that is being generated

    @classmethod
    def of(cls, layer: Any) -> Self:
        return cls(layer.conv_dim, sum(map(math.prod, state_shapes(layer))))


class BlockDims(NamedTuple):
    params: int
    experts: tuple[ExpertDims, ...]

    @property
    def dense_params(self) -> int:
        return self.params - sum(experts.params for experts in self.experts)

    @property
    def active_params(self) -> int:
        """Return how many of the weights one token is multiplied by."""
        return self.dense_params + sum(e.params * e.top_k // e.num_experts for e in self.experts)


class TeacherDims(NamedTuple):
    """The teacher of a distillation run."""

    dims: "ModelDims"
    checkpoint_dtype: torch.dtype | None
    attention_backends: tuple[str, ...] = ()  # one for each kind of layer, once they are chosen

    @classmethod
    def of(cls, config: Config) -> Self:
        architecture = teacher_architecture(config)
        with about_teacher():
            dims = ModelDims.of(empty_model(architecture), teacher_config(config))
        layers = tuple(layer._replace(dropout=0.0) for layer in dims.attention_layers)
        return cls(dims._replace(has_dropout=False, attention_layers=layers), architecture.dtype)


class ModelDims(NamedTuple):
    """A multimodal model's towers count only in `num_params` and in the two `tower_` fields."""

    fused: bool  # The model runs our fused blocks, not its own.
    fast: bool  # It is on the fast path, fused or not.
    chunked_loss: bool
    compiles: bool  # whether `train.compile=auto` compiles it on a GPU
    own_attention: str | None  # the implementation that it runs in place of our backends
    chunked_reference: ChunkedParts
    tracer: Tracer | None  # measures the blocks that the estimate has no formula for
    has_dropout: bool  # in training, which a preference objective runs without
    runs_trees: bool  # The branches of a prefix tree get the logits that they get alone.
    takes_kv_cache: bool  # It generates on our KV cache, and not on its own.
    short_rope_limit: int | None  # LongRoPE gives a longer example other frequencies.
    num_layers: int
    blocks: tuple[BlockDims, ...]  # the layers that can be checkpointed or sharded
    attention_layers: tuple[AttentionLayer, ...]
    delta_nets: tuple[DeltaNetDims, ...]
    hidden_size: int
    num_heads: int
    q_size: int  # num_heads * head_dim
    kv_size: int  # num_kv_heads * head_dim
    intermediate_size: int
    gated_mlp: bool
    parallel_residual: bool  # In a fused block, attention and the MLP read the same input.
    qk_norms: bool  # A fused block normalizes each query and key head.
    post_norms: bool  # It normalizes the outputs of attention and of the MLP.
    vocab_size: int
    tied_head: bool  # The LM head is the embedding.
    logit_softcap: float | None
    published_format: str  # the checkpoint's own 4-bit format, or "none"
    num_params: int
    vector_params: int  # biases and norms
    storable_params: int  # in matrices that may be stored in a dtype other than fp32
    quantizable_params: int  # the part of `storable_params` that a quantized run quantizes
    linear_params: int  # in the blocks' linear layers
    max_linear_params: int  # in the largest of the blocks' linear layers
    max_table_params: int  # in the largest embedding
    frozen_table_params: int  # in the embeddings that LoRA freezes, and that are not the LM head
    tower_params: int
    tower_matrix_params: int  # the part of `tower_params` that stays in the dtype it is loaded in
    lora_params_per_rank: int  # in_features + out_features, summed over LoRA's targets
    lora_layers: int  # how many linear layers have an adapter
    lora_in_features: int  # summed over those
    extra: ExtraTrainables
    teacher: TeacherDims | None = None

    @classmethod
    def of(cls, hf_model: PreTrainedModel, config: Config) -> Self:
        """Measure a model that is not quantized and has no adapters yet."""
        model = wrap_model(hf_model, config.train.fast_path)
        model.allows_dropout = config.train.objective not in PREFERENCE_OBJECTIVES
        is_random = any(map(is_random_in_training, text_modules(hf_model).values()))
        is_random |= bool(config.lora.rank and config.lora.dropout)
        hf_config, towers = hf_model.config.get_text_config(), non_text_weights(hf_model)
        linears = {path: layer.weight.numel() for path, layer in block_linears(hf_model).items()}
        inner = getattr(hf_config, "intermediate_size", None) or getattr(hf_config, "n_inner", None)
        features = [lora.features(layer) for layer in lora.targets(hf_model, config.lora).values()]
        adapted = lora.expert_targets(hf_model, config.lora)
        adapted_shapes = [matrix_shape(*slot) for slot in adapted]
        trained_in_full = weights_of(also_trained(hf_model, config.lora).values())
        matrices = storable(hf_model) - trained_in_full
        tables = [m.weight for m in text_modules(hf_model).values() if isinstance(m, nn.Embedding)]
        spec = model.spec if isinstance(model, FusedCausalLM) else None

        def block_dims(block: nn.Module) -> BlockDims:
            experts = tuple(
                ExpertDims.of(module, experts_per_token(hf_model.config), module in dict(adapted))
                for module in experts_of(block)
            )
            return BlockDims(_count(block.parameters()), experts)

        return cls(
            fused=model.fused,
            fast=config.train.fast_path,
            chunked_loss=model.chunked_loss,
            compiles=model.compiles,
            own_attention=default_attention(hf_model) if model.own_attention else None,
            chunked_reference=chunked_parts(hf_model.config),
            tracer=Tracer(hf_model.config) if _needs_tracing(model) else None,
            has_dropout=model.allows_dropout and is_random,
            runs_trees=model.runs_trees,
            takes_kv_cache=survey_architecture(hf_model.config, True).takes_kv_cache,
            short_rope_limit=_short_rope_limit(hf_config),
            num_layers=model.num_layers,
            blocks=tuple(map(block_dims, blocks_of(hf_model))),
            attention_layers=tuple(model.attention_layers),
            delta_nets=tuple(map(DeltaNetDims.of, delta_net_layers(hf_model))),
            hidden_size=model.hidden_size,
            num_heads=model.num_heads,
            q_size=model.num_heads * model.head_dim,
            kv_size=model.num_kv_heads * model.head_dim,
            intermediate_size=inner if isinstance(inner, int) else 4 * model.hidden_size,
            gated_mlp=any("gate" in path for path in linears),
            parallel_residual=bool(spec and spec.parallel_residual),
            qk_norms=bool(spec and spec.qk_norms),
            post_norms=bool(spec and spec.post_norms),
            vocab_size=hf_config.vocab_size,
            tied_head=is_tied(hf_model),
            logit_softcap=getattr(hf_config, "final_logit_softcapping", None),
            published_format=published_format(hf_model.config),
            num_params=hf_model.num_parameters(),
            vector_params=_count(w for w in set(hf_model.parameters()) - towers if w.ndim <= 1),
            storable_params=_count(matrices - towers),
            quantizable_params=_count(matrices & {getattr(*s) for s in quantizable(hf_model)}),
            linear_params=sum(linears.values()),
            max_linear_params=max(linears.values(), default=0),
            max_table_params=max((table.numel() for table in tables), default=0),
            frozen_table_params=_count(matrices.intersection(untied_tables(hf_model))),
            tower_params=_count(towers),
            tower_matrix_params=_count(matrices & towers),
            lora_params_per_rank=sum(map(sum, features))
            + sum(count * (rows + columns) for count, rows, columns in adapted_shapes),
            lora_layers=len(features),
            lora_in_features=sum(in_features for in_features, _ in features),
            extra=ExtraTrainables.of(hf_model, config.lora),
            teacher=TeacherDims.of(config) if config.distill.teacher else None,
        )

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def is_tiled(self, block: int) -> bool:
        """Return True if checkpointing the block runs its MLP in tiles."""
        return self.fused and not self.blocks[block].experts

    @property
    def block_params(self) -> int:
        """Return the number of weights in the largest block."""
        return max((block.params for block in self.blocks), default=0)

    @property
    def non_block_params(self) -> int:
        return self.num_params - sum(block.params for block in self.blocks)

    @property
    def experts(self) -> set[ExpertDims]:
        return {experts for block in self.blocks for experts in block.experts}

    @property
    def lm_head_params(self) -> int:
        return self.vocab_size * self.hidden_size


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _short_rope_limit(hf_config: Any) -> int | None:
    rope = getattr(hf_config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return rope.get("original_max_position_embeddings") if is_long else None


def _needs_tracing(model: CausalLM) -> bool:
    """Return False for a dense fused block that has no post-norms, and for the plain path."""
    if not isinstance(model, FusedCausalLM):
        return isinstance(model, GenericCausalLM)
    return bool(experts_of(model.model) or model.spec.post_norms)
