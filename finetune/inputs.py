"""All that a command needs and that is cheap to check, before any weights are loaded."""

from typing import NamedTuple

from accelerate import Accelerator
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from finetune.config import Config
from finetune.data.corpus import Corpus, load_corpus
from finetune.device import make_accelerator, resolve_precision
from finetune.errors import InputError
from finetune.model.load import load_architecture, load_tokenizer


class Inputs(NamedTuple):
    accelerator: Accelerator
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus


def load_inputs(config: Config) -> Inputs:
    accelerator = make_accelerator()
    resolve_precision(config.train.precision, accelerator.device)
    architecture = load_architecture(config.model.name)
    tokenizer = load_tokenizer(config.model.name)
    corpus = load_corpus(config, tokenizer)
    _require_fit(corpus, architecture)
    return Inputs(accelerator, tokenizer, corpus)


def _require_fit(corpus: Corpus, architecture: PreTrainedConfig) -> None:
    config = architecture.get_text_config()
    longest = corpus.shape(1).longest_example
    if longest > (positions := getattr(config, "max_position_embeddings", longest)):
        raise InputError(
            f"data.max_length: an example has {longest} tokens, but the model has {positions} "
            f"positions. Set data.max_length={positions}."
        )
    highest = max(e.input_ids.max() for row in (*corpus.train, *corpus.eval) for e in row)
    if highest >= config.vocab_size:
        raise InputError(
            f"model.name: the tokenizer gives token {highest}, but the model has only "
            f"{config.vocab_size}. Save the model with its own tokenizer."
        )
