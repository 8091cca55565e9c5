"""Translate an axolotl config. The keys and defaults are those of axolotl 0.19."""

import math
import re
from typing import Any

from pydantic import PositiveInt

from finetune.config.foreign import adapters, sources, templates, training_args
from finetune.config.foreign.ledger import Block
from finetune.config.foreign.sources import Dataset
from finetune.config.roles import MESSAGE_KEYS, ROLE_ALIASES
from finetune.config.schema import PREFERENCE_OBJECTIVES

LORA = adapters.LoraKeys(
    "lora_r", "lora_target_modules", "lora_modules_to_save", "peft_use_rslora", 8, 8, 0
)
WARMUP_RATIO, MAX_WARMUP_STEPS = 0.03, 100  # axolotl's warm-up when the file has none
_OBJECTIVES = {"dpo": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo", "kto": "kto"}
_METHODS = {
    "reward_model": "a reward model",
    "process_reward_model": "a process reward model",
    "diffusion": "a diffusion model",
    "kd_trainer": "distillation from stored log-probabilities",
}
# Plugins that change only speed, memory or logging.
_HARMLESS_PLUGINS = re.compile(r"\.(liger|cut_cross_entropy|kernels|expert_parallel|swanlab)\.")
# The supervised types that read a prompt and an answer, with their columns.
_INSTRUCTION_TYPES: dict[str, dict[str, Any]] = {
    "alpaca": {"completion": "output"},
    "alpaca_chat": {"completion": "output"},
    "alpaca_instruct": {"completion": "output"},
    "alpaca_w_system": {"completion": "output"},
    "gpteacher": {"completion": "response"},
    "oasst": {"prompt": "INSTRUCTION", "completion": "RESPONSE"},
    "summarizetldr": {"prompt": "article", "completion": "summary"},
}
# The prompt's column in preference types such as `chatml.intel`.
_PROMPT_COLUMNS = {"intel": "question", "icr": "input", "prompt_pairs": "prompt", "ultra": "prompt"}
_OWN_WORDING = "its columns are read, but the chat template words the prompt, and not this type"


def translate(file: Block) -> None:
    translation = file.translation
    _objective(file)
    training_args.model(file, "base_model", file.first("revision_of_model", "model_revision"))
    if file.get("tokenizer_config", str) not in (None, file.get("base_model", str)):
        file.drop("tokenizer_config", "the tokenizer is the model's own")
    file.ignore("tokenizer_config", "it is the model's own")
    _adapter(file)
    datasets = _data(file)
    _tokens(file, any(dataset.is_chat for dataset in datasets))
    _length(file, any(dataset.format == "text" for dataset in datasets))
    _batch(file)
    training_args.duration(file, "num_epochs", 1)
    training_args.optimizer(file, "optimizer", None)
    is_long = (translation.facts.steps or 0) * WARMUP_RATIO > MAX_WARMUP_STEPS
    training_args.schedule(file, "lr_scheduler", "cosine", 0 if is_long else WARMUP_RATIO)
    has_warmup = "warmup_steps" in file or "warmup_ratio" in file
    if is_long and not has_warmup and file.get("lr_scheduler", str) != "constant":
        file.copy("warmup_steps", "train.warmup_steps", int, MAX_WARMUP_STEPS)
    training_args.precision(file, "bf16", "fp16", "bfloat16", "float16")
    if file.get("float32", bool):
        file.carry("float32", {"train.precision": "fp32"})
    file.ignore("float32", "it is turned off")
    training_args.evaluation(file, "steps" if "eval_steps" in file else "epoch")
    training_args.saving(file)
    _wandb(file)


def _objective(file: Block) -> None:
    method = file.get("rl", str)
    for name, what in _METHODS.items():
        if file.get(name):
            file.refuse(name, what)
        file.ignore(name, "it is turned off")
    if method not in (None, *_OBJECTIVES) and "train.objective" not in file.translation.user:
        file.refuse("rl", method.upper())
    chosen = training_args.objective(file, "rl", _OBJECTIVES.get(method, "sft"))
    if method == "ipo" and "train.objective" not in file.translation.user:
        file.drop("rl", "there is no IPO loss; this trains DPO, where beta means something else")
    trl = file.block("trl")
    beta = file.first("rl_beta", "dpo_beta", "orpo_alpha")
    if "beta" in trl:
        file.ignore(beta, "trl.beta wins over it")
    training_args.preference(
        trl if "beta" in trl else file, {"beta": ("beta" if "beta" in trl else beta, 0.1)}
    )
    training_args.preference(
        file,
        {
            "margin": ("simpo_gamma", 0.5),
            "desirable_weight": ("kto_desirable_weight", 1),
            "undesirable_weight": ("kto_undesirable_weight", 1),
        },
    )
    training_args.trl_definitions(file)
    if chosen == "dpo":
        training_args.dpo_loss(file, "dpo_loss_type")
    file.ignore("dpo_loss_type", "only DPO uses it")
    if others := [p for p in file.get_list("plugins") if not _HARMLESS_PLUGINS.search(p)]:
        file.drop("plugins", f"no plugin is run, and so not {others[0].rpartition('.')[2]}")
    file.ignore("plugins", "these change only speed, memory or logging")


def _adapter(file: Block) -> None:
    kind = file.get("adapter", str)
    if kind not in (None, "lora", "qlora") and "lora.rank" not in file.translation.user:
        file.refuse("adapter", f"the adapter type {kind}", "Pass lora.rank=16 to train LoRA.")
    file.copy("lora_model_dir", "model.adapter", str)
    all_linear = file.get("lora_target_linear", bool, False)
    adapters.lora(file, "adapter", kind is not None, LORA, all_linear)
    if all_linear and kind and file.translation["lora.rank"]:
        file.carry("lora_target_linear", {"lora.targets": file.translation["lora.targets"]})
    file.ignore(
        "lora_target_linear", "no new adapter is made" if all_linear else "it is turned off"
    )
    adapters.load_in_bits(file)


def _data(file: Block) -> list[Dataset]:
    translation = file.translation
    name = file.first("pretraining_dataset", "datasets")
    if isinstance(path := file.get(name), str):
        train = [Dataset(sources.nearby(translation, path), format="text")]
        file.feeds(name, ["data.train"])
    else:
        default_type = "pretrain" if name == "pretraining_dataset" else None
        train = [d for entry in file.blocks(name) for d in _read(entry, "data.train", default_type)]
    held_out = [d for entry in file.blocks("test_datasets") for d in _read(entry, "data.eval")]
    sources.write(file, train, held_out, (file, "val_set_size"))
    if translation["train.objective"] in PREFERENCE_OBJECTIVES:
        file.ignore("train_on_inputs", "a preference objective scores only answers")
    elif (on_inputs := file.get("train_on_inputs", bool)) is not None:
        file.carry("train_on_inputs", {"data.train_on": "all" if on_inputs else "answers"})
    if file.get("curriculum_sampling", bool):
        file.carry("curriculum_sampling", {"train.shuffle": False})
        if len(train) > 1 and file.get("shuffle_merged_datasets", bool, True):
            file.drop("shuffle_merged_datasets", "with train.shuffle=false, the sources keep order")
    file.ignore("curriculum_sampling", "it is turned off")
    for name in ("shuffle_merged_datasets", "shuffle_before_merging_datasets"):
        file.ignore(name, "train.shuffle decides the order of all examples")
    return train + held_out


def _read(entry: Block, key: str, default_type: str | None = None) -> list[Dataset]:
    """Translate one entry of `datasets` or `test_datasets`."""
    if (path := entry.get("path", str)) is None:
        entry.fail("path", "Every data set needs a path.")
    entry.feeds("path", [key])
    datasets = sources.locate(entry, path, key, (entry, "split"), "train")
    sources.on_hub(entry, datasets, key, subset="name", revision="revision")
    kind = entry.get("type", str | dict[str, Any], default_type)
    is_preference = entry.translation["train.objective"] in PREFERENCE_OBJECTIVES
    format: str | None
    if isinstance(kind, dict):
        format, columns = _user_defined(entry.block("type"))
    elif is_preference:
        format, columns = _preference_type(entry, kind or "")
    else:
        format, columns = _supervised_type(entry, kind)
    if "type" in entry and not isinstance(kind, dict):
        entry.feeds("type", ["data.format"])
    if format == "chat":
        _chat_settings(entry)
    for dataset in datasets:
        dataset.format, dataset.columns = format, columns
    return datasets


def _columns(entry: Block, **names: str) -> dict[str, Any]:
    """Return our `columns` from those of the given keys that are set."""
    columns = {ours: entry.get(name, str) for ours, name in names.items() if name in entry}
    for ours in columns:
        entry.feeds(names[ours], [f"data.columns.{ours}"])
    return columns


def _supervised_type(entry: Block, kind: str | None) -> tuple[str | None, dict[str, Any]]:
    base = re.split("[.:]", kind or "")[0]
    if base in ("completion", "pretrain"):
        return "text", _columns(entry, text=entry.first("field", "text_column"))
    if base in ("chat_template", "sharegpt"):
        if "conversation" in entry:
            templates.named_template(entry, "conversation", entry.get("conversation", str))
        return "chat", _columns(entry, messages=entry.first("field_messages", "field"))
    if base in _INSTRUCTION_TYPES:
        entry.drop("type", _OWN_WORDING)
        columns = _INSTRUCTION_TYPES[base]
        return "chat" if "prompt" in columns else "alpaca", columns
    what = "there is no such type" if kind else "tokenized data cannot be read"
    entry.drop("type", f"{what}, so the layout is found from the columns; see `finetune data`")
    return None, {}


def _preference_type(entry: Block, kind: str) -> tuple[str | None, dict[str, Any]]:
    family, _, variant = kind.partition(".")
    if family == "chat_template":
        names = {
            "messages": "field_messages",
            "chosen": "field_chosen",
            "rejected": "field_rejected",
        }
        return "chat", _columns(entry, **names)
    if family in ("chatml", "llama3", "zephyr"):
        templates.named_template(entry, "type", family)
        return "chat", {"prompt": _PROMPT_COLUMNS[variant]} if variant in _PROMPT_COLUMNS else {}
    if family not in ("", "passthrough"):
        entry.drop("type", "there is no such type, so the layout is found from the columns")
    return None, {}


def _user_defined(kind: Block) -> tuple[str, dict[str, Any]]:
    """Translate a `type` that names its columns, and has format strings to put them into."""
    if kind.translation["train.objective"] in PREFERENCE_OBJECTIVES:
        fields = ("prompt", "chosen", "rejected", "completion", "label")
        columns = _columns(kind, **{name: f"field_{name}" for name in fields})
        formats = [f"{name}_format" for name in fields[:4]]
    else:
        columns = {"prompt": "instruction", "completion": "output"}
        columns |= _columns(kind, prompt="field_instruction", completion="field_output")
        if "{input}" in kind.get("format", str, "{input}"):
            extra = kind.get("field_input", str, "input")
            if extra in (kind.translation.facts.columns or [kind.get("field_input", str)]):
                columns["prompt"] = [columns["prompt"], extra]
                kind.feeds("field_input", ["data.columns.prompt"])
        kind.ignore("field_input", "the format or the data does not have it")
        formats = ["format", "no_input_format", "system_format"]
    worded = [n for n in formats if not re.fullmatch(r"(\{\w+\}\s*)*", kind.get(n, str, ""))]
    for name in formats:
        if name in worded:
            kind.drop(name, "there are no format strings; the chat template words the prompt")
        kind.ignore(name, "it adds no words")
    if kind.get("system_prompt", str) == "":
        kind.ignore("system_prompt", "it is empty")
    templates.fixed_column(kind, "field_system", "system", "system_prompt")
    has_system = "system" in (kind.translation.facts.columns or ())
    return "chat" if worded or has_system else "completion", columns


def _chat_settings(entry: Block) -> None:
    mappings = entry.block("message_property_mappings")
    for part in MESSAGE_KEYS:
        templates.message_key(mappings, part, part)
        templates.message_key(entry, f"message_field_{part}", part)
    roles = entry.block("roles")
    for role in ROLE_ALIASES:
        templates.role_names(roles, role, role)
    templates.role_names(entry, "field_human", "user")
    templates.role_names(entry, "field_model", "assistant")
    templates.fixed_column(entry, "field_tools", "tools", "functions")
    templates.fixed_column(entry, "field_system", "system", "system_prompt")
    templates.fixed_column(entry, "field_thinking", "reasoning_content", "reasoning", "thinking")
    templates.fixed_column(entry, "message_field_training", "train", "training", "weight", "loss")
    if set(entry.get_list("roles_to_train")) - set(ROLE_ALIASES["assistant"]):
        entry.drop(
            "roles_to_train", "only answers are trained, or with data.train_on=all every role"
        )
    entry.ignore("roles_to_train", "the assistant's turns are trained here too")
    _template(entry)


def _template(block: Block) -> None:
    name = block.get("chat_template", str, "tokenizer_default")
    fallback = name.removeprefix("tokenizer_default_fallback_")
    if "chat_template_jinja" in block and ("chat_template" not in block or name == "jinja"):
        templates.jinja_template(block, "chat_template_jinja")
        block.ignore("chat_template", "chat_template_jinja has the template")
    elif fallback != name and block.translation.facts.chat_template != "":
        block.ignore("chat_template", "the model's own template is used here too")
    elif name != "tokenizer_default":
        templates.named_template(block, "chat_template", fallback)
    block.ignore("chat_template", "the model's own template is used here too")
    block.ignore("chat_template_jinja", "chat_template names another")


def _tokens(file: Block, is_chat: bool) -> None:
    if not is_chat:
        for name in ("chat_template", "chat_template_jinja", "chat_template_kwargs"):
            file.ignore(name, templates.NOT_A_CHAT)
    else:
        if "data.chat_template" in file.translation.values:
            for name in ("chat_template", "chat_template_jinja"):
                file.ignore(name, "a data set has a template of its own")
        else:
            _template(file)
        file.copy("chat_template_kwargs", "data.template_kwargs", dict[str, Any])
    tokens = file.get("tokens", list[str] | dict[str, str], [])  # Early versions took a mapping.
    templates.add_tokens(file, "tokens", [*tokens.values()] if isinstance(tokens, dict) else tokens)
    special, name = file.block("special_tokens"), "additional_special_tokens"
    templates.add_tokens(special, name, special.get(name, list[str], []))
    for name in ("bos_token", "eos_token", "unk_token"):
        templates.role_token(special, name, is_chat)


def _length(file: Block, has_text: bool) -> None:
    name = "excess_length_strategy"
    strategy = file.get(name, str, "drop")
    if has_text and strategy == "drop":
        file.ignore(name, "a long text is split across rows, as axolotl splits it")
    else:
        file.carry(
            name, {"data.overlong": {"drop": "drop", "raise": "error"}.get(strategy, "auto")}
        )
    training_args.max_length(file, "sequence_len", 512, cuts_end=strategy == "truncate")


def _batch(file: Block) -> None:
    sizes = training_args.batch_sizes(file, "micro_batch_size", 1)
    if "batch_size" in file and "gradient_accumulation_steps" not in file:
        sizes = {"batch_size": file.get("batch_size", PositiveInt)}
        file.ignore("micro_batch_size", "the micro-batch is chosen here, to fit the GPU")
    file.ignore("batch_size", "gradient_accumulation_steps wins over it")
    names = [name for name in ("dp_shard_size", "dp_replicate_size") if name in file]
    if not names and file.get("use_ray", bool):
        names = ["ray_num_workers"]
    devices = math.prod(file.get(name, PositiveInt, 1) for name in names) if names else None
    for name in names:
        file.feeds(name, ["train.batch_size"])
    packed = file.get("sample_packing", bool, False)
    training_args.batch(file, sizes, packed, devices)
    if "sample_packing" in file:
        file.feeds("sample_packing", ["data.packing", "train.batch_size"])


def _wandb(file: Block) -> None:
    file.copy("wandb_project", "wandb.project", str)
    is_on = "wandb_project" in file or file.get("use_wandb", bool, False)
    if "wandb_mode" in file and is_on:
        file.copy("wandb_mode", "wandb.mode", str)
        file.ignore("use_wandb", "wandb_mode decides")
    else:
        file.carry("use_wandb", {"wandb.mode": "auto" if is_on else "disabled"})
        file.ignore("wandb_mode", "W&B is off")
