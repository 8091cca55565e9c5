"""The model and data that every trainer in a benchmark gets."""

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
from finetune.distributed import join_group
from finetune.models.load import filled_model, load_hf_config, load_model, require_finite_weights
from finetune.models.storage import loading_dtype
from finetune.training.inputs import load_inputs, require_positions
from finetune.training.loop import Trainer
from finetune.training.setup import prepare
from finetune.utils.errors import InputError

ALIGNMENT = 8  # elements


class Workload(NamedTuple):
    shape: str | None  # a key of SHAPES for random weights, or None to load `model.name`
    lengths: str | None  # "full" or "mixed" for random examples, or None to load `data.train`

    def architecture(self, config: Config) -> PreTrainedConfig:
        return architecture(self.shape, config) if self.shape else load_hf_config(config.model.name)

    def model(self, config: Config, device: torch.device) -> PreTrainedModel:
        if self.shape:
            return random_model(self.shape, config, device)
        dtype = loading_dtype(config, self.architecture(config).dtype)
        model = load_model(config.model.name, dtype)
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
        setup = prepare(config, corpus, self.model(config, group.device), group)
        return Trainer(config, corpus, setup)


def architecture(shape: str, config: Config) -> PreTrainedConfig:
    return AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=config.data.max_length)


def random_model(shape: str, config: Config, device: torch.device) -> PreTrainedModel:
    """Build a model with random weights in host memory, as if it had been loaded.

    For a GPU, the blocks' matrices are overlapping views of one random buffer, which saves
    seconds. Moving them to the GPU makes them separate tensors.
    """
    hf_config = architecture(shape, config)
    dtype = loading_dtype(config, hf_config.dtype)
    generator = torch.Generator(device).manual_seed(config.train.seed)
    offsets = np.random.default_rng(config.train.seed)

    def normal(count: int) -> Tensor:
        values = torch.empty(count, device=device)
        return values.normal_(std=hf_config.initializer_range, generator=generator).to(dtype).cpu()

    on_gpu = device.type == "cuda"
    pool = normal(2 * hf_config.hidden_size * hf_config.intermediate_size) if on_gpu else None

    def matrix(name: str, size: torch.Size) -> Tensor:
        if pool is None or "layers" not in name:
            return normal(size.numel()).view(size)
        start = ALIGNMENT * int(offsets.integers((len(pool) - size.numel()) // ALIGNMENT))
        return pool[start : start + size.numel()].view(size)

    model = filled_model(hf_config, matrix)
    model.config.dtype = dtype
    return model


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
