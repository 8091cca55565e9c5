"""Translate the YAML arguments of a TRL script. The keys and defaults are those of TRL 1.20.

The alignment handbook's recipes, which add a few keys for their data, are read too.
"""

import re
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from finetune.config.foreign import adapters, sources, templates, training_args
from finetune.config.foreign.ledger import Block, Refusal
from finetune.config.foreign.sources import Dataset
from finetune.config.schema import PREFERENCE_OBJECTIVES

LORA = adapters.LoraKeys(
    "lora_r", "lora_target_modules", "lora_modules_to_save", "use_rslora", 16, 32, 0.05
)
# A file does not name its script, but most of these keys belong to one.
_METHODS = {
    "online reinforcement learning": "num_generations reward_funcs reward_model_name_or_path "
    "reward_model_path num_ppo_epochs total_episodes use_vllm judge",
    "a reward model": "center_rewards_coefficient",
    "on-policy distillation": "teacher_model_name_or_path lmbda",
}
_SCRIPT_KEYS = {
    "kto": "desirable_weight undesirable_weight",
    "cpo": "cpo_alpha simpo_gamma",
    "sft": "packing dataset_text_field assistant_only_loss completion_only_loss max_seq_length",
    "dpo": "f_divergence_type rpo_alpha ld_alpha loss_weights reference_free use_weighting",
}
_LOSS_TYPES = {
    **dict.fromkeys(("nll", "chunked_nll", "dft"), "sft"),
    **dict.fromkeys(("simpo", "alphapo"), "cpo"),
    **dict.fromkeys(("kto", "apo_zero_unpaired"), "kto"),
}
_SCRIPT_NAME = re.compile(r"(?<![a-z])(sft|dpo|kto|orpo|cpo|simpo|reward|grpo|ppo|rloo)(?![a-z])")
_OTHER_SCRIPT = "If the file is for another script, pass train.objective=NAME."


def translate(file: Block) -> None:
    is_sft = _objective(file) not in PREFERENCE_OBJECTIVES
    training_args.model(file, "model_name_or_path", "model_revision")
    if file.get("lora_task_type", str, "CAUSAL_LM") != "CAUSAL_LM":
        file.refuse("lora_task_type", "a model that does not generate text")
    adapters.lora(file, "use_peft", file.get("use_peft", bool, False), LORA)
    adapters.load_in_bits(file, "bnb_4bit_quant_type")
    _data(file, _layout(file, is_sft))
    _tokens(file)
    name = file.first("max_length", "max_seq_length")
    cuts_end = file.get("truncation_mode", str, "keep_start") == "keep_start"
    training_args.max_length(file, name, 1024, cuts_end)
    file.ignore("truncation_mode", "it matters only for examples above the length limit")
    _batch(file, is_sft)
    training_args.duration(file, "num_train_epochs", 3)
    training_args.optimizer(file, "optim", 2e-5 if is_sft else 1e-6)
    training_args.schedule(file, "lr_scheduler_type", "linear")
    training_args.precision(file, "bf16", "fp16")
    training_args.evaluation(file, "no")
    training_args.saving(file)
    training_args.report_to(file)
    environment = file.block("env")
    environment.copy("WANDB_PROJECT", "wandb.project", str)
    environment.copy("WANDB_RUN_GROUP", "wandb.group", str)


def _script(file: Block) -> tuple[str, str]:
    """Return the script that the file is for, and the evidence for that."""
    for method, names in _METHODS.items():
        for name in filter(file.__contains__, names.split()):
            file.refuse(name, method)
    losses = file.get_list("loss_type")
    if losses and losses[0] in _LOSS_TYPES:
        return _LOSS_TYPES[losses[0]], "loss_type"
    for script, names in _SCRIPT_KEYS.items():
        for name in filter(file.__contains__, names.split()):
            return script, name
    data = file.translation.facts.data_objective
    is_preference = bool(losses) or "beta" in file
    if data == "kto" or (data == "sft" and not is_preference):
        return data, "the data's columns"
    path = file.translation.path
    labels = {"the file's name": path.name, "its folder's name": path.parent.name}
    labels |= {name: file.get(name, str, "") for name in ("output_dir", "run_name", "hub_model_id")}
    for evidence, text in labels.items():
        named = set(_SCRIPT_NAME.findall(text.lower().rpartition("/")[2] or text.lower()))
        if len(named := named - ({"sft"} if is_preference else set())) == 1:
            return named.pop(), evidence
    if is_preference or data:
        return "dpo", "loss_type" if losses else "beta" if is_preference else "the data's columns"
    return "sft", "the lack of any other script's keys"


