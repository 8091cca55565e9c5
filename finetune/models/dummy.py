"""Build stand-ins for a model that have its full shape, and take next to no memory."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from finetune.models.hf_compat import is_experts

MAX_ALLOCATED = 2**24  # elements


@contextmanager
def without_weights() -> Iterator[None]:
    """Have new modules put their weights on the meta device. Their buffers keep their values."""
    with init_empty_weights(include_buffers=False), _LargeTensorsOnMeta():
        yield


class _LargeTensorsOnMeta(TorchFunctionMode):
    """accelerate allocates a weight before moving it to meta, and experts can be too large.

    This also skips drawing the values of a meta tensor, which PyTorch traces slowly in Python.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            tensor = func(*args, **(kwargs or {}) | {"device": "meta"})
            if tensor.ndim == 3 and tensor.numel() > MAX_ALLOCATED:
                return tensor
        if func in (nn.init.normal_, Tensor.normal_):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **(kwargs or {}))


def scan_chunk_sizes(architecture: PreTrainedConfig) -> dict[str, int]:
    """Return the entries of the text config that give the length of a recurrent layer's chunks."""
    entries = vars(architecture.get_text_config()).items()
    return {
        k: v for k, v in entries if k.endswith("chunk_size") and k != "attention_chunk_size" and v
    }


def with_short_chunks(architecture: PreTrainedConfig, tokens: int) -> PreTrainedConfig:
    """Copy a config for rows of `tokens`. Mamba 2 pads a row to a chunk, which takes gigabytes."""
    architecture = copy.deepcopy(architecture)
    for key in scan_chunk_sizes(architecture):
        setattr(architecture.get_text_config(), key, tokens)
    return architecture


def fill_weights(model: nn.Module, make_weight: Callable[[str, torch.Size], Tensor]) -> None:
    """Replace each weight with `make_weight(name, shape)`. Tied weights stay tied."""
    for name, weight in model.named_parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(make_weight(name, weight.shape)))


def skip_experts(
    model: nn.Module, stand_in: Callable[[Tensor], Tensor] = lambda hidden: hidden
) -> None:
    """Have each experts module return `stand_in(hidden_states)`, and not touch its weights."""
    for module in filter(is_experts, model.modules()):
        module.forward = lambda hidden, *_, **__: stand_in(hidden)
