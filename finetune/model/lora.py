"""LoRA: peft's layers, in a stock model whose own weights are frozen."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from finetune.config.schema import LoraConfig
from finetune.errors import InputError
from finetune.model.storage import block_linears
from finetune.text import listing

if TYPE_CHECKING:
    import peft

ADAPTER = "default"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def targets(model: PreTrainedModel, config: LoraConfig) -> dict[str, Any]:
    """The layers that get an adapter, by their paths."""
    layers = block_linears(model)
    if config.rank and not layers:
        raise InputError(
            f"lora.rank: a {model.config.model_type} model has no plain linear layers to "
            "adapt. Set lora.rank=0."
        ).shared()
    names = dict.fromkeys(path.rpartition(".")[2] for path in layers)
    for name in config.targets or ():
        if not any(_matches(path, name) for path in layers):
            raise InputError(
                f"lora.targets: the blocks have no linear layer named {listing([name])}. "
                f"Choose from {listing(names)}."
            ).shared()
    wanted = config.targets or names
    return {path: m for path, m in layers.items() if any(_matches(path, n) for n in wanted)}


def _matches(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def features(layer: Any) -> tuple[int, int]:
    """A stock layer's inputs and outputs."""
    if isinstance(layer, Conv1D):
        return layer.nx, layer.nf
    return layer.in_features, layer.out_features


def _peft_config(
    model: PreTrainedModel, layers: dict[str, Any], config: LoraConfig
) -> "peft.LoraConfig":
    import peft

    names = {path.rpartition(".")[2] for path in layers}
    named = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in names}
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        lora_dropout=config.dropout,
        target_modules=sorted(names if named == layers.keys() else layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )


def add_adapters(model: PreTrainedModel, config: LoraConfig, seed: int) -> None:
    """They are fp32, and start as peft's do, from `seed` alone: A uniform, and B zero."""
    import peft

    layers, random = targets(model, config), torch.Generator().manual_seed(seed)
    with torch.random.fork_rng([]):
        peft.inject_adapter_in_model(
            _peft_config(model, layers, config), model, low_cpu_mem_usage=True
        )
    model.requires_grad_(False)
    for path, base in layers.items():
        (inputs, outputs), layer = features(base), model.get_submodule(path)
        bound = 1 / math.sqrt(inputs)
        down = torch.empty(config.rank, inputs).uniform_(-bound, bound, generator=random)
        layer.lora_A[ADAPTER].weight = nn.Parameter(down)
        layer.lora_B[ADAPTER].weight = nn.Parameter(torch.zeros(outputs, config.rank))


def rebuild_adapters(
    model: PreTrainedModel, config: LoraConfig, choices: Mapping[str, Any]
) -> None:
    """Give `model` the trainable weights of a run that made these `choices`, to be filled in."""
    add_adapters(model, config, seed=0)


def saved_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The adapters, or else everything. Centring moves only an adapter's frozen weights, and
    changes no output, so the adapter fits its base as that was published.
    """
    state = model.state_dict(keep_vars=True)
    return {name: w for name, w in state.items() if f".{ADAPTER}." in name} or state


def save_adapter(
    model: PreTrainedModel, state: Mapping[str, Tensor], base_name: str, folder: Path
) -> None:
    """Write PEFT's config and weights. `state` holds the whole tensors of `saved_weights`."""
    config = model.peft_config[ADAPTER]
    replace(config, base_model_name_or_path=base_name, inference_mode=True).save_pretrained(folder)
    tensors = {_saved_name(name): weight.cpu() for name, weight in state.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})


def _saved_name(name: str) -> str:
    """An adapter weight's name in a PEFT file."""
    return "base_model.model." + name.replace(f".{ADAPTER}.weight", ".weight")


def load_adapter(model: PreTrainedModel, adapter: Path) -> None:
    """Put a saved adapter into `model`."""
    import peft

    peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")


@torch.no_grad()
def merge_adapters(model: PreTrainedModel) -> None:
    """Add them to their layers' weights in fp32, which leaves a stock model."""
    for path, layer in list(model.float().named_modules()):
        if hasattr(layer, "base_layer"):
            layer.merge()
            model.set_submodule(path, layer.base_layer)
    del model.peft_config
