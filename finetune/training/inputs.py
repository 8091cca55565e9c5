"""Load and check the tokenizer and the data, which is cheap, and on request the model."""

import logging
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.config import Config, with_values
from finetune.config.schema import EvalConfig, ModelConfig
from finetune.data.chat.prompt import encode_prompt, render_prompt
from finetune.data.load import LoadedData, load_data
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.data.pins import Pins
from finetune.distributed import Group, join_group
from finetune.memory.fit import plan_run, require_host_memory
from finetune.memory.planner import Planner
from finetune.models import load, packs
from finetune.models.load import (
    empty_model,
    load_hf_config,
    load_tokenizer,
    max_positions,
    resolve_commit,
)
from finetune.models.lora import frozen_token_layers, set_trained_tokens
from finetune.models.lora.also_train import also_trained
from finetune.models.lora.contents import find_contents
from finetune.models.lora.restore import restore_adapter, with_restored_tokens
from finetune.models.lora.selection import log_passed_over
from finetune.models.lora.token_rows import TrainedToken, require_trainable_rows, tokens_to_train
from finetune.models.multimodal import text_only
from finetune.models.published import published_format
from finetune.models.storage import (
    cast_weights,
    deferred,
    leave_experts_unquantized,
    loading_dtype,
    set_planned_formats,
)
from finetune.models.teacher import (
    about_teacher,
    require_readable,
    require_same_vocabulary,
    teacher_architecture,
)
from finetune.models.vocabulary import add_eos_token_ids, add_tokens
from finetune.training.starting_adapter import StartingAdapter, open_adapter
from finetune.utils.device import resolve_precision
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)


class Prompts(NamedTuple):
    """The tokenized `eval.prompts`."""

    tokens: dict[str, list[int]]
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int


class Inputs(NamedTuple):
    config: Config
    group: Group
    tokenizer: PreTrainedTokenizerBase
    data: LoadedData
    corpus: Corpus
    architecture: PreTrainedConfig
    prompts: Prompts | None
    quantizes_experts: bool = True  # False resumes a QLoRA run of a version that could not.
    adapter: StartingAdapter | None = None  # the adapter that the run trains further

    @property
    def commit(self) -> str | None:
        """Return the commit of `model.name` on the Hub, or None for a local folder."""
        return self.data.pins.commit_of(self.config.model)

    def plan(self) -> Planner:
        """Plan the memory without loading any weights, and refuse a run that cannot fit."""
        model = self._as_begun(empty_model(self.architecture))
        planner = plan_run(self.config, self.corpus, model, self.architecture.dtype, self.group)
        with self.group.sharing_errors():
            require_host_memory(planner)
        return planner

    def load_base(self) -> PreTrainedModel | None:
        """Load the unmodified model on rank 0. The other ranks get None.

        With several ranks, the blocks' matrices are deferred until the strategy places them.
        """
        with self.group.sharing_errors():
            return self._load() if self.group.is_main else None

    def load_model(self, base: PreTrainedModel | None = None) -> PreTrainedModel:
        """Return the transformers model with the data's new tokens. Only rank 0 has its weights.

        Pass `base` if `load_base` has been called. With LoRA, the model also records the tokens
        whose embedding rows `prepare` makes trainable, and the weights of a starting adapter.
        """
        tokens = []
        with self.group.sharing_errors():
            if self.group.is_main:
                base = base or self._load()
                if self.config.lora.rank:
                    log_passed_over(base, self.config.lora)
                    tokens = self._add_tokens_for_adapter(base)
                else:
                    add_tokens(base, self.data.new_tokens, self.config.train.seed)
                add_eos_token_ids(base, [self.tokenizer.eos_token_id, *self.data.end_tokens])
        architecture = self.group.on_main(lambda: base and base.config)
        model = base or empty_model(architecture)
        if not base:
            cast_weights(
                model, loading_dtype(self.config, self.architecture.dtype), text_only=False
            )
        formats = self.group.on_main(lambda: getattr(base, "planned_formats", None))
        if formats is not None:
            set_planned_formats(model, formats)
        set_trained_tokens(model, self.group.on_main(lambda: tokens))
        return model

    def _add_tokens_for_adapter(self, model: PreTrainedModel) -> list[TrainedToken]:
        """Add the new tokens, and return the tokens whose embedding rows the adapter trains."""
        restored = {}
        if self.adapter:
            restored = restore_adapter(model, self.adapter.saved, self.data.new_tokens)
            self.adapter.restore_generation_config(model)
        new, vocab_size = self.data.new_tokens, len(model.get_input_embeddings().weight)
        if new and new[-1] >= vocab_size:
            # Any tokens that the tokenizer had beyond the model's vocabulary gain rows too.
            new = list(range(min(new[0], vocab_size), new[-1] + 1))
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
        if restored:
            tokens = with_restored_tokens(model, self.tokenizer, tokens, restored, layers.values())
        if tokens:
            require_trainable_rows(layers)
        return tokens

    def _load(self) -> PreTrainedModel:
        name, dtype = self.config.model.name, loading_dtype(self.config, self.architecture.dtype)
        defer = self.group.world_size > 1
        model = load.load_model(name, dtype, self.config.model.quantization, defer, self.commit)
        _require_unquantized(also_trained(model, self.config.lora))
        load.require_finite_weights(model, name)
        if self.adapter:
            self.adapter.require_own_base(model, name)
        return self._as_begun(model)

    def _as_begun(self, model: PreTrainedModel) -> PreTrainedModel:
        """Apply to the model what `inputs_as_begun` has changed for a resumed run."""
        if type(model.config) is not type(self.architecture):
            model = text_only(model) or model
        if not self.quantizes_experts:
            leave_experts_unquantized(model)
        return model


