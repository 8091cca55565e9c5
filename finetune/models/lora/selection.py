"""Find the linear layers and the expert matrices that `lora.targets` names."""

import logging
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from finetune.config.schema import LoraConfig
from finetune.models.hf_compat import expert_matrices, is_experts
from finetune.models.lora.also_train import also_trained, matches, weights_of
from finetune.models.multimodal import text_modules
from finetune.models.storage import block_linears
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

ExpertMatrix = tuple[nn.Module, str]  # an experts module, and its name for a matrix

# Published checkpoints have a layer for each expert. transformers stacks these into one matrix,
# and each group of names below makes up the whole of that matrix.
PER_EXPERT_NAMES: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("w2",)],
}
# PEFT refuses an adapter on these families' out_proj, which their fused kernels would bypass.
MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class _Targets(NamedTuple):
    layers: dict[str, Any]  # by module path
    matrices: dict[str, ExpertMatrix]  # by parameter path


def targets(model: PreTrainedModel, config: LoraConfig) -> dict[str, Any]:
    """Return the linear layers that get an adapter, by module path."""
    return _resolve(model, config).layers


def expert_targets(model: PreTrainedModel, config: LoraConfig) -> list[ExpertMatrix]:
    """Return the expert matrices that get an adapter. By default, none does."""
    return list(_resolve(model, config).matrices.values())


def all_expert_matrices(model: PreTrainedModel) -> dict[str, ExpertMatrix]:
    """Return the text model's expert matrices, by parameter path."""
    return {
        f"{path}.{name}": (module, name)
        for path, module in text_modules(model).items()
        if is_experts(module)
        for name in expert_matrices(module)
    }


def other_names(path: str) -> list[str]:
    """Return the paths that name an expert matrix, or half of it, as published checkpoints do."""
    module, _, name = path.rpartition(".")
    return [f"{module}.{part}" for group in PER_EXPERT_NAMES.get(name, ()) for part in group]


def log_passed_over(model: PreTrainedModel, config: LoraConfig) -> None:
    """Say so if the model has experts that get no adapter, and how to give them one."""
    matrices = all_expert_matrices(model)
    if not matrices or _resolve(model, config).matrices:
        return
    if names := [n for n in config.targets or () if any(_fits(path, n) for path in matrices)]:
        log.warning(
            "lora.targets: %s here means only linear layers. Add `experts` to adapt the experts",
            join_names(names),
        )
    elif not config.targets:
        log.info("lora: the experts get no adapter, unless lora.targets has `experts`")


def _resolve(model: PreTrainedModel, config: LoraConfig) -> _Targets:
    """Match the names, and refuse one that gets no adapter.

    A name such as `down_proj` can fit both linear layers and experts. It means the experts too only
    if another name in the list fits nothing but experts.
    """
    text = text_modules(model)
    layers = {path: layer for path, layer in block_linears(model).items() if path in text}
    if model.config.model_type in MAMBA_TYPES:
        layers = {path: layer for path, layer in layers.items() if not matches(path, "out_proj")}
    matrices, requested = all_expert_matrices(model), config.targets or []
    if config.rank and not layers and not (matrices and requested):
        raise InputError(
            f"lora.rank: a {model.config.model_type} model has no plain linear layers to "
            "adapt. Set lora.rank=0."
        ).shared()
    for_experts = [name for name in requested if not any(matches(p, name) for p in layers)]
    chosen = {p: m for p, m in matrices.items() if for_experts and _is_named(p, requested)}
    for name in for_experts:
        if not any(_fits(path, name) for path in chosen):
            raise _unknown_name(name, layers, matrices)

    in_full = weights_of(also_trained(model, config).values())
    frozen = {path: layer for path, layer in layers.items() if layer.weight not in in_full}
    chosen = {path: slot for path, slot in chosen.items() if getattr(*slot) not in in_full}
    for name in requested:
        if not any(matches(p, name) for p in frozen) and not any(_fits(p, name) for p in chosen):
            raise InputError(
                f"lora.also_train: it trains {join_names([name])} in full, which lora.targets "
                "gives an adapter. Name it in only one of them."
            ).shared()
    if layers and not frozen and not chosen:
        raise InputError(
            "lora.also_train: it leaves no layer for an adapter. Name fewer modules, or leave it "
            "out and set lora.rank=0 to train the whole model."
        ).shared()
    if chosen and config.dropout:
        raise InputError(
            "lora.dropout: adapters on experts take no dropout, here as in PEFT. Set "
            "lora.dropout=0, or take the experts out of lora.targets."
        ).shared()
    if requested:
        frozen = {p: m for p, m in frozen.items() if any(matches(p, n) for n in requested)}
    return _Targets(frozen, chosen)


def _fits(path: str, name: str) -> bool:
    """Return True if `name` is that of the expert matrix at `path`, its module or a part of it."""
    return any(matches(each, name) for each in (path, path.rpartition(".")[0], *other_names(path)))


def _is_named(path: str, names: list[str]) -> bool:
    """Return True if `names` cover the whole of the expert matrix at `path`."""
    module, _, matrix = path.rpartition(".")
    groups = [[f"{module}.{part}" for part in group] for group in PER_EXPERT_NAMES.get(matrix, ())]
    return any(
        all(any(matches(part, name) for name in names) for part in group)
        for group in ([path], [module], *groups)
    )


def _unknown_name(
    name: str, layers: dict[str, Any], matrices: dict[str, ExpertMatrix]
) -> InputError:
    quoted = join_names([name])
    if any(_fits(path, name) for path in matrices):
        return InputError(
            f"lora.targets: {quoted} is half of the experts' gate_up_proj, which is one matrix "
            "with one adapter. Name gate_up_proj."
        ).shared()
    names = dict.fromkeys(path.rpartition(".")[2] for path in layers)
    experts = dict.fromkeys(".".join(path.split(".")[-2:]) for path in matrices)
    choices = join_names(names, len(names)) if experts else join_names(names)
    choices += f", and for all of a layer's experts from {join_names(experts)}" if experts else ""
    return InputError(
        f"lora.targets: the blocks have no linear layer named {quoted}. Choose from {choices}."
    ).shared()
