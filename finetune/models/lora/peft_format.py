"""Translate between our layout of an adapter's weights and PEFT's file and wrappers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from finetune.models.lora import token_rows
from finetune.models.lora.also_train import keep_in_fp32
from finetune.models.storage import is_trained_in_full

ADAPTER = "default"  # the adapter's name in PEFT's layers
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def token_layers(model: PreTrainedModel) -> dict[str, Any]:
    """Return the embedding and then the lm_head, by path."""
    paths = {module: path for path, module in model.named_modules()}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {paths[layer]: layer for layer in layers}


def is_tied(model: PreTrainedModel) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def peft_ties_rows(model: PreTrainedModel) -> bool:
    """Return True if PEFT ties the token rows. It reads the config, not the actual weights."""
    return bool(getattr(model.config, "tie_word_embeddings", False))


def saved_names(model: PreTrainedModel) -> dict[str, str]:
    """Map the name of each tensor that an adapter saves to its name in PEFT's file."""
    names, modules = {}, dict(model.named_modules())
    for name in model.state_dict(keep_vars=True):
        path, _, attribute = name.rpartition(".")
        module = modules.get(path)
        if f".{ADAPTER}." in name:
            names[name] = name.replace(f".{ADAPTER}.weight", ".weight")
        elif module is not None and is_trained_in_full(module):
            names[name] = name
        elif attribute == token_rows.PARAMETER:
            if not (peft_ties_rows(model) and module is model.get_output_embeddings()):
                names[name] = f"{path}.token_adapter.trainable_tokens_delta"
        elif attribute == "bias" and token_rows.token_rows_of(module):
            # The lm_head's bias is frozen, but has entries for new tokens that the base lacks.
            names[name] = f"{path}.token_adapter.base_layer.bias"
    return {name: f"base_model.model.{saved}" for name, saved in names.items()}


def rows_needed(model: PreTrainedModel, peft_config: Any, adapter: Path) -> int:
    """Return the size that the model's embedding must have for the adapter in this folder."""
    indices = getattr(peft_config, "trainable_token_indices", None) or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    sizes = [len(model.get_input_embeddings().weight), *(max(ids) + 1 for ids in lists if ids)]
    if (adapter / ADAPTER_WEIGHTS).exists():
        full_matrices = {f"base_model.model.{path}.weight" for path in token_layers(model)}
        with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
            for name in full_matrices & set(file.keys()):
                sizes.append(file.get_slice(name).get_shape()[0])
    return max(sizes)


def unwrap(model: PreTrainedModel) -> None:
    """Replace PEFT's wrappers for `modules_to_save` and token rows by the layers inside them."""
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    for path, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(path, trained := module.modules_to_save[ADAPTER])
            keep_in_fp32([trained])
        elif isinstance(module, TrainableTokensWrapper):
            wrapped = module.token_adapter
            ids, order = torch.tensor(wrapped.token_indices[ADAPTER]).sort()
            values = nn.Parameter(wrapped.trainable_tokens_delta[ADAPTER].detach()[order].float())
            token_rows.add_rows(wrapped.base_layer, ids.tolist(), values)
            model.set_submodule(path, wrapped.base_layer)
