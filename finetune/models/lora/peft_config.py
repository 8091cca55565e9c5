"""Name modules in an adapter's config so that PEFT finds exactly those, on any class of the base.

PEFT matches a name against the end of every path, in towers too. On some MoE models it also takes
a name such as `down_proj` to mean the experts.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import transformers
from torch import Tensor
from transformers import PreTrainedModel

from finetune.models.lora.also_train import matches
from finetune.models.lora.peft_format import PREFIX
from finetune.models.lora.selection import ExpertMatrix, all_expert_matrices, other_names
from finetune.models.multimodal import is_multimodal, non_text_modules, text_modules, text_only


def target_modules(model: PreTrainedModel, layers: Collection[str]) -> list[str]:
    """Return the shortest names that fit the paths `layers`, and nothing else in the text model."""
    experts = [name for path in all_expert_matrices(model) for name in (path, *other_names(path))]
    return shortest_names(layers, [*text_modules(model), *experts])


def target_parameters(model: PreTrainedModel, matrices: list[ExpertMatrix]) -> list[str] | None:
    paths = [path for path, matrix in all_expert_matrices(model).items() if matrix in matrices]
    others = [*dict(model.named_parameters()), *text_modules(model)]
    return shortest_names(paths, others, min_parts=2) or None


def excluded_towers(model: PreTrainedModel, names: list[str]) -> str | None:
    """Return a regex for the paths in the towers and projectors in which one of `names` fits."""
    towers, wanted = non_text_modules(model), set(names)
    paths = [
        re.escape(path)
        for path, module in model.named_modules()
        if module in towers
        if any(wanted.intersection(_endings(each)) for each, _ in module.named_modules(prefix=path))
    ]
    return rf"({'|'.join(paths)})(\..*)?" if paths else None


def fit_model_classes(
    model: PreTrainedModel, config: Any, tensors: dict[str, Tensor]
) -> tuple[Any, dict[str, Tensor]]:
    """Make the adapter of a multimodal model load on what AutoModelForCausalLM gives, too.

    If that is only the text part, whose paths differ, each tensor is saved under both names.
    Where the adapter cannot fit, its config names the class for `AutoPeftModel` instead of a task.
    """
    if not is_multimodal(model.config):
        return config, tensors
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return _for_own_class(model, config), tensors
    if not (text := text_only(model)):
        return config, tensors
    paths = {module: path for path, module in model.named_modules()}
    renamed = {paths[m]: path for path, m in text.named_modules() if m in paths}
    in_full = [path for path in config.modules_to_save or () if path in renamed]
    towers = set(paths.values()) - text_modules(model).keys()
    if any(matches(tower, renamed[path]) for path in in_full for tower in towers):
        return _for_own_class(model, config), tensors
    if in_full:
        both = dict.fromkeys([*in_full, *(renamed[path] for path in in_full)])
        config = replace(config, modules_to_save=list(both))
    if isinstance(indices := config.trainable_token_indices, dict):
        names = {shortest_names([p], paths.values())[0]: ids for p, ids in indices.items()}
        config = replace(config, trainable_token_indices=names)
    return config, tensors | {rename_tensor(name, renamed): t for name, t in tensors.items()}


def _for_own_class(model: PreTrainedModel, config: Any) -> Any:
    mapping = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
    return replace(config, task_type=None, auto_mapping=mapping)


def rename_tensor(name: str, paths: dict[str, str]) -> str:
    """Replace the longest module path that starts a saved tensor's name by its entry in `paths`."""
    path = name = name.removeprefix(PREFIX)
    while path and path not in paths:
        path = path.rpartition(".")[0]
    return PREFIX + paths.get(path, "") + name.removeprefix(path)


def shortest_names(paths: Collection[str], among: Iterable[str], min_parts: int = 1) -> list[str]:
    """Return the shortest ending of each of `paths` that ends no other path in `among`."""
    taken = {ending for path in set(among) - set(paths) for ending in _endings(path)}
    names = set()
    for path in paths:
        free = (e for e in _endings(path) if e not in taken and e.count(".") >= min_parts - 1)
        names.add(next((ending for ending in free if not ending[0].isdigit()), path))
    return sorted(names)


def _endings(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[-count:]) for count in range(1, len(parts) + 1))
