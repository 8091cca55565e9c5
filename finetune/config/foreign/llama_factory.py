"""Translate a LLaMA-Factory config. The keys and defaults are those of LLaMA-Factory 0.9.5."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from finetune.config.foreign import adapters, sources, templates, training_args
from finetune.config.foreign.ledger import Block
from finetune.config.foreign.sources import Dataset
from finetune.config.schema import PAIRED_OBJECTIVES, PREFERENCE_OBJECTIVES
from finetune.utils.errors import InputError
from finetune.utils.files import read_text

LORA = adapters.LoraKeys(
    "lora_rank", "lora_target", "additional_target", "use_rslora", 8, None, 0, "all"
)
INFO = "dataset_info.json"
MAX_INFO_BYTES = 2**22
_STAGES = {"pt": "sft", "sft": "sft", "dpo": "dpo", "kto": "kto"}
_METHODS = {"ppo": "PPO", "rm": "a reward model"}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "call",
}


def translate(file: Block) -> None:
    if not file.get("do_train", bool, "dataset" in file or "data.train" in file.translation.user):
        raise InputError(
            f"{file.translation.path}: this LLaMA-Factory config does not train. Give one with "
            "`do_train: true`. `finetune eval`, `chat` and `export` need no config."
        )
    is_pretraining = _objective(file) == "pt"
    _model(file)
    _data(file, is_pretraining)
    _tokens(file, is_chat=not is_pretraining)
    training_args.max_length(file, "cutoff_len", 2048, cuts_end=not is_pretraining)
    _batch(file, is_pretraining)
    training_args.duration(file, "num_train_epochs", 3)
    training_args.optimizer(file, "optim", 5e-5)
    training_args.schedule(file, "lr_scheduler_type", "linear")
    training_args.precision(file, "bf16", "fp16")
    training_args.evaluation(file, "no")
    training_args.saving(file)
    training_args.report_to(file)


def _objective(file: Block) -> str:
    """Carry over the objective and its settings, and return the stage."""
    stage, loss = file.get("stage", str, "sft"), file.get("pref_loss", str, "sigmoid")
    if stage not in _STAGES and "train.objective" not in file.translation.user:
        file.refuse("stage", _METHODS.get(stage, f"the stage {stage}"))
    if stage == "dpo" and loss in ("orpo", "simpo"):
        chosen = training_args.objective(file, "pref_loss", loss)
        file.feeds("stage", ["train.objective"])
    else:
        chosen = training_args.objective(file, "stage", _STAGES.get(stage, "sft"))
        if chosen == "dpo":
            training_args.dpo_loss(file, "pref_loss")
    file.ignore("pref_loss", f"{chosen} does not use it")
    training_args.preference(
        file,
        {
            "beta": ("pref_beta", 0.1),
            "margin": ("simpo_gamma", 0.5),
            "desirable_weight": ("kto_chosen_weight", 1),
            "undesirable_weight": ("kto_rejected_weight", 1),
        },
    )
    return str(stage)


def _model(file: Block) -> None:
    user = file.translation.user
    training_args.model(file, "model_name_or_path", "model_revision")
    kind = file.get("finetuning_type", str, "lora")
    if kind not in ("lora", "full") and "lora.rank" not in user:
        fix = "Pass lora.rank=16 to train LoRA, or lora.rank=0 to train all weights."
        file.refuse("finetuning_type", f"`{kind}` tuning", fix)
    earlier = file.get_list("adapter_name_or_path")
    if len(earlier) == 1 and not file.get("create_new_adapter", bool):
        file.carry("adapter_name_or_path", {"model.adapter": earlier[0]})
    elif earlier and "model.name" not in user:
        fix = "Merge with `finetune export ADAPTER --merge --to DIR`, and pass --model DIR."
        file.refuse("adapter_name_or_path", "merging adapters before training", fix)
    else:
        file.overridden("adapter_name_or_path", "model.name")
    file.ignore("create_new_adapter", "an adapter is new unless model.adapter is set")
    adapters.lora(file, "finetuning_type", kind == "lora", LORA)
    bits = file.get("quantization_bit", int)
    adapters.quantization(file, "quantization_bit", bits, "quantization_type")
    if bits and file.get("quantization_method", str, "bnb") not in ("bnb", "bitsandbytes"):
        file.drop("quantization_method", "4-bit weights are stored as bitsandbytes' nf4")
    file.ignore("quantization_method", "4-bit weights are stored as bitsandbytes' nf4")


def _data(file: Block, is_pretraining: bool) -> None:
    translation = file.translation
    info = _dataset_info(file)
    train, held_out = (
        [d for name in file.get_list(key) for d in _read(file, key, name, info, is_pretraining)]
        for key in ("dataset", "eval_dataset")
    )
    if limit := file.get("max_samples", PositiveInt):
        train = train or ([Dataset("")] if "data.train" in translation.user else [])
        for dataset in train:
            dataset.limit = min(limit, dataset.limit or limit)
            dataset.limited_by = [*dataset.limited_by, (file, "max_samples")]
        if held_out:
            translation.notes.append("max_samples does not limit the held-out data here.")
    sources.write(file, train, held_out, (file, "val_size"))
    is_preference = translation["train.objective"] in PREFERENCE_OBJECTIVES
    for name, value in (("mask_history", "last_answer"), ("train_on_prompt", "all")):
        if not file.get(name, bool):
            file.ignore(name, "it is turned off")
        elif is_preference or is_pretraining:
            file.ignore(name, "only the stage sft uses it")
        else:
            file.carry(name, {"data.train_on": value})
    if (in_order := file.get("disable_shuffling", bool)) is not None:
        file.carry("disable_shuffling", {"train.shuffle": not in_order})


def _dataset_info(file: Block) -> tuple[Path, dict[str, Any]] | None:
    """Find and read the index of data sets, from here or from a folder above the config."""
    folder = file.get("dataset_dir", str, "data")
    if "dataset_dir" in file:
        file.feeds("dataset_dir", ["data.train"])
    for start in (Path(), *file.translation.path.parents[:3]):
        if os.path.isfile(path := start / folder / INFO):  # noqa: PTH113
            try:
                info = json.loads(read_text(path, MAX_INFO_BYTES))
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}: not valid JSON: {error}. Mend it.") from None
            if not isinstance(info, dict):
                raise InputError(f"{path}: expected an object with an entry for each data set.")
            return path, info
    return None


def _read(
    file: Block, key: str, name: str, info: tuple[Path, dict[str, Any]] | None, is_pretraining: bool
) -> list[Dataset]:
    """Translate the data set `name`, which the key `dataset` or `eval_dataset` lists."""
    translation, ours = file.translation, "data.train" if key == "dataset" else "data.eval"
    file.feeds(key, [ours])
    folder = file.get("dataset_dir", str, "data")
    if folder == "ONLINE":
        info = Path(INFO), {name: {"hf_hub_url": name}}
    if not info or name not in info[1]:
        if not translation.is_overridden(ours):
            where = f"{info[0]} does not list {name}" if info else f"there is no {folder}/{INFO}"
            file.drop(key, f"{where}, so the path and columns are unknown; correct {ours}")
        return [Dataset(name, format="text" if is_pretraining else "chat")]
    if not isinstance(info[1][name], dict):
        raise InputError(f"{info[0]}: {name} must be an object, with a file_name or a hf_hub_url.")
    entry = Block(translation, info[1][name], str(info[0]), f"dataset_info.{name}.")
    if "hf_hub_url" in entry:
        place, path = "hf_hub_url", entry.get("hf_hub_url", str)
    elif "file_name" in entry:
        place, path = "file_name", str(info[0].parent / entry.get("file_name", str))
    else:
        place, path = "", name
        file.drop(key, f"{name} is neither a file nor on the Hub; download it, and correct {ours}")
    for other in ("hf_hub_url", "file_name", "ms_hub_url", "om_hub_url", "script_url"):
        if other == place:
            entry.feeds(place, [ours])
        entry.ignore(other, "the data is read from one place, a file or the Hub")
    datasets = [Dataset(path)]
    if place == "hf_hub_url":
        datasets = sources.locate(entry, path, ours, (entry, "split"), "train")
    entry.ignore("split", "the data is not on the Hub")
    sources.on_hub(entry, datasets, ours, subset="subset")
    format, columns = _layout(entry, is_pretraining)
    for dataset in datasets:
        dataset.format, dataset.columns = format, columns
        if translation.is_overridden(ours):
            entry.overridden("num_samples", ours)
        elif count := entry.get("num_samples", PositiveInt):
            dataset.limit, dataset.limited_by = count, [(entry, "num_samples")]
            entry.feeds("num_samples", [ours], "a smaller data set is not repeated to reach it")
    if "folder" in entry:
        entry.drop("folder", "a Hub data set is read by split; download this folder instead")
    entry.close()
    return datasets


def _layout(entry: Block, is_pretraining: bool) -> tuple[str, dict[str, Any]]:
    """Translate a data set's `formatting`, `columns` and `tags` to our format and columns."""
    objective = entry.translation["train.objective"]
    named, tags = entry.block("columns"), entry.block("tags")
    for media in ("images", "videos", "audios"):
        if media in named:
            named.refuse(media, f"training on {media}", "It trains on text only.")
    is_alpaca = entry.get("formatting", str, "alpaca") == "alpaca"
    if "formatting" in entry:
        entry.feeds("formatting", ["data.format"])
    entry.ignore("ranking", "train.objective says whether pairs are read")
    columns: dict[str, Any] = {}

    def take(name: str, ours: str, default: str | None = None) -> None:
        if name in named:
            named.feeds(name, [f"data.columns.{ours}"])
        if column := named.get(name, str, default):
            columns[ours] = [columns[ours], column] if ours in columns else column

    format = "chat"
    if is_pretraining:
        format = "text"
        take("prompt", "text", "instruction")
    elif not is_alpaca:
        take("messages", "messages", "conversations")
    else:
        take("prompt", "prompt", "instruction")
        take("query", "prompt", None if named.names() else "input")
        if columns["prompt"] == ["instruction", "input"]:  # Our alpaca format may lack the input.
            format, columns = "alpaca", {"prompt": "instruction"}
        elif "history" in named:
            format = "alpaca"
        if objective not in PAIRED_OBJECTIVES:
            take("response", "completion", "output")
    if objective in PAIRED_OBJECTIVES:
        take("chosen", "chosen")
        take("rejected", "rejected")
    elif objective == "kto":
        take("kto_tag", "label")
    templates.fixed_column(named, "system", "system", "system_prompt")
    templates.fixed_column(named, "tools", "tools", "functions")
    templates.fixed_column(named, "history", "history")
    for name in ("prompt", "query", "response", "messages", "chosen", "rejected", "kto_tag"):
        named.ignore(name, "this stage and formatting do not read it")
    templates.message_key(tags, "role_tag", "role")
    templates.message_key(tags, "content_tag", "content")
    for name, role in _ROLE_TAGS.items():
        templates.role_names(tags, name, role)
    return format, columns


