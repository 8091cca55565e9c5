"""All that a command needs and that is cheap to check, before any weights are loaded."""

from typing import NamedTuple

from accelerate import Accelerator
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config import Config
from finetune.data.corpus import Corpus, build_corpus
from finetune.data.load import Loaded, load_data
from finetune.device import make_accelerator, resolve_precision
from finetune.errors import InputError
from finetune.model.load import load_architecture, load_model, load_tokenizer
from finetune.model.vocabulary import add_end_tokens, add_tokens


class Inputs(NamedTuple):
    config: Config
    accelerator: Accelerator
    tokenizer: PreTrainedTokenizerBase
    data: Loaded
    corpus: Corpus

    def load_model(self) -> PreTrainedModel:
        """The stock model, with the tokens that the data needs."""
        model = load_model(self.config.model.name)
        add_tokens(model, self.data.new_tokens, self.config.train.seed)
        add_end_tokens(model, [self.tokenizer.eos_token_id, *self.data.end_tokens])
        return model


def load_inputs(config: Config) -> Inputs:
    accelerator = make_accelerator()
    resolve_precision(config.train.precision, accelerator.device)
    architecture = load_architecture(config.model.name)
    tokenizer = load_tokenizer(config.model.name)
    data = load_data(config.data, tokenizer)
    corpus = build_corpus(data.train, data.eval, config)
    _require_fit(data, corpus, architecture)
    return Inputs(config, accelerator, tokenizer, data, corpus)


def _require_fit(data: Loaded, corpus: Corpus, architecture: PreTrainedConfig) -> None:
    config = architecture.get_text_config()
    longest = corpus.shape(1).longest_example
    if longest > (positions := getattr(config, "max_position_embeddings", longest)):
        raise InputError(
            f"data.max_length: an example has {longest} tokens, but the model has {positions} "
            f"positions. Set data.max_length={positions}."
        )
    if data.highest_token >= config.vocab_size and not data.new_tokens:
        raise InputError(
            f"model.name: the tokenizer gives token {data.highest_token}, but the model has only "
            f"{config.vocab_size}. Save the model with its own tokenizer."
        )
