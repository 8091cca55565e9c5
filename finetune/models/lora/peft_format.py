"""Translate between our layout of an adapter's weights and PEFT's file and wrappers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.models.hf_compat import expert_matrices, is_experts
from finetune.models.lora import token_rows
from finetune.models.lora.also_train import keep_in_fp32
from finetune.models.lora.experts import adapted_matrices, add_expert_adapter
from finetune.models.storage import is_trained_in_full, matrix_shape

ADAPTER = "default"  # the adapter's name in PEFT's layers
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # starts the name of every tensor in that file


def token_layers(model: PreTrainedModel) -> dict[str, Any]:
    """Return the embedding and then the lm_head, by path."""
    paths = {module: path for path, module in model.named_modules()}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {paths[layer]: layer for layer in layers}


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
    for path, module in modules.items():
        # PEFT wraps the module once for each matrix, so the last one's wrapper is the outermost.
        for depth, matrix in enumerate(reversed(adapted_matrices(module))):
            for part in ("lora_A", "lora_B"):
                names[f"{path}.{matrix}_{part}"] = f"{path}{'.base_layer' * depth}.{part}.weight"
    return {name: PREFIX + saved for name, saved in names.items()}


def saved_tensors(model: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give the tensors of `state` the names and the shapes that they have in PEFT's file.

    For experts, lora_A is [num_experts * rank, in_features] there, and lora_B is [out_features,
    rank * num_experts].
    """
    names, tensors = saved_names(model), {}
    for name, tensor in state.items():
        if name.endswith("_lora_A"):
            tensor = tensor.flatten(0, 1)
        elif name.endswith("_lora_B"):
            tensor = tensor.permute(1, 2, 0).flatten(1)
        tensors[names[name]] = tensor
    return tensors


@torch.no_grad()
def load_factors(model: PreTrainedModel, factors: Mapping[str, Tensor]) -> None:
    """Copy each lora_A and lora_B into the model, given its name and shape in PEFT's file."""
    own_names = {saved: name for name, saved in saved_names(model).items()}
    for saved, tensor in factors.items():
        weight = model.get_parameter(name := own_names[saved])
        if name.endswith("_lora_A"):
            tensor = tensor.unflatten(0, (len(weight), -1))
        elif name.endswith("_lora_B"):
            tensor = tensor.unflatten(1, (-1, len(weight))).permute(2, 0, 1)
        weight.copy_(tensor)


def saved_shapes(adapter: Path) -> dict[str, list[int]]:
    """Return the shape of each tensor in the adapter's safetensors file, if it has one."""
    if not (adapter / ADAPTER_WEIGHTS).exists():
        return {}
    with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def rows_needed(model: PreTrainedModel, peft_config: Any, adapter: Path) -> int:
    """Return the size that the model's embedding must have for the adapter in this folder."""
    indices = getattr(peft_config, "trainable_token_indices", None) or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    sizes = [len(model.get_input_embeddings().weight), *(max(ids) + 1 for ids in lists if ids)]
    shapes, names = saved_shapes(adapter), (f"{PREFIX}{p}.weight" for p in token_layers(model))
    sizes += [shapes[name][0] for name in names if name in shapes]
    return max(sizes)


@contextmanager
def stock_expert_shapes(model: PreTrainedModel) -> Iterator[None]:
    """Stand in for the expert matrices, from which PEFT takes an adapter's shape and dtype.

    The real ones may be quantized. A stand-in is fp32, and takes no memory.
    """
    frozen = [m for m in model.modules() if is_experts(m) and not is_trained_in_full(m)]
    real = {(m, name): getattr(m, name) for m in frozen for name in expert_matrices(m)}
    for module, name in real:
        stand_in = torch.zeros(()).expand(matrix_shape(module, name))
        stand_in = stand_in.mT if module.is_transposed else stand_in
        setattr(module, name, nn.Parameter(stand_in, requires_grad=False))
    try:
        yield
    finally:
        for (module, name), weight in real.items():
            setattr(module, name, weight.requires_grad_(False))


def unwrap(model: PreTrainedModel) -> None:
    """Replace PEFT's wrappers for experts, `modules_to_save` and token rows by what they wrap."""
    from peft.tuners.lora.layer import ParamWrapper
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    for path, module in list(model.named_modules()):
        if isinstance(module, ParamWrapper) and is_experts(experts := module.get_base_layer()):
            if module.parameter_name not in expert_matrices(experts):
                raise ValueError(f"it adapts {module.parameter_name}, which is no matrix")
            lora_A, lora_B = (f[ADAPTER].weight.detach() for f in (module.lora_A, module.lora_B))
            lora_A = lora_A.unflatten(0, (module.num_experts, -1))
            lora_B = lora_B.unflatten(1, (-1, module.num_experts)).permute(2, 0, 1).contiguous()
            add_expert_adapter(
                experts, module.parameter_name, lora_A, lora_B, module.scaling[ADAPTER]
            )
            if not path.endswith(".base_layer"):
                model.set_submodule(path, experts)
        elif isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(path, trained := module.modules_to_save[ADAPTER])
            keep_in_fp32([trained])
        elif isinstance(module, TrainableTokensWrapper):
            wrapped = module.token_adapter
            ids, order = torch.tensor(wrapped.token_indices[ADAPTER]).sort()
            values = nn.Parameter(wrapped.trainable_tokens_delta[ADAPTER].detach()[order].float())
            token_rows.add_rows(wrapped.base_layer, ids.tolist(), values)
            model.set_submodule(path, wrapped.base_layer)
