"""The model and data that every trainer in a benchmark gets."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from finetune.bench.options import shape_config
from finetune.config import Config
from finetune.data.batch import IGNORE_INDEX, Example
from finetune.data.examples import Examples
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.distributed import join_group
from finetune.models.blocks import blocks_of
from finetune.models.hf_compat import is_experts, is_tied
from finetune.models.load import empty_model, load_hf_config, load_model, require_finite_weights
from finetune.models.storage import dequantize, frozen_block_matrices, loading_dtype, storable
from finetune.training.inputs import load_inputs, require_positions
from finetune.training.loop import Trainer
from finetune.training.setup import prepare
from finetune.utils.errors import InputError

# These count elements.
ALIGNMENT = 8
POOL_SLACK = 2**24  # how far apart two of the largest matrices can start
GENERATED_AT_ONCE = 2**26


class Workload(NamedTuple):
    shape: str | None  # a key of SHAPES for random weights, or None to load `model.name`
    lengths: str | None  # "full" or "mixed" for random examples, or None to load `data.train`
    layers: int | None = None  # how many of the shape's layers to keep, or None for all

    def architecture(self, config: Config) -> PreTrainedConfig:
        if self.shape:
            return architecture(self.shape, config, self.layers)
        return load_hf_config(config.model.name, config.model.revision)

    def model(self, config: Config, device: torch.device) -> PreTrainedModel:
        """Return a plain model, which is unquantized even if its checkpoint is not."""
        dequantize(model := self._load(config, device))
        return model

    def _load(self, config: Config, device: torch.device) -> PreTrainedModel:
        if self.shape:
            return random_model(self.shape, config, device, self.layers)
        dtype = loading_dtype(config, self.architecture(config).dtype)
        model = load_model(
            config.model.name, dtype, config.model.quantization, revision=config.model.revision
        )
        require_finite_weights(model, config.model.name)
        return model

    def corpus(self, config: Config) -> Corpus:
        hf_config = self.architecture(config)
        if self.lengths:
            corpus = random_corpus(self.lengths, config, hf_config.get_text_config().vocab_size)
            require_positions(corpus, hf_config)
            return corpus
        inputs = load_inputs(config)
        if inputs.data.highest_token >= hf_config.get_text_config().vocab_size:
            raise InputError(
                f"data.train: it has token {inputs.data.highest_token}, which the benchmark's "
                "model lacks. Use another tokenizer, and no data.special_tokens."
            )
        return inputs.corpus

    def trainer(self, config: Config) -> Trainer:
        group, corpus = join_group(), self.corpus(config)
        setup = prepare(config, corpus, self._load(config, group.device), group)
        return Trainer(config, corpus, setup)


def architecture(shape: str, config: Config, layers: int | None = None) -> PreTrainedConfig:
    return AutoConfig.for_model(**shape_config(shape, config.data.max_length, layers))


def random_model(
    shape: str, config: Config, device: torch.device, layers: int | None = None
) -> PreTrainedModel:
    """Build a model with random weights in host memory, as if it had been loaded.

    For a GPU, the blocks' matrices are overlapping views of one random buffer, which saves time and
    host memory. Nothing may change them in place before moving them to the GPU separates them.
    """
    hf_config = architecture(shape, config, layers)
    dtype, model = loading_dtype(config, hf_config.dtype), empty_model(hf_config)
    generator = torch.Generator(device).manual_seed(config.train.seed)
    offsets = np.random.default_rng(config.train.seed)

    def normal(count: int, std: float, dtype: torch.dtype) -> Tensor:
        values = torch.empty(count, dtype=dtype)
        for chunk in values.split(GENERATED_AT_ONCE):
            noise = torch.empty(len(chunk), device=device).normal_(std=std, generator=generator)
            chunk.copy_(noise.to(dtype))
        return values

    std = getattr(hf_config.get_text_config(), "initializer_range", 0.02)
    block_std, embedding_std = _stds_that_spread_tokens(model, std)
    matrices, embedding = storable(model), model.get_input_embeddings().weight
    in_blocks = {getattr(module, name) for module, name in frozen_block_matrices(model).values()}
    largest = max((weight.numel() for weight in in_blocks), default=0)
    pool = normal(largest + POOL_SLACK, block_std, dtype) if device.type == "cuda" else None

    def values_of(weight: Tensor) -> Tensor:
        if weight not in in_blocks:
            its_dtype = dtype if weight in matrices else torch.float32
            return normal(weight.numel(), embedding_std if weight is embedding else std, its_dtype)
        if pool is None:
            return normal(weight.numel(), block_std, dtype)
        start = ALIGNMENT * int(offsets.integers((len(pool) - weight.numel()) // ALIGNMENT))
        return pool[start : start + weight.numel()]

    _initialize_vectors(model, config.train.seed)
    for weight in model.parameters():
        if weight.is_meta:
            torch.utils.swap_tensors(weight, nn.Parameter(values_of(weight).view(weight.shape)))
    model.config.dtype = dtype
    return model


def _stds_that_spread_tokens(model: PreTrainedModel, std: float) -> tuple[float, float]:
    """Return the standard deviations of the blocks' matrices and of the embedding.

    Random attention averages the tokens, until all hidden states are alike and choose the same
    experts. So in a mixture of experts, the blocks add little to a large embedding.
    """
    if not any(map(is_experts, model.modules())):
        return std, std
    return std / (2 * len(blocks_of(model))) ** 0.25, std if is_tied(model) else 1.0


def _initialize_vectors(model: PreTrainedModel, seed: int) -> None:
    """Give norms, biases, sinks and decay rates the model's own initial values."""
    for name, weight in model.named_parameters():
        if weight.ndim <= 1:
            values = torch.full(weight.shape, float(name.endswith("weight")))
            torch.utils.swap_tensors(weight, nn.Parameter(values))
    for part in (*model.modules(), *model.buffers()):
        vars(part).pop("_is_hf_initialized", None)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model.initialize_weights()
    # Gemma 4 has its softmax scale in this norm. Without it, attention is too sharp for bf16.
    attention: Any
    for attention in model.modules():
        if getattr(attention, "scaling", None) == 1 and hasattr(attention, "k_norm"):
            attention.k_norm.weight.data *= attention.head_dim**-0.5


def random_corpus(lengths: str, config: Config, vocab_size: int = 50304) -> Corpus:
    """Make enough random examples to fill every step. Mixed lengths are log-uniform."""
    rng, seq_len = np.random.default_rng(config.train.seed), config.data.max_length
    log_range = math.log(max(seq_len / 64, 2)), math.log(seq_len)

    def examples(rows: int) -> Examples:
        generated, tokens = [], 0
        while tokens < rows * seq_len:
            length = round(math.exp(rng.uniform(*log_range))) if lengths == "mixed" else seq_len
            input_ids = rng.integers(vocab_size, size=length, dtype=np.int32)
            labels = input_ids.copy()
            labels[0] = IGNORE_INDEX
            generated.append(Example(input_ids, labels))
            tokens += length
        return Examples.of(generated)

    rows, steps = config.train.batch_size, config.train.steps or 1
    return build_corpus(examples(rows * steps), examples(math.ceil(rows / 4)), config)
