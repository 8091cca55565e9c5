"""Add LoRA adapters (PEFT's layers) to a frozen HF model, and save, load and merge them."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.config.plan import ExecutionPlan
from finetune.config.schema import LoraConfig
from finetune.models.hf_compat import Conv1D, is_tied
from finetune.models.lora import peft_config, peft_format, token_rows
from finetune.models.lora.also_train import also_trained, keep_in_fp32, matches, weights_of
from finetune.models.lora.experts import add_expert_adapter, merge_expert_adapters
from finetune.models.lora.peft_format import ADAPTER, ADAPTER_WEIGHTS, PREFIX
from finetune.models.lora.selection import expert_targets, targets
from finetune.models.lora.token_rows import TrainedToken
from finetune.models.multimodal import is_multimodal, text_backbone, text_only
from finetune.models.storage import TRAINED_IN_FULL, matrix_shape
from finetune.models.vocabulary import add_tokens, resize_vocabulary


class StartingWeights(NamedTuple):
    """The values of a saved adapter, with which `add_adapters` is to start."""

    factors: Mapping[str, Tensor]  # each lora_A and lora_B, with PEFT's name and shape
    rows: Mapping[str, Mapping[int, Tensor]]  # token rows, by their layer's path and their id


def features(layer: Any) -> tuple[int, int]:
    """Return (in_features, out_features) of an nn.Linear or of transformers' Conv1D."""
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return layer.in_features, layer.out_features


def set_trained_tokens(model: PreTrainedModel, tokens: list[TrainedToken]) -> None:
    """Record on the model the tokens whose rows `add_adapters` is to make trainable."""
    model.trained_tokens = tokens


def trained_tokens(model: PreTrainedModel) -> list[TrainedToken]:
    return getattr(model, "trained_tokens", [])


def set_starting_weights(model: PreTrainedModel, weights: StartingWeights) -> None:
    """Record `weights` on the model. Only rank 0 needs them, as its weights are broadcast."""
    model.starting_weights = weights


def frozen_token_layers(model: PreTrainedModel, config: LoraConfig) -> dict[str, Any]:
    """Return the embedding and the lm_head by path, unless `lora.also_train` trains them."""
    in_full = weights_of(also_trained(model, config).values())
    layers = peft_format.token_layers(model)
    return {path: layer for path, layer in layers.items() if layer.weight not in in_full}


def add_adapters(model: PreTrainedModel, config: LoraConfig, seed: int) -> None:
    """Freeze the model, except for `lora.also_train`, and add fp32 adapters and token rows.

    As in PEFT, lora_A starts uniform and lora_B zero, but they depend on `seed` alone. The rows of
    the `trained_tokens` start as copies of the frozen rows that they replace. Any
    `StartingWeights` on the model take the place of these values.
    """
    import peft

    start = vars(model).pop("starting_weights", StartingWeights({}, {}))
    layers, generator = targets(model, config), torch.Generator().manual_seed(seed)
    matrices = expert_targets(model, config)
    in_full, frozen = also_trained(model, config), frozen_token_layers(model, config)
    modules = peft_config.target_modules(model, layers)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        lora_dropout=config.dropout,
        target_modules=modules,
        exclude_modules=peft_config.excluded_towers(model, modules),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    if layers:  # PEFT rewrites the config that it is given, so it gets a copy.
        with torch.random.fork_rng([]):
            peft.inject_adapter_in_model(copy.deepcopy(settings), model, low_cpu_mem_usage=True)
    settings.target_parameters = peft_config.target_parameters(model, matrices)
    model.peft_config = {ADAPTER: settings}
    model.requires_grad_(False)

    def initial(*shape: int) -> tuple[Tensor, Tensor]:
        """Return lora_A and lora_B for a matrix [..., out_features, in_features]."""
        bound = 1 / math.sqrt(shape[-1])
        lora_A = torch.empty(*shape[:-2], config.rank, shape[-1])
        lora_A.uniform_(-bound, bound, generator=generator)
        return lora_A, torch.zeros(*shape[:-1], config.rank)

    for path, base in layers.items():
        (lora_A, lora_B), layer = initial(*reversed(features(base))), model.get_submodule(path)
        layer.lora_A[ADAPTER].weight = nn.Parameter(lora_A)
        layer.lora_B[ADAPTER].weight = nn.Parameter(lora_B)
    for module, name in matrices:
        factors = initial(*matrix_shape(module, name))
        add_expert_adapter(module, name, *factors, settings.lora_alpha / config.rank)
    if in_full:
        _unfreeze(model, in_full)
    if frozen and (ids := [token["id"] for token in trained_tokens(model)]):
        _add_token_rows(model, frozen, ids, start.rows)
    if start.factors:
        peft_format.load_factors(model, start.factors)