def _objective(file: Block) -> str:
    translation = file.translation
    if "train.objective" not in translation.user:
        script, evidence = _script(file)
        if script == "cpo" and file.get_list("loss_type") in (["simpo"], ["alphapo"]):
            script = "simpo"
        if script not in ("sft", *PREFERENCE_OBJECTIVES):
            method = "a reward model" if script == "reward" else script.upper()
            raise Refusal(
                f"{translation.path}: to judge by {evidence}, this asks for {method}, which "
                f"finetune does not have. It has sft, dpo, simpo, orpo and kto. {_OTHER_SCRIPT}"
            )
        translation.put("train.objective", script, f"to judge by {evidence}")
        translation.notes.append(f"To judge by {evidence}, this is {script}. {_OTHER_SCRIPT}")
    chosen = str(translation["train.objective"])
    plain = {"dpo": "sigmoid", "simpo": "simpo", "kto": "kto"}.get(chosen, "nll")
    if file.get_list("loss_type") == ["chunked_nll"]:
        file.ignore("loss_type", "the loss is computed in chunks here too")
    else:
        training_args.dpo_loss(file, "loss_type", plain)
    training_args.preference(
        file,
        {
            "beta": ("beta", 0.1),
            "margin": ("simpo_gamma", 0.5),
            "desirable_weight": ("desirable_weight", 1),
            "undesirable_weight": ("undesirable_weight", 1),
        },
    )
    training_args.trl_definitions(file)
    return chosen


def _layout(file: Block, is_sft: bool) -> dict[str, Any]:
    """Return the columns that `SFTTrainer` would read, and carry over which tokens it trains."""
    translation = file.translation
    names = "assistant_only_loss", "completion_only_loss", "dataset_text_field"
    if not is_sft:
        for name in names:
            file.ignore(name, "only SFT uses it")
        return {}
    present = translation.facts.columns
    text = file.get("dataset_text_field", str, "text")
    conversation = next((c for c in ("messages", "conversations") if c in (present or ())), None)
    columns: dict[str, Any] = {}
    if present and {"prompt", "completion"} <= set(present):
        columns = {"prompt": "prompt", "completion": "completion"}
    elif conversation:
        columns = {"messages": conversation}
    elif text in (present or ()) or (not present and text != "text"):
        columns = {"text": text}
        file.feeds("dataset_text_field", ["data.columns.text"])
    file.ignore("dataset_text_field", "a column of this name is read only if it is all there is")
    assistant_only = file.get("assistant_only_loss", bool, False)
    completion_only = file.get("completion_only_loss", bool)
    if assistant_only:
        file.carry("assistant_only_loss", {"data.train_on": "answers"})
    elif conversation and "prompt" not in columns:
        file.carry("assistant_only_loss", {"data.train_on": "all"}, "every turn is trained")
    elif completion_only is not None:
        file.carry(
            "completion_only_loss", {"data.train_on": "answers" if completion_only else "all"}
        )
    elif not present and not columns and "data.train_on" not in translation.user:
        file.drop(
            "assistant_only_loss",
            "only answers are trained. If the data has `messages`, TRL trains every turn, as "
            "data.train_on=all does",
        )
    for name in names[:2]:
        file.ignore(name, "it does not change which of this data's tokens are trained")
    return columns


