"""The formats that a model's matrices are stored in. Biases and norms are always fp32."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.models.blocks import blocks_of
from finetune.models.hf_compat import Conv1D, is_stateful
from finetune.ops.kernels.frozen import decode_nf4, encode_nf4

# By exact type, since a subclass may compute something else with its matrix.
LINEARS = (nn.Linear, Conv1D)
_STORABLE = (*LINEARS, nn.Embedding)
TRAINED_IN_FULL = "trained_in_full"  # an attribute of the modules of `lora.also_train`


@dataclass(frozen=True, eq=False)
class Quantized:
    """The attribute `quantized` of a layer whose `weight` holds codes, beside `scales`."""

    shape: list[int]  # outputs, inputs
    original: Tensor | None  # in the main process's host memory, if parity needs it

    def __deepcopy__(self, _: Any) -> "Quantized":
        return self


def matrix_dtype(config: Config, published: torch.dtype | None) -> torch.dtype:
    """Frozen matrices lose nothing by staying in the checkpoint's half precision."""
    if config.train.weight_dtype == "bf16":
        return torch.bfloat16
    as_published = config.lora.rank and config.train.weight_dtype == "auto"
    is_half = published in (torch.float16, torch.bfloat16)
    return published if published and as_published and is_half else torch.float32


def loading_dtype(config: Config, published: torch.dtype | None) -> torch.dtype:
    """Matrices are rounded only after centring, which needs all their bits."""
    dtype = matrix_dtype(config, published)
    return dtype if config.lora.rank and dtype == published else torch.float32


def is_trained_in_full(module: nn.Module) -> bool:
    return getattr(module, TRAINED_IN_FULL, False)


def block_linears(model: nn.Module) -> dict[str, Any]:
    """By their paths. An adapter's own are not among them."""
    if is_stateful(model):  # Such a model multiplies by a layer's matrix without calling the layer.
        return {}
    inside = {module for block in blocks_of(model) for module in block.modules()}
    return {
        path: module
        for path, module in model.named_modules()
        if module in inside and type(module) in LINEARS and ".lora_" not in path
    }


def storable(model: nn.Module) -> set[Tensor]:
    """The matrices that may have another format than fp32."""
    plain: set[Tensor] = set()
    others: set[Tensor] = set()
    for module, name, weight in owned_weights(model):
        is_plain = type(module) in _STORABLE and name == "weight"
        (plain if is_plain and not is_trained_in_full(module) else others).add(weight)
    return set() if is_stateful(model) else plain - others


def owned_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """A tied weight comes once for each of its owners."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            yield module, name, weight


def store(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Put the matrices in `dtype`, and all other weights in fp32."""
    matrices = storable(model)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype if weight in matrices else torch.float32)


def quantize(model: PreTrainedModel, device: torch.device, keep_originals: bool) -> None:
    """The blocks' matrices become NF4, on `device`. The embedding and the head stay as they are."""
    for layer in block_linears(model).values():
        if is_trained_in_full(layer):
            continue
        original = layer.weight.detach()
        matrix = original.T if isinstance(layer, Conv1D) else original
        codes, scales = encode_nf4(matrix if matrix.is_meta else matrix.to(device))
        layer.weight = nn.Parameter(codes, requires_grad=False)
        layer.scales = nn.Parameter(scales, requires_grad=False)
        layer.quantized = Quantized(list(matrix.shape), original if keep_originals else None)


def in_fp32(module: Any, weight: Tensor, device: torch.device) -> Tensor:
    """The values of one of `module`'s matrices, laid out as its stock forward expects."""
    if not (quantized := getattr(module, "quantized", None)):
        return weight.to(device).float()
    matrix = decode_nf4(weight, module.scales, quantized.shape, torch.float32)
    return matrix.T if isinstance(module, Conv1D) else matrix


Place = tuple[nn.Module, str, nn.Parameter]  # a module, its name for a weight, and that weight
Reader = Callable[[nn.Module, Tensor], Tensor]


def substitute_weights(part: nn.Module, places: Iterable[Place], read: Reader) -> ExitStack:
    """While `part` runs, each place holds what `read` makes of its weight, and gradients flow
    through that. Closing the result ends it.
    """
    held = list(places)

    def present(*_: Any) -> None:
        for module, name, weight in held:
            module._parameters[name] = read(module, weight)  # type: ignore[assignment]

    def withdraw(*_: Any) -> None:
        for module, name, weight in held:
            module._parameters[name] = weight

    hooks = ExitStack()
    if held:
        hooks.enter_context(part.register_forward_pre_hook(present))
        # A recomputation ends early, with an exception.
        hooks.enter_context(part.register_forward_hook(withdraw, always_call=True))
    return hooks


def substitute_by_block(
    model: nn.Module, wanted: Callable[[Tensor], bool], read: Reader
) -> ExitStack:
    """Substitute the wanted weights while their block or their own module runs."""
    hooks, blocks = ExitStack(), blocks_of(model)
    owner = {module: block for block in blocks for module in block.modules()}
    parts: dict[nn.Module, list[Place]] = {}
    for place in owned_weights(model):
        if wanted(place[2]):
            parts.setdefault(owner.get(place[0], place[0]), []).append(place)
    for part, places in parts.items():
        hooks.enter_context(substitute_weights(part, places, read))
    return hooks


@contextmanager
def streamed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A model in host memory can run on `device` in fp32, without gradients, however large it is.

    Its vectors move there for good. Its matrices are there as copies, one block's at a time.
    """
    for vector in (weight for weight in model.parameters() if weight.ndim <= 1):
        vector.data = vector.data.to(device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    with substitute_by_block(
        model, lambda weight: weight.ndim > 1, partial(in_fp32, device=device)
    ):
        yield
