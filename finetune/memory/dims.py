"""The sizes that decide a model's memory. A model without weights has them too."""

from typing import NamedTuple, Self

from torch import nn
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.models import lora, wrap_model
from finetune.models.blocks import blocks_of
from finetune.models.lora.also_train import also_trained, weights_of
from finetune.models.storage import block_linears, storable


class ExtraTrainables(NamedTuple):
    """What a LoRA run trains beside its adapters. Sizes count weights."""

    matrices: int = 0  # of `lora.also_train`
    vectors: int = 0
    linears: int = 0  # of those matrices, in the blocks' linear layers
    embedding: bool = False  # whether it is among them
    head: bool = False
    norms: bool = False  # whether a block has a trained vector
    token_rows: int = 0  # known only once the model's weights are loaded

    @classmethod
    def of(cls, stock: PreTrainedModel, config: Config) -> Self:
        weights = weights_of(also_trained(stock, config.lora).values())
        linears = {layer.weight for layer in block_linears(stock).values()}
        frozen = {layer.weight for layer in lora.frozen_token_layers(stock, config.lora).values()}
        return cls(
            matrices=sum(weight.numel() for weight in weights if weight.ndim > 1),
            vectors=sum(weight.numel() for weight in weights if weight.ndim <= 1),
            linears=sum(weight.numel() for weight in weights & linears),
            embedding=stock.get_input_embeddings().weight in weights,
            head=stock.get_output_embeddings().weight in weights,
            norms=any(weight.ndim <= 1 for weight in weights & weights_of(blocks_of(stock))),
            token_rows=len(lora.trained_tokens(stock)) * sum(w.shape[1] for w in frozen),
        )


class ModelDims(NamedTuple):
    """Sizes count weights, not bytes."""

    fused: bool
    num_layers: int
    blocks: int  # the layers that can be recomputed or sharded
    hidden_size: int
    num_heads: int
    query_width: int  # of all heads
    key_width: int
    mlp_width: int
    gated: bool
    parallel: bool  # attention and the MLP read the same input
    vocabulary: int
    weights: int
    vectors: int
    storable: int  # in matrices that may have another format than fp32
    linears: int  # of those, in the blocks
    largest_block: int
    largest_matrix: int  # in a block
    outside_blocks: int
    adapted: int  # the inputs and outputs of the layers that LoRA would adapt
    adapted_inputs: int
    beside: ExtraTrainables

    @classmethod
    def of(cls, stock: PreTrainedModel, config: Config) -> Self:
        """Before the model is quantized or adapted."""
        model = wrap_model(stock, config.train.fast_path)
        sizes, weights = stock.config.get_text_config(), stock.num_parameters()
        blocks = [_count(block) for block in blocks_of(stock)]
        linears = {path: layer.weight.numel() for path, layer in block_linears(stock).items()}
        mlp_width = getattr(sizes, "intermediate_size", None) or getattr(sizes, "n_inner", None)
        adapted = lora.targets(stock, config.lora).values()
        in_full = weights_of(also_trained(stock, config.lora).values())
        return cls(
            fused=model.fused,
            num_layers=model.num_layers,
            blocks=len(blocks),
            hidden_size=model.hidden_size,
            num_heads=model.num_heads,
            query_width=model.num_heads * model.head_dim,
            key_width=model.num_kv_heads * model.head_dim,
            mlp_width=mlp_width if isinstance(mlp_width, int) else 4 * model.hidden_size,
            gated=any("gate" in path for path in linears),
            parallel=getattr(sizes, "use_parallel_residual", sizes.model_type == "gptj"),
            vocabulary=sizes.vocab_size,
            weights=weights,
            vectors=sum(weight.numel() for weight in stock.parameters() if weight.ndim <= 1),
            storable=sum(weight.numel() for weight in storable(stock) - in_full),
            linears=sum(linears.values()),
            largest_block=max(blocks, default=0),
            largest_matrix=max(linears.values(), default=0),
            outside_blocks=weights - sum(blocks),
            adapted=sum(sum(lora.features(layer)) for layer in adapted),
            adapted_inputs=sum(lora.features(layer)[0] for layer in adapted),
            beside=ExtraTrainables.of(stock, config),
        )

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden_size


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