def _tokens(file: Block, is_chat: bool) -> None:
    template = file.get("template", str)
    if not is_chat:
        for name in ("template", "enable_thinking"):
            file.ignore(name, templates.NOT_A_CHAT)
    else:
        if template:
            templates.named_template(file, "template", template)
        elif file.translation.facts.chat_template == "":
            file.drop(
                "template", "LLaMA-Factory joins the turns with nothing; here `plain` is used"
            )
        thinks = file.get("enable_thinking", bool)
        if thinks is not None:
            file.carry("enable_thinking", {"data.template_kwargs": {"enable_thinking": thinks}})
    for name in ("add_tokens", "add_special_tokens", "new_special_tokens"):
        templates.add_tokens(file, name, file.get_list(name))


def _batch(file: Block, is_pretraining: bool) -> None:
    is_neat = file.get("neat_packing", bool, False)
    packed = is_neat or file.get("packing", bool, is_pretraining)
    devices = file.get("ray_num_workers", PositiveInt)
    sizes = training_args.batch_sizes(file, "per_device_train_batch_size", 8)
    training_args.batch(file, sizes, packed, devices)
    for name in filter(file.__contains__, ("packing", "neat_packing", "ray_num_workers")):
        file.feeds(name, ["train.batch_size"])
    if packed and not is_neat:
        file.drop("packing", "rows are packed, but their examples never attend to each other")
