"""Find the `lora` settings that train just what a saved adapter holds, and refuse any others."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedModel

from finetune.config.schema import LoraConfig
from finetune.models.lora import peft_config
from finetune.models.lora.also_train import also_trained, weights_of
from finetune.models.lora.contents import Contents, find_contents
from finetune.models.lora.peft_options import SavedAdapter
from finetune.models.lora.selection import all_expert_matrices, expert_targets, targets
from finetune.models.multimodal import text_modules
from finetune.utils.errors import InputError
from finetune.utils.text import to_json


def adopt_settings(
    model: PreTrainedModel, adapter: SavedAdapter, given: LoraConfig, recorded: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the adapter's settings by dotted key, unless one that the user has `given` differs.

    Lists of names count as equal if they select the same modules. Those that the adapter's run
    `recorded` are preferred to others that do.
    """
    contents, options = find_contents(model, adapter), adapter.options
    in_full = weights_of(map(model.get_submodule, contents.in_full))
    _require_whole_modules(model, adapter, contents)
    matrices = {all_expert_matrices(model)[path] for path in contents.matrices}

    def agrees(name: str, value: Any) -> bool:
        with suppress(InputError, ValueError):  # The names may fit nothing in this model.
            lora = LoraConfig.model_validate({"rank": options.r, **own, name: value})
            if name == "also_train":
                return weights_of(also_trained(model, lora).values()) == in_full
            if name == "targets":
                same_layers = targets(model, lora).keys() == contents.layers
                return same_layers and set(expert_targets(model, lora)) == matrices
            return value == own[name]
        return False

    own: dict[str, Any] = {"rank": options.r, "alpha": options.lora_alpha}
    shortest = {
        "also_train": peft_config.shortest_names(contents.in_full, text_modules(model)),
        "targets": peft_config.target_modules(model, contents.layers)
        + (peft_config.target_parameters(model, list(matrices)) or []),
    }
    for name, derived in shortest.items():
        candidates = recorded.get(f"lora.{name}"), derived
        if not (fitting := [names for names in candidates if agrees(name, names)]):
            raise adapter.refusal(f"no value of lora.{name} selects just what it holds")
        own[name] = fitting[0]
    for name, value in own.items():
        wanted = getattr(given, name)
        if name in given.model_fields_set and wanted is not None and not agrees(name, wanted):
            raise contradiction(adapter, f"lora.{name}", wanted, value)
    return {f"lora.{name}": value for name, value in own.items()}


def contradiction(adapter: SavedAdapter, key: str, wanted: Any, own: Any) -> InputError:
    goal = "full training" if (key, wanted) == ("lora.rank", 0) else "a new adapter"
    return InputError(
        f"{key}: the config has {to_json(wanted)}, but the adapter in {adapter.folder} has "
        f"{to_json(own)[:200]}. Leave {key} out to train that adapter further.\n"
        f"{adapter.merge_hint}, and give the result as model.name, for {goal}."
    )


def _require_whole_modules(
    model: PreTrainedModel, adapter: SavedAdapter, contents: Contents
) -> None:
    """Refuse `modules_to_save` that lack a weight, or that untie the embedding and the LM head."""
    in_full = weights_of(map(model.get_submodule, contents.in_full))
    saved = {model.get_parameter(name) for name in contents.trained}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight in in_full and weight not in saved:
            raise adapter.refusal(f"its modules_to_save lack {name}")
        if weight in saved and not (
            name in contents.trained or adapter.options.ensure_weight_tying
        ):
            raise adapter.refusal(f"its modules_to_save untie {name}, which the base model ties")
