"""The formats that a model's matrices are stored in. Biases and norms are always fp32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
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

# These are matched by exact type, since a subclass may compute something else with its matrix.
LINEARS = (nn.Linear, Conv1D)
_STORABLE = (*LINEARS, nn.Embedding)
TRAINED_IN_FULL = "trained_in_full"  # the attribute that marks a module of `lora.also_train`

WeightSlot = tuple[nn.Module, str, nn.Parameter]  # a module, its name for a weight, and that weight
Transform = Callable[[nn.Module, Tensor], Tensor]  # from a module and its weight to a substitute


@dataclass(frozen=True, eq=False)
class Quantized:
    """The `quantized` attribute of a layer whose `weight` and `scales` hold an NF4 matrix."""

    shape: list[int]  # [out_features, in_features]
    original: Tensor | None  # the unquantized matrix, in rank 0's host memory, if parity needs it

    def __deepcopy__(self, _: Any) -> "Quantized":
        return self


def matrix_dtype(config: Config, checkpoint_dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype to store matrices in. Frozen ones keep a checkpoint's half precision."""
    if config.train.weight_dtype == "bf16":
        return torch.bfloat16
    may_keep = config.lora.rank and config.train.weight_dtype == "auto"
    is_half = checkpoint_dtype in (torch.float16, torch.bfloat16)
    return checkpoint_dtype if checkpoint_dtype and may_keep and is_half else torch.float32


def loading_dtype(config: Config, checkpoint_dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype to load matrices in. It never rounds, since centring needs all the bits."""
    dtype = matrix_dtype(config, checkpoint_dtype)
    return dtype if config.lora.rank and dtype == checkpoint_dtype else torch.float32


def is_trained_in_full(module: nn.Module) -> bool:
    return getattr(module, TRAINED_IN_FULL, False)


def block_linears(model: nn.Module) -> dict[str, Any]:
    """Return the blocks' linear layers by path, except those inside LoRA adapters."""
    if is_stateful(model):  # Such a model multiplies by a layer's matrix without calling the layer.
        return {}
    inside = {module for block in blocks_of(model) for module in block.modules()}
    return {
        path: module
        for path, module in model.named_modules()
        if module in inside and type(module) in LINEARS and ".lora_" not in path
    }


def storable(model: nn.Module) -> set[Tensor]:
    """Return the matrices that may be stored in a format other than fp32."""
    matrices: set[Tensor] = set()
    others: set[Tensor] = set()  # A tied weight can be in both sets, and then stays in fp32.
    for module, name, weight in weight_slots(model):
        is_matrix = type(module) in _STORABLE and name == "weight"
        (matrices if is_matrix and not is_trained_in_full(module) else others).add(weight)
    return set() if is_stateful(model) else matrices - others


def weight_slots(model: nn.Module) -> Iterator[WeightSlot]:
    """Yield each weight with its module and name. A tied weight comes once for each module."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            yield module, name, weight


def cast_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast the matrices to `dtype`, and all other weights to fp32."""
    matrices = storable(model)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype if weight in matrices else torch.float32)


def quantize(model: PreTrainedModel, device: torch.device, keep_originals: bool) -> None:
    """Quantize the blocks' frozen matrices to NF4 on `device`, but not the embedding or lm_head."""
    for layer in block_linears(model).values():
        if is_trained_in_full(layer):
            continue
        original = layer.weight.detach()
        matrix = original.T if isinstance(layer, Conv1D) else original
        codes, scales = encode_nf4(matrix if matrix.is_meta else matrix.to(device))
        layer.weight = nn.Parameter(codes, requires_grad=False)
        layer.scales = nn.Parameter(scales, requires_grad=False)
        layer.quantized = Quantized(list(matrix.shape), original if keep_originals else None)


def matrix_in_fp32(module: Any, weight: Tensor, device: torch.device) -> Tensor:
    """Upcast or dequantize a matrix of `module`, in the layout that its HF forward expects."""
    if not (quantized := getattr(module, "quantized", None)):
        return weight.to(device).float()
    matrix = decode_nf4(weight, module.scales, quantized.shape, torch.float32)
    return matrix.T if isinstance(module, Conv1D) else matrix


def substitute_weights(part: nn.Module, slots: list[WeightSlot], transform: Transform) -> ExitStack:
    """Replace each slot's weight with its differentiable `transform` whenever `part` runs.

    Closing the returned stack removes the hooks that do so.
    """

    def substitute(*_: Any) -> None:
        for module, name, weight in slots:
            module._parameters[name] = transform(module, weight)  # type: ignore[assignment]

    def restore(*_: Any) -> None:
        for module, name, weight in slots:
            module._parameters[name] = weight

    hooks = ExitStack()
    if slots:
        hooks.enter_context(part.register_forward_pre_hook(substitute))
        # Activation checkpointing ends its recomputation early, by raising an exception.
        hooks.enter_context(part.register_forward_hook(restore, always_call=True))
    return hooks


def substitute_by_block(
    model: nn.Module, wanted: Callable[[Tensor], bool], transform: Transform
) -> ExitStack:
    """Substitute each wanted weight while its block runs, or its module if it is in no block."""
    block_of = {module: block for block in blocks_of(model) for module in block.modules()}
    parts: dict[nn.Module, list[WeightSlot]] = {}
    for module, name, weight in weight_slots(model):
        if wanted(weight):
            parts.setdefault(block_of.get(module, module), []).append((module, name, weight))
    hooks = ExitStack()
    for part, slots in parts.items():
        hooks.enter_context(substitute_weights(part, slots, transform))
    return hooks


def streamed(model: nn.Module, device: torch.device) -> ExitStack:
    """Return a context in which a model of any size runs on `device` in fp32, without gradients.

    Its vectors and buffers move there for good. Its matrices are copied there a block at a time.
    """
    vectors = [weight for weight in model.parameters() if weight.ndim <= 1]
    for tensor in (*vectors, *model.buffers()):
        tensor.data = tensor.data.to(device)
    return substitute_by_block(model, lambda w: w.ndim > 1, partial(matrix_in_fp32, device=device))
