"""All that a command needs and that is cheap to check, before any weights are loaded."""

import logging
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config import Config, with_values
from finetune.data.chat.prompt import encode_prompt, render_prompt
from finetune.data.load import LoadedData, load_data
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.data.pins import Pins
from finetune.distributed import Group, join_group
from finetune.memory.fit import plan_run, require_host_room
from finetune.memory.planner import Planner
from finetune.models.hf_model import is_known_to_leak
from finetune.models.load import (
    empty_model,
    load_architecture,
    load_model,
    load_tokenizer,
    max_positions,
    require_finite_weights,
)
from finetune.models.lora import frozen_token_layers, set_trained_tokens
from finetune.models.lora.token_rows import TrainedToken, require_trainable_rows, tokens_to_train
from finetune.models.specs import SPECS
from finetune.models.storage import loading_dtype
from finetune.models.vocabulary import add_eos_token_ids, add_tokens
from finetune.utils.device import resolve_precision
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)


class Prompts(NamedTuple):
    """`eval.prompts`"""

    tokens: dict[str, list[int]]
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int  # of an answer


class Inputs(NamedTuple):
    config: Config
    group: Group
    tokenizer: PreTrainedTokenizerBase
    data: LoadedData
    corpus: Corpus
    architecture: PreTrainedConfig
    prompts: Prompts | None

    def plan(self) -> Planner:
        """Refuses a run that cannot fit."""
        config, architecture = self.config, self.architecture
        stock = empty_model(architecture)
        planner = plan_run(config, self.corpus, stock, architecture.dtype, self.group)
        with self.group.sharing_errors():
            require_host_room(planner)
        return planner

    def load_base(self) -> PreTrainedModel | None:
        """The model as it was published, in the main process."""
        with self.group.sharing_errors():
            return self._load() if self.group.is_main else None

    def load_model(self, base: PreTrainedModel | None = None) -> PreTrainedModel:
        """The stock model, with the tokens that the data needs. It has its weights only in the
        main process. `base` is the result of `load_base`, if that has been called.

        Under LoRA, the model also carries the tokens whose rows `prepare` makes trainable.
        """
        tokens = []
        with self.group.sharing_errors():
            if self.group.is_main:
                base = base or self._load()
                if self.config.lora.rank:
                    tokens = self._add_tokens_for_adapter(base)
                else:
                    add_tokens(base, self.data.new_tokens, self.config.train.seed)
                add_eos_token_ids(base, [self.tokenizer.eos_token_id, *self.data.end_tokens])
        architecture = self.group.on_main(lambda: base and base.config)
        model = base or empty_model(architecture)
        set_trained_tokens(model, self.group.on_main(lambda: tokens))
        return model

    def _add_tokens_for_adapter(self, model: PreTrainedModel) -> list[TrainedToken]:
        """Add the new tokens, and return those whose rows the adapter has to train."""
        new, rows = self.data.new_tokens, len(model.get_input_embeddings().weight)
        if new and new[-1] >= rows:
            # The tokenizer may have had more tokens than the model already. They gain rows too.
            new = list(range(min(new[0], rows), new[-1] + 1))
            log.warning(
                "lora: the new tokens need a larger embedding. AutoPeftModelForCausalLM resizes "
                "the base by itself; before PeftModel.from_pretrained, call "
                "resize_token_embeddings(%d)",
                new[-1] + 1,
            )
        # PEFT grows an adapter's base to the tokenizer's length, and no further.
        add_tokens(model, new, self.config.train.seed, multiple=1)
        if not (layers := frozen_token_layers(model, self.config.lora)):
            return []
        tokens = tokens_to_train(model, self.tokenizer, self.corpus.train.examples, new)
        if tokens:
            require_trainable_rows(layers)
        return tokens

    def _load(self) -> PreTrainedModel:
        name = self.config.model.name
        model = load_model(name, loading_dtype(self.config, self.architecture.dtype))
        require_finite_weights(model, name)
        return model


def load_inputs(config: Config, pins: Pins | None = None, legacy: bool = False) -> Inputs:
    """`pins` are those of the run's first start, if this is a later one. With `legacy`, the
    tokenizer and the tokens are those that a run of format 1 had.
    """
    group = join_group(needs_device=False)
    with group.sharing_errors():
        resolve_precision(config.train.precision, group.device)
        architecture = load_architecture(config.model.name)
        tokenizer = load_tokenizer(config.model.name, repair=not legacy)
        data = load_data(config.data, tokenizer, pins, legacy)
    packable = group.on_main(lambda: can_pack(config, architecture))
    with group.sharing_errors():
        corpus = build_corpus(
            data.train, data.eval, with_values(config, {"data.packing": packable})
        )
        _require_fit(data, corpus, architecture)
        prompts = _prompts(config, tokenizer, data, architecture)
    if group.world_size > 1 and len(set(group.all_gather(corpus.digest))) > 1:
        raise InputError(
            "data.train: the processes have read different data. Give every machine the same files."
        ).shared()
    return Inputs(config, group, tokenizer, data, corpus, architecture, prompts)


def _prompts(
    config: Config,
    tokenizer: PreTrainedTokenizerBase,
    data: LoadedData,
    architecture: PreTrainedConfig,
) -> Prompts | None:
    tokens, form = {}, data.prompt_format
    for number, prompt in enumerate(config.eval.prompts, 1):
        asker = f"eval.prompts, number {number}"
        text = prompt
        if form == "chat":
            text = render_prompt(tokenizer, prompt, None, asker, data.pins.template_date)
        tokens[prompt] = encode_prompt(tokenizer, text, form, max_positions(architecture), asker)
    return Prompts(tokens, tokenizer, config.eval.max_new_tokens) if tokens else None


def can_pack(config: Config, architecture: PreTrainedConfig) -> bool:
    """Return `data.packing`, or False for a model that cannot keep packed examples apart."""
    kind = architecture.model_type
    if kind in SPECS or not config.data.packing or not is_known_to_leak(architecture):
        return config.data.packing
    log.warning(
        "data.packing: turned off, as a %s model lets packed examples see each other. "
        "Each row holds one example",
        kind,
    )
    return False


def require_positions(corpus: Corpus, architecture: PreTrainedConfig) -> None:
    longest = corpus.shape(1).max_seqlen
    if longest > (positions := max_positions(architecture) or longest):
        raise InputError(
            f"data.max_length: an example has {longest} tokens, but the model has {positions} "
            f"positions. Set data.max_length={positions}."
        )


def _require_fit(data: LoadedData, corpus: Corpus, architecture: PreTrainedConfig) -> None:
    require_positions(corpus, architecture)
    config = architecture.get_text_config()
    if data.highest_token >= config.vocab_size and not data.new_tokens:
        raise InputError(
            f"model.name: the tokenizer gives token {data.highest_token}, but the model has only "
            f"{config.vocab_size}. Save the model with its own tokenizer."
        )