def load_inputs(config: Config, pins: Pins | None = None, legacy: bool = False) -> Inputs:
    """Load all but the weights. A resumed run passes the `pins` of its first start.

    With `legacy`, tokenize as the version that wrote checkpoint format 1 did. A config that names a
    run or an adapter must have been through `resolve_start`.
    """
    group = join_group(needs_device=False)
    with group.sharing_errors():
        resolve_precision(config.train.precision, group.device)
    commit = group.on_main(lambda: model_commit(config.model, pins))
    pins = (pins or Pins()).with_commit(config.model, commit)
    with group.sharing_errors():
        architecture = load_hf_config(config.model.name, commit)
        require_lora_if_quantized(config, architecture)
        source, vocab_size = config.model.name, architecture.get_text_config().vocab_size
        if adapter := open_adapter(config.model.adapter) if config.model.adapter else None:
            source = adapter.tokenizer_source(source)
            vocab_size = find_contents(empty_model(architecture), adapter.saved).vocab_size
        tokenizer = load_tokenizer(source, commit, repair=not legacy)
        teacher = teacher_architecture(config) if config.distill.teacher else None
        data = load_data(config.data, tokenizer, pins, legacy, config.train.objective)
        if teacher:
            require_same_vocabulary(config, tokenizer, data.new_tokens)
    packing = group.on_main(lambda: can_pack(config, architecture))
    if packing and teacher:
        with about_teacher():
            packing = group.on_main(lambda: can_pack(config, teacher, "teacher"))
    with group.sharing_errors():
        corpus = build_corpus(data.train, data.eval, with_values(config, {"data.packing": packing}))
        require_positions(corpus, architecture)
        _require_vocabulary(data, vocab_size)
        if teacher:
            require_readable(teacher, corpus.shape(1).max_seqlen, data.highest_token)
        prompts = _tokenize_prompts(config.eval, tokenizer, data, max_positions(architecture))
    if group.world_size > 1 and len(set(group.all_gather(corpus.digest))) > 1:
        raise InputError(
            "data.train: the processes have read different data. Give every machine the same files."
        ).shared()
    quantizes_experts = not adapter or adapter.quantizes_experts
    return Inputs(
        config, group, tokenizer, data, corpus, architecture, prompts, quantizes_experts, adapter
    )


def model_commit(model: ModelConfig, pins: Pins | None) -> str | None:
    """Return the Hub commit that a run pinned, or else the one that `model.revision` names now."""
    pinned = pins.commit_of(model) if pins else None
    if commit := pinned or resolve_commit(model.name, model.revision):
        reason = ", as when the run began" if pinned else ""
        log.info("model.name: %s at commit %s%s", model.name, commit, reason)
    return commit


def require_lora_if_quantized(config: Config, architecture: PreTrainedConfig) -> None:
    if (format := published_format(architecture)) != "none" and not config.lora.rank:
        raise InputError(
            f"model.name: {config.model.name!r} is quantized ({format}), and 4-bit weights cannot "
            "be trained. Set lora.rank=16, or give the unquantized model."
        )


def _require_unquantized(trained: dict[str, nn.Module]) -> None:
    for path, module in trained.items():
        if any(source.format for part in module.modules() for source in deferred(part).values()):
            raise InputError(
                f"lora.also_train: the checkpoint has {path} in 4 bits, and PEFT could not load "
                "trained weights into it. Leave it out, or give the unquantized model."
            )


def _tokenize_prompts(
    config: EvalConfig, tokenizer: PreTrainedTokenizerBase, data: LoadedData, positions: int | None
) -> Prompts | None:
    tokens = {}
    for number, prompt in enumerate(config.prompts, 1):
        text, where = prompt, f"eval.prompts, number {number}"
        if data.prompt_format == "chat":
            text = render_prompt(tokenizer, prompt, None, where, data.pins.template_date)
        tokens[prompt] = encode_prompt(tokenizer, text, data.prompt_format, positions, where)
    return Prompts(tokens, tokenizer, config.max_new_tokens) if tokens else None


def can_pack(config: Config, architecture: PreTrainedConfig, role: str = "model") -> bool:
    """Return `data.packing`, or False for a model that cannot keep packed examples apart."""
    model_type = architecture.model_type
    if not config.data.packing or packs(architecture, config.train.fast_path):
        return config.data.packing
    log.warning(
        "data.packing: turned off, as a %s %s lets packed examples see each other. "
        "Each row holds one example",
        model_type,
        role,
    )
    return False


def require_positions(corpus: Corpus, architecture: PreTrainedConfig) -> None:
    longest = corpus.shape(1).max_seqlen
    if longest > (positions := max_positions(architecture) or longest):
        raise InputError(
            f"data.max_length: an example has {longest} tokens, but the model has {positions} "
            f"positions. Set data.max_length={positions}."
        )


def _require_vocabulary(data: LoadedData, vocab_size: int) -> None:
    if data.highest_token >= vocab_size and not data.new_tokens:
        raise InputError(
            f"model.name: the tokenizer gives token {data.highest_token}, but the model has only "
            f"{vocab_size}. Save the model with its own tokenizer."
        )
