"""The dimensions and parameter counts that decide a model's memory. They need no weights."""

from typing import Literal, NamedTuple, Self

from transformers import PreTrainedModel

from finetune.config import Config
from finetune.config.schema import LoraConfig
from finetune.models import lora, wrap_model
from finetune.models.blocks import blocks_of
from finetune.models.decoder import FusedCausalLM
from finetune.models.lora.also_train import also_trained, weights_of
from finetune.models.storage import block_linears, storable

LayerKind = Literal["embedding", "lm_head", "linears", "norms"]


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
                "norms": any(w.ndim <= 1 for w in weights & weights_of(blocks_of(hf_model))),
            },
        )


class ModelDims(NamedTuple):
    fused: bool  # The model runs our fused blocks, not its own forward.
    num_layers: int
    num_blocks: int  # how many layers can be checkpointed or sharded
    hidden_size: int
    num_heads: int
    q_size: int  # num_heads * head_dim
    kv_size: int  # num_kv_heads * head_dim
    intermediate_size: int
    gated_mlp: bool
    parallel_residual: bool  # In a fused block, attention and the MLP read the same input.
    vocab_size: int
    num_params: int
    vector_params: int  # biases and norms
    storable_params: int  # in matrices that may be stored in a dtype other than fp32
    linear_params: int  # in the blocks' linear layers
    block_params: int  # in the largest block
    max_linear_params: int  # in the largest of the blocks' linear layers
    non_block_params: int
    lora_params_per_rank: int  # in_features + out_features, summed over LoRA's targets
    lora_in_features: int  # summed over LoRA's targets
    extra: ExtraTrainables

    @classmethod
    def of(cls, hf_model: PreTrainedModel, config: Config) -> Self:
        """Measure a model that is not quantized and has no adapters yet."""
        model = wrap_model(hf_model, config.train.fast_path)
        hf_config, num_params = hf_model.config.get_text_config(), hf_model.num_parameters()
        blocks = [sum(w.numel() for w in block.parameters()) for block in blocks_of(hf_model)]
        linears = {path: layer.weight.numel() for path, layer in block_linears(hf_model).items()}
        inner = getattr(hf_config, "intermediate_size", None) or getattr(hf_config, "n_inner", None)
        features = [lora.features(layer) for layer in lora.targets(hf_model, config.lora).values()]
        trained_in_full = weights_of(also_trained(hf_model, config.lora).values())
        return cls(
            fused=model.fused,
            num_layers=model.num_layers,
            num_blocks=len(blocks),
            hidden_size=model.hidden_size,
            num_heads=model.num_heads,
            q_size=model.num_heads * model.head_dim,
            kv_size=model.num_kv_heads * model.head_dim,
            intermediate_size=inner if isinstance(inner, int) else 4 * model.hidden_size,
            gated_mlp=any("gate" in path for path in linears),
            parallel_residual=isinstance(model, FusedCausalLM) and model.spec.parallel_residual,
            vocab_size=hf_config.vocab_size,
            num_params=num_params,
            vector_params=sum(w.numel() for w in hf_model.parameters() if w.ndim <= 1),
            storable_params=sum(w.numel() for w in storable(hf_model) - trained_in_full),
            linear_params=sum(linears.values()),
            block_params=max(blocks, default=0),
            max_linear_params=max(linears.values(), default=0),
            non_block_params=num_params - sum(blocks),
            lora_params_per_rank=sum(map(sum, features)),
            lora_in_features=sum(in_features for in_features, _ in features),
            extra=ExtraTrainables.of(hf_model, config.lora),
        )

    @property
    def lm_head_params(self) -> int:
        return self.vocab_size * self.hidden_size
