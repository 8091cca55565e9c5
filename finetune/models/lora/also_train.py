"""Find the modules that `lora.also_train` trains in full beside the adapters.

They stay the HF model's own modules, in fp32. PEFT's `modules_to_save` wrappers, which hold a
second copy of each, appear only when the saved adapter is loaded with PEFT.
"""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from finetune.config.schema import LoraConfig
from finetune.models.multimodal import non_text_weights
from finetune.models.storage import TRAINED_IN_FULL, load_deferred
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def matches(path: str, name: str) -> bool:
    """Return True if `name` is the whole of a module's dotted path, or its last parts."""
    return f".{path}".endswith(f".{name}")


def also_trained(model: PreTrainedModel, config: LoraConfig) -> dict[str, nn.Module]:
    """Return the modules that `lora.also_train` names, by path, in a model without adapters.

    A module that shares a weight with a named one is included, so tied weights stay tied. No
    module in the result is inside another, and none is or holds a multimodal model's tower.
    """
    if not config.also_train:
        return {}
    if not config.rank:
        raise InputError(
            "lora.also_train: it names modules to train beside LoRA adapters, and lora.rank=0 "
            "trains the whole model. Set lora.rank=16, or leave lora.also_train out."
        ).shared()
    non_text = non_text_weights(model)
    callable_modules = {
        path: module
        for path, module in model.named_modules()
        if path and not isinstance(module, _CONTAINERS) and list(module.parameters())
        if non_text.isdisjoint(module.parameters())
    }
    named: dict[str, nn.Module] = {}
    for name in config.also_train:
        matched = {path: m for path, m in callable_modules.items() if matches(path, name)}
        if not matched:
            owners = (p for p, m in callable_modules.items() if list(m.parameters(recurse=False)))
            names = list(dict.fromkeys(path.rpartition(".")[2] for path in owners))
            raise InputError(
                f"lora.also_train: the {'text ' if non_text else ''}model has no layer with "
                f"weights named {join_names([name])}. Choose from {join_names(names, len(names))}."
            ).shared()
        named |= matched
    weights = weights_of(named.values())
    chosen: dict[str, nn.Module] = {}
    for path, module in callable_modules.items():  # a parent comes before its children
        is_trained = path in named or not weights.isdisjoint(module.parameters(recurse=False))
        if is_trained and not any(path.startswith(f"{parent}.") for parent in chosen):
            chosen[path] = module
    return chosen


def weights_of(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {weight for module in modules for weight in module.parameters()}


def keep_in_fp32(modules: Iterable[nn.Module]) -> None:
    """Upcast the modules' weights, and mark them so that they are never rounded or quantized."""
    for module in modules:
        load_deferred(module)
        for submodule in module.modules():
            setattr(submodule, TRAINED_IN_FULL, True)
        for weight in module.parameters():
            weight.data = weight.data.float()