def _unfreeze(model: PreTrainedModel, modules: dict[str, nn.Module]) -> None:
    from peft.utils.constants import EMBEDDING_LAYER_NAMES

    keep_in_fp32(modules.values())
    for module in modules.values():
        module.requires_grad_()
    settings, lm_head = model.peft_config[ADAPTER], model.get_output_embeddings()
    settings.modules_to_save = list(modules)
    # PEFT can tie only an lm_head with a standard name and no bias. Else it loads equal copies.
    can_tie = lm_head.bias is None and any(name in modules for name in EMBEDDING_LAYER_NAMES)
    settings.ensure_weight_tying = is_tied(model) and lm_head.weight.requires_grad and can_tie


def _add_token_rows(
    model: PreTrainedModel,
    layers: dict[str, Any],
    ids: list[int],
    saved: Mapping[str, Mapping[int, Tensor]],
) -> None:
    shared, values = is_tied(model) or peft_format.peft_ties_rows(model), None
    slots = {token: slot for slot, token in enumerate(ids)}
    for path, layer in layers.items():
        if values is None or not shared:
            values = nn.Parameter(layer.weight.detach()[ids].float())
            for token, row in saved.get(path, {}).items():
                values.data[slots[token]].copy_(row)
        token_rows.add_rows(layer, ids, values)
    indices = ids if peft_format.peft_ties_rows(model) else dict.fromkeys(layers, ids)
    model.peft_config[ADAPTER].trainable_token_indices = indices


def rebuild_adapters(model: PreTrainedModel, config: LoraConfig, plan: ExecutionPlan) -> None:
    """Recreate the trainable weights of a run with this `plan`, ready to load a checkpoint.

    The model may or may not have the run's new tokens already.
    """
    tokens: list[TrainedToken] = plan.token_rows or []
    # This sets their entries in the lm_head's bias, which is frozen and so is in no checkpoint.
    add_tokens(model, [t["id"] for t in tokens if t["reason"] == "new"], seed=0, multiple=1)
    if plan.embedding_rows:
        resize_vocabulary(model, plan.embedding_rows)
    set_trained_tokens(model, tokens)
    add_adapters(model, config, seed=0)


def saved_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the tensors that an adapter's file holds, or all of them if there is no adapter.

    The adapter fits the published base model even after centring, which changes no output and skips
    an lm_head that has token rows.
    """
    state = model.state_dict(keep_vars=True)
    if not hasattr(model, "peft_config"):
        return state
    return {name: state[name] for name in peft_format.saved_names(model)}


def save_adapter(
    model: PreTrainedModel,
    state: Mapping[str, Tensor],
    base_name: str,
    folder: Path,
    revision: str | None = None,
) -> None:
    """Write PEFT's config and weights. `state` holds the `saved_weights`, unsharded."""
    config = replace(
        model.peft_config[ADAPTER],
        base_model_name_or_path=base_name,
        revision=revision,
        inference_mode=True,
    )
    tensors = peft_format.saved_tensors(model, state)
    config, tensors = peft_config.fit_model_classes(model, config, tensors)
    config.save_pretrained(folder)
    # Copy, as PEFT wants a tied weight under both names, and safetensors refuses shared memory.
    copies = {name: weight.to("cpu", copy=True).contiguous() for name, weight in tensors.items()}
    save_file(copies, folder / ADAPTER_WEIGHTS, {"format": "pt"})


def adapted_part(model: PreTrainedModel, adapter: Path) -> PreTrainedModel:
    """Return `model`, or its text part if the saved adapter was made for only that."""
    if not (text := text_only(model)):
        return model
    path = {module: path for path, module in model.named_modules()}[text_backbone(model)]
    names = peft_format.saved_shapes(adapter)
    return text if names and not any(n.startswith(f"{PREFIX}{path}.") for n in names) else model


def load_adapter(model: PreTrainedModel, adapter: Path) -> None:
    """Load a saved adapter into `model`, in the layout that `add_adapters` makes.

    The embedding grows if the adapter has new tokens. What was trained keeps its fp32 values, also
    on a base in half precision.
    """
    import peft

    config, was_tied = peft.PeftConfig.from_pretrained(str(adapter)), is_tied(model)
    resize_vocabulary(model, peft_format.rows_needed(model, config, adapter))
    names = getattr(config, "modules_to_save", None) or ()
    keep_in_fp32(m for path, m in model.named_modules() if any(matches(path, n) for n in names))
    with peft_format.stock_expert_shapes(model), warnings.catch_warnings():
        if is_multimodal(model.config):  # These are the second names, for the text part alone.
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    peft_format.unwrap(model)
    embedding, lm_head = model.get_input_embeddings(), model.get_output_embeddings()
    if names and was_tied and torch.equal(embedding.weight, lm_head.weight):
        lm_head.weight = embedding.weight
    model.peft_config[ADAPTER] = config  # PEFT has rewritten its own copy while loading.


@torch.no_grad()
def merge_adapters(model: PreTrainedModel) -> None:
    """Merge the adapters and token rows into the weights in fp32, which leaves a plain HF model."""
    for path, layer in list(model.float().named_modules()):
        token_rows.merge_rows(layer)
        merge_expert_adapters(layer)
        vars(layer).pop(TRAINED_IN_FULL, None)
        if hasattr(layer, "base_layer"):
            layer.merge()
            model.set_submodule(path, layer.base_layer)
    del model.peft_config
