"""Read another trainer's config, tell whose it is, and translate it."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from finetune.config import document
from finetune.config.foreign import axolotl, llama_factory, trl
from finetune.config.foreign.ledger import BLANK, Block, Entry, Facts, Translation, show
from finetune.config.load import apply_overrides, parse_overrides, with_values
from finetune.config.schema import Config, dotted_values
from finetune.utils.errors import InputError
from finetune.utils.files import read_text

# Each trainer with the keys that give it away. LLaMA-Factory has most of TRL's, so it comes first.
_TRAINERS: dict[str, tuple[Callable[[Block], None], str]] = {
    "axolotl": (axolotl.translate, "base_model sequence_len val_set_size lora_target_linear"),
    "LLaMA-Factory": (
        llama_factory.translate,
        "stage finetuning_type cutoff_len template dataset dataset_dir lora_target",
    ),
    "TRL": (
        trl.translate,
        "model_name_or_path dataset_name datasets per_device_train_batch_size num_train_epochs",
    ),
}


class ForeignConfig(NamedTuple):
    path: Path
    trainer: str
    values: dict[str, Any]
    origins: dict[str, str]  # each key's "file:line"
    repeated: list[Entry]  # keys that a later line sets again, which these trainers allow


def read_foreign(path: Path) -> ForeignConfig:
    source = str(path)
    root = document.compose(read_text(path, document.MAX_BYTES), source)
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"--from: {path} has no `key: value` lines. Give a trainer's YAML config.")
    values: dict[str, Any] = {}
    origins, repeated = {}, []
    for name, node, origin in document.entries(root, source):
        if name in values:
            reason = "a later line sets it again"
            repeated.append(Entry(name, show(name, values[name]), "no_effect", [], reason))
        values[name], origins[name] = document.from_node(node, name, source), origin
    return ForeignConfig(path, _whose(path, values), values, origins, repeated)


def _whose(path: Path, values: dict[str, Any]) -> str:
    if (isinstance(values.get("model"), dict) and "data" in values) or "model.name" in values:
        raise InputError(f"--from: {path} is a finetune config. Train with --config {path}.")
    if "model" in values and "train_dataset" in values:
        raise InputError(
            f"--from: {path} is in LLaMA-Factory's v1 format, which is not read. Use --model and "
            "--data instead."
        )
    for trainer, (_, names) in _TRAINERS.items():
        if not values.keys().isdisjoint(names.split()):
            return trainer
    raise InputError(
        f"--from: {path} is not a config of axolotl, LLaMA-Factory or TRL, as it has no base_model "
        "or model_name_or_path. Use --model and --data instead."
    )


def given_values(options: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the keys that the command line sets, with their values in the schema's types."""
    given = {
        **options,
        **{key: setting.value for key, setting in parse_overrides(overrides).items()},
    }
    try:
        values = dotted_values(with_values(BLANK, given))
    except InputError as error:
        raise InputError(str(error).replace("config: ", "command line: ")) from None
    return {key: values[key] for key in (document.mapping_of(name) or name for name in given)}


class Request(NamedTuple):
    """The arguments of `finetune init --from`."""

    foreign: ForeignConfig
    options: Mapping[str, Any]  # --model and --data, under our keys
    overrides: Sequence[str]
    target: Path

    def translate(self, facts: Facts) -> tuple[Translation, Config]:
        """Translate the file as far as `facts` allow, and apply the command line on top."""
        foreign, user = self.foreign, given_values(self.options, self.overrides)
        for key in document.MAPPING_KEYS:  # An override of one entry leaves the file's others.
            if not any(override.startswith(f"{key}=") for override in self.overrides):
                user.pop(key, None)
        template_path = self.target.with_name(f"{self.target.stem}.jinja")
        translation = Translation(foreign.trainer, foreign.path, user, facts, template_path)
        file = Block(translation, foreign.values, foreign.origins)
        _TRAINERS[foreign.trainer][0](file)
        file.close()
        order = {name: index for index, name in enumerate(foreign.values)}
        translation.entries += foreign.repeated
        translation.entries.sort(key=lambda e: order.get(re.split(r"[.\[]", e.key)[0], len(order)))
        for key, option in (("model.name", "model"), ("data.train", "data")):
            if key not in translation.values and key not in user:
                raise InputError(f"{foreign.path} names no {option}. Pass --{option}.")
        values = {"output": f"runs/{self.target.stem}", **translation.values, **self.options}
        return translation, apply_overrides(values, self.overrides)