def _data(file: Block, columns: dict[str, Any]) -> None:
    """Translate `dataset_name`, TRL's `datasets`, or one of the handbook's mixtures."""
    translation = file.translation
    strategy = file.get(file.first("eval_strategy", "evaluation_strategy"), str, "no")
    evaluates = strategy.lower() not in ("no", "false")
    source = file.first("datasets", "dataset_mixture", "dataset_mixer", "dataset_name")
    train: list[Dataset] = []
    held_out: list[Dataset] = []
    mixture = file.block(source) if source == "dataset_mixture" else file
    if source in ("datasets", "dataset_mixture"):
        train = [dataset for entry in mixture.blocks("datasets") for dataset in _read(entry)]
    elif source == "dataset_mixer":
        train, held_out = _mixer(file, evaluates)
    else:
        path = sources.nearby(translation, file.get(source, str))
        file.feeds(source, ["data.train"])
        train = sources.locate(file, path, "data.train", (file, "dataset_train_split"), "train")
        if evaluates and sources.has_splits(path) and "data.train" not in translation.user:
            held_out = sources.locate(file, path, "data.eval", (file, "dataset_test_split"), "test")
        sources.on_hub(file, train + held_out, "data.train", subset="dataset_config")
    for name in ("dataset_train_split", "dataset_test_split", "dataset_config"):
        file.ignore(name, "no data is read from it")
    train = train or ([Dataset("")] if "data.train" in translation.user else [])
    is_bare = "prompt" in columns and translation.facts.conversational is False
    for dataset in train + held_out:
        dataset.format, dataset.columns = "completion" if is_bare else None, columns
    lacks_split = evaluates and not held_out and "test_split_size" not in mixture
    sources.write(file, train, held_out, (mixture, "test_split_size"), 0.05 if lacks_split else 0)
    if lacks_split and not translation.user.keys() & {"data.eval", "data.eval_fraction"}:
        translation.put("data.eval_fraction", 0.05, "the file evaluates, and has no test split")
        translation.notes.append("There is no test split to evaluate on, so 5% are held out.")
    default = "sequential" if translation["train.objective"] == "kto" else "random"
    order = file.get("train_sampling_strategy", str, default)
    file.carry("train_sampling_strategy", {"train.shuffle": order != "sequential"})
    if order not in ("sequential", "random"):
        file.drop("train_sampling_strategy", "a step's examples are drawn at random")
    file.ignore("shuffle_dataset", "train.shuffle decides the order of all examples")
    if mixture is not file:
        mixture.ignore("seed", "train.seed also seeds the data's order")


def _read(entry: Block) -> list[Dataset]:
    name = entry.first("path", "id")
    if (path := entry.get(name, str)) is None:
        entry.fail(name, "Every data set needs a path.")
    entry.feeds(name, ["data.train"])
    datasets = sources.locate(entry, path, "data.train", (entry, "split"), "train")
    sources.on_hub(entry, datasets, "data.train", subset=entry.first("name", "config"))
    entry.ignore("columns", "only the columns that make an example are read")
    if "data_dir" in entry:
        entry.drop("data_dir", "a data set is read by split; name this folder's files instead")
    if "weight" in entry:
        _take_share(entry, "weight", datasets)
    return datasets


def _mixer(file: Block, evaluates: bool) -> tuple[list[Dataset], list[Dataset]]:
    """Translate the handbook's `dataset_mixer`, which gives each data set's share that is used."""
    mixer, splits = file.block("dataset_mixer"), file.get_list("dataset_splits", "train,test")
    file.feeds("dataset_splits", ["data.train"])
    train, held_out = [], []
    for path in mixer.names():
        mixer.feeds(path, ["data.train"])
        named = [
            Dataset(path, split=split if sources.has_splits(path) else None) for split in splits
        ]
        trained = [d for d, split in zip(named, splits, strict=True) if "train" in split]
        _take_share(mixer, path, trained)
        train += trained
        if evaluates and "data.train" not in file.translation.user:
            held_out += [d for d in named if "test" in (d.split or "")]
    return train, held_out


def _take_share(block: Block, name: str, datasets: list[Dataset]) -> None:
    share = block.get(name, PositiveFloat)
    block.feeds(name, ["data.train"])
    if share > 1:
        block.drop(name, "the data set is seen once an epoch")
    for dataset in datasets if share < 1 else ():
        dataset.bounds, dataset.sliced_by = (None, f"{share * 100}%"), [(block, name)]


def _tokens(file: Block) -> None:
    is_chat = file.translation.facts.conversational is not False
    if not is_chat:
        for name in ("chat_template", "chat_template_path"):
            file.ignore(name, templates.NOT_A_CHAT)
    elif (name := file.first("chat_template", "chat_template_path")) in file:
        templates.jinja_template(file, name)
    name = "additional_special_tokens"
    templates.add_tokens(file, name, file.get(name, list[str], []))
    templates.role_token(file, "eos_token", is_chat)


def _batch(file: Block, is_sft: bool) -> None:
    packed = is_sft and file.get("packing", bool, False)
    sizes = training_args.batch_sizes(file, "per_device_train_batch_size", 8)
    training_args.batch(file, sizes, packed, file.get("num_processes", PositiveInt))
    for name in filter(file.__contains__, ("packing", "num_processes")):
        file.feeds(name, ["train.batch_size"])
    if packed and file.get("packing_strategy", str) == "wrapped":
        file.drop("packing_strategy", "examples are kept whole, and never attend to each other")
