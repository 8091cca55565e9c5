"""Tell the text model of a multimodal checkpoint from its towers and projectors."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


def is_multimodal(architecture: PreTrainedConfig) -> bool:
    """Return True for a composite config of a model that also takes images, video or audio."""
    mapping = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    return bool(architecture.sub_configs) and type(architecture) in mapping


def auto_class(architecture: PreTrainedConfig) -> Any:
    """Return the Auto class that loads all of a checkpoint.

    AutoModelForCausalLM drops the towers of some multimodal checkpoints, and rejects others. It is
    still the right class for one that was saved without its towers.
    """
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)
    is_causal = causal and causal.__name__ in (architecture.architectures or ())
    if is_causal or not is_multimodal(architecture):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForMultimodalLM


def text_backbone(model: PreTrainedModel) -> Any:
    """Return the decoder, which maps token ids to the hidden states that the lm_head takes."""
    if not is_multimodal(model.config) and model.base_model is not model:
        return model.base_model
    embedding = model.get_input_embeddings()
    holders = (m for m in model.modules() if isinstance(m, PreTrainedModel))
    return [holder for holder in holders if embedding in holder.modules()][-1]


def non_text_modules(model: PreTrainedModel) -> list[nn.Module]:
    """Return the towers and projectors, which text never passes through. None is inside another."""
    return [part for part in _non_text_parts(model) if isinstance(part, nn.Module)]


def non_text_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the weights of the `non_text_modules`, and those that lie loose beside them."""
    weights: set[nn.Parameter] = set()
    for part in _non_text_parts(model):
        weights.update(part.parameters() if isinstance(part, nn.Module) else [part])
    # A tower may share the text model's embedding.
    return weights and weights - set(model.get_input_embeddings().parameters())


def non_text_paths(model: PreTrainedModel) -> list[str]:
    """Return the paths of the `non_text_modules`, and of the weights that lie loose beside them."""
    parts = set(_non_text_parts(model))
    return [path for path, x in (*model.named_modules(), *model.named_parameters()) if x in parts]


def text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the modules by path, except for the towers, the projectors and all that is in them."""
    others = {module for part in non_text_modules(model) for module in part.modules()}
    return {path: module for path, module in model.named_modules() if module not in others}


def text_only(model: PreTrainedModel) -> PreTrainedModel | None:
    """Return what AutoModelForCausalLM would load, if that is only the text part of `model`.

    The result shares its decoder and its lm_head with `model`, under other names.
    """
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if not is_multimodal(model.config) or not causal or isinstance(model, causal):
        return None
    with torch.random.fork_rng([]), torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    paths = {module: path for path, module in text.named_modules()}
    text.set_submodule(paths[text_backbone(text)], text_backbone(model))
    text.set_output_embeddings(model.get_output_embeddings())
    text.config, text.generation_config = model.config.get_text_config(), model.generation_config
    text.name_or_path = ""  # No checkpoint holds just this model.
    return text.train(model.training)


def freeze_non_text(model: PreTrainedModel) -> None:
    for weight in non_text_weights(model):
        weight.requires_grad_(False)


def _non_text_parts(model: PreTrainedModel) -> Iterator[nn.Module | nn.Parameter]:
    if not is_multimodal(config := model.config):
        return
    backbone = text_backbone(model)
    yield from _parts_beside(model, {backbone, model.get_output_embeddings()})
    # A few models keep their towers inside the decoder. Only a tower's config gives it away.
    others = {type(getattr(config, name, None)) for name in config.sub_configs}
    others -= {type(config.get_text_config()), type(None)}
    for child in backbone.children():
        if any(type(getattr(module, "config", None)) in others for module in child.modules()):
            yield child


def _parts_beside(parent: nn.Module, kept: set[nn.Module]) -> Iterator[nn.Module | nn.Parameter]:
    """Yield the largest parts of `parent` that have weights and hold none of the `kept` modules."""
    yield from parent.parameters(recurse=False)
    for child in parent.children():
        if kept.isdisjoint(child.modules()):
            if next(child.parameters(), None) is not None:
                yield child
        elif child not in kept:
            yield from _parts_beside(child, kept)
