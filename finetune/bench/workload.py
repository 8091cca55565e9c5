"""The model and data that every contender gets."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from finetune.bench.options import SHAPES
from finetune.config import Config
from finetune.data.batch import IGNORE_INDEX, Example
from finetune.data.examples import Examples
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.models.load import filled_model, load_architecture, load_model, require_finite_weights
from finetune.models.storage import loading_dtype
from finetune.training.inputs import load_inputs, require_positions
from finetune.utils.errors import InputError

ALIGNMENT = 8  # weights


class Workload(NamedTuple):
    shape: str | None  # of random weights; else those of `model.name`
    lengths: str | None  # of random examples; else those of `data.train`

    def architecture(self, config: Config) -> PreTrainedConfig:
        if self.shape:
            return architecture(self.shape, config)
        return load_architecture(config.model.name)

    def model(self, config: Config, device: torch.device) -> PreTrainedModel:
        if self.shape:
            return random_model(self.shape, config, device)
        model = load_model(
            config.model.name, loading_dtype(config, self.architecture(config).dtype)
        )
        require_finite_weights(model, config.model.name)
        return model

    def corpus(self, config: Config) -> Corpus:
        published = self.architecture(config)
        if self.lengths:
            corpus = random_corpus(self.lengths, config, published.get_text_config().vocab_size)
            require_positions(corpus, published)
            return corpus
        inputs = load_inputs(config)
        if inputs.data.highest_token >= published.get_text_config().vocab_size:
            raise InputError(
                f"data.train: it has token {inputs.data.highest_token}, which the benchmark's "
                "model lacks. Use another tokenizer, and no data.special_tokens."
            )
        return inputs.corpus


def architecture(shape: str, config: Config) -> PreTrainedConfig:
    return AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=config.data.max_length)


def random_model(shape: str, config: Config, device: torch.device) -> PreTrainedModel:
    """In host memory, as if loaded. For a GPU, which gets copies of them, the blocks' matrices
    are windows at random places on one draw. That spares seconds.
    """
    published = architecture(shape, config)
    dtype = loading_dtype(config, published.dtype)
    random = torch.Generator(device).manual_seed(config.train.seed)
    places = np.random.default_rng(config.train.seed)

    def drawn(count: int) -> Tensor:
        values = torch.empty(count, device=device)
        return values.normal_(std=published.initializer_range, generator=random).to(dtype).cpu()

    on_gpu = device.type == "cuda"
    pool = drawn(2 * published.hidden_size * published.intermediate_size) if on_gpu else None

    def matrix(name: str, size: torch.Size) -> Tensor:
        if pool is None or "layers" not in name:
            return drawn(size.numel()).view(size)
        start = ALIGNMENT * int(places.integers((len(pool) - size.numel()) // ALIGNMENT))
        return pool[start : start + size.numel()].view(size)

    model = filled_model(published, matrix)
    model.config.dtype = dtype
    return model


def random_corpus(lengths: str, config: Config, vocabulary: int = 50304) -> Corpus:
    """Enough examples that no step is short. Mixed lengths are uniform in their logarithm."""
    random = np.random.default_rng(config.train.seed)
    longest = config.data.max_length

    def examples(rows: int) -> Examples:
        made, tokens = [], 0
        while tokens < rows * longest:
            length = longest
            if lengths == "mixed":
                length = round(
                    math.exp(random.uniform(math.log(max(longest / 64, 2)), math.log(longest)))
                )
            input_ids = random.integers(vocabulary, size=length, dtype=np.int32)
            labels = input_ids.copy()
            labels[0] = IGNORE_INDEX
            made.append(Example(input_ids, labels))
            tokens += length
        return Examples.of(made)

    rows = config.train.batch_size
    return build_corpus(
        examples(rows * (config.train.steps or 1)), examples(math.ceil(rows / 4)), config
    )
