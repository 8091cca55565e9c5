"""The formats that a model's matrices are stored in. Biases, norms and routers are always fp32."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.config import Config
from finetune.models.blocks import blocks_of
from finetune.models.hf_compat import Conv1D, expert_matrices, is_experts, is_linear
from finetune.models.multimodal import non_text_weights
from finetune.models.published import is_skipped, published_format, remove_quantization_config
from finetune.models.weight_uses import direct_uses
from finetune.ops.kernels.quantization import StoredMatrix, empty_codes, encode_fp8, encode_nf4

TRAINED_IN_FULL = "trained_in_full"  # the attribute that marks a module of `lora.also_train`

Slot = tuple[nn.Module, str]  # a module, and its name for a matrix
WeightSlot = tuple[nn.Module, str, nn.Parameter]  # a module, its name for a weight, and that weight
Transform = Callable[[nn.Module, Tensor], Tensor]  # from a module and its weight to a substitute


Reader = Callable[[], StoredMatrix]  # It returns a matrix in host memory.


@dataclass(frozen=True, eq=False)
class Quantized:
    """Describes a matrix whose parameter holds codes. Its module has it in the dict `quantized`."""

    format: str
    shape: list[int]
    original: Reader | None  # reads the unquantized matrix, on rank 0, if parity needs it

    def __deepcopy__(self, _: Any) -> "Quantized":
        return self


def matrix_dtype(config: Config, checkpoint_dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype to store matrices in. Frozen ones keep a checkpoint's half precision."""
    if config.train.weight_dtype == "bf16":
        return torch.bfloat16
    may_keep = config.lora.rank and config.train.weight_dtype == "auto"
    return half_dtype_or_fp32(checkpoint_dtype) if may_keep else torch.float32


def half_dtype_or_fp32(dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype in which to keep frozen matrices whose checkpoint has `dtype`."""
    return dtype if dtype and dtype in (torch.float16, torch.bfloat16) else torch.float32


def loading_dtype(config: Config, checkpoint_dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype to load matrices in. It never rounds, since centring needs all the bits."""
    dtype = matrix_dtype(config, checkpoint_dtype)
    return dtype if config.lora.rank and dtype == checkpoint_dtype else torch.float32


def is_trained_in_full(module: nn.Module) -> bool:
    return getattr(module, TRAINED_IN_FULL, False)


def block_linears(model: PreTrainedModel) -> dict[str, Any]:
    """Return the linear layers of the text model's blocks by path, except those in LoRA adapters.

    A layer is left out if the model multiplies by its matrix without calling it.
    """
    inside = {module for block in blocks_of(model) for module in block.modules()}
    uses, non_text = direct_uses(model), non_text_weights(model)
    return {
        path: module
        for path, module in model.named_modules()
        if module in inside and is_linear(module) and ".lora_" not in path
        if uses.get(_stock_path(path)) != "values" and module.weight not in non_text
    }


def _stock_path(path: str) -> str:
    """Return the path that a module had before PEFT wrapped it."""
    return path.removesuffix(".base_layer")


def is_look_up(module: nn.Module) -> bool:
    """Return True for an embedding that returns its rows, times its `embed_scale` if it has one."""
    if type(module) is nn.Embedding:
        return True
    if not (isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")):
        return False
    rows, probe = torch.linspace(-1, 2, 8).view(4, 2), copy.copy(module)
    vars(probe).update(weight=rows, embed_scale=torch.tensor(3.0), padding_idx=None)
    with suppress(Exception):  # It may take other arguments, or have other weights.
        return torch.equal(type(module).forward(probe, torch.arange(4)[None]), 3 * rows[None])
    return False


def matrix_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the matrices of a linear layer, an embedding or an experts module."""
    if is_experts(module):
        return expert_matrices(module)
    return ("weight",) if is_linear(module) or is_look_up(module) else ()


def storable(model: PreTrainedModel) -> set[Tensor]:
    """Return the matrices that may be stored in a format other than fp32."""
    matrices: set[Tensor] = set()
    others: set[Tensor] = set()  # A tied weight can be in both sets, and then stays in fp32.
    uses = direct_uses(model)
    for path, module in model.named_modules():
        is_fp32 = is_trained_in_full(module) or _stock_path(path) in uses or ".lora_" in path
        names = () if is_fp32 else matrix_names(module)
        for name, weight in module.named_parameters(recurse=False):
            (matrices if name in names else others).add(weight)
    return matrices - others


def weight_slots(model: nn.Module) -> Iterator[WeightSlot]:
    """Yield each weight with its module and name. A tied weight comes once for each module."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            yield module, name, weight


def cast_weights(model: PreTrainedModel, dtype: torch.dtype, text_only: bool = True) -> None:
    """Cast the matrices to `dtype`, and all other weights to fp32.

    With `text_only`, the matrices of towers and projectors stay as they are, so that they are
    exported unchanged.
    """
    matrices = storable(model)
    kept = matrices & non_text_weights(model) if text_only else set()
    for module, name, weight in weight_slots(model):
        if weight.is_floating_point() and weight not in kept:
            target = dtype if weight in matrices else torch.float32
            is_deferred = name in deferred(module)
            weight.data = placeholder(weight, target) if is_deferred else weight.data.to(target)


def look_up_in_fp32(model: nn.Module) -> None:
    """Have the embeddings upcast the rows that they look up, and only then scale them."""
    module: Any
    for module in model.modules():
        if is_look_up(module):
            module.forward = partial(look_up, module)


def look_up(embedding: Any, input_ids: Tensor) -> Tensor:
    """Embed `input_ids` in fp32, on their device. The table may be in host memory."""
    rows = nn.Embedding.forward(embedding, input_ids.to(embedding.weight.device))
    rows = rows.to(input_ids.device, torch.float32)
    return rows if type(embedding) is nn.Embedding else rows * embedding.embed_scale


def transposed_like(module: Any, matrix: Tensor) -> Tensor:
    """Convert between [..., out_features, in_features] and the module's own layout, either way."""
    is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    return matrix.transpose(-2, -1) if is_transposed else matrix


def stored_matrix(module: Any, name: str) -> StoredMatrix:
    """Return a matrix of a linear layer or of an MoE layer's experts, without copying it."""
    weight = getattr(module, name)
    if hasattr(module, "quantized") and name in module.quantized:
        quantized, scales = module.quantized[name], getattr(module, _scales_name(name))
        return StoredMatrix(weight, scales, quantized.format, quantized.shape)
    values = transposed_like(module, weight)
    return StoredMatrix(values, None, "", list(values.shape))


def read_matrix(module: nn.Module, name: str) -> StoredMatrix:
    """Return the `stored_matrix`. A deferred one is read for the caller, and stays deferred."""
    return read() if (read := deferred(module).get(name)) else stored_matrix(module, name)


def matrix_shape(module: nn.Module, name: str) -> list[int]:
    return list(stored_matrix(module, name).shape)


def _scales_name(name: str) -> str:
    return "scales" if name == "weight" else f"{name}_scales"


def quantization_of(config: Config, architecture: PreTrainedConfig) -> str:
    """Return the checkpoint's own 4-bit format if it has one, and else `model.quantization`."""
    published = published_format(architecture)
    return config.model.quantization if published == "none" else published


def frozen_block_matrices(model: PreTrainedModel) -> dict[str, Slot]:
    """Return the matrices that can be quantized, by their names in the stock model."""
    linears, matrices = set(block_linears(model).values()), storable(model)
    non_text = non_text_weights(model)
    return {
        f"{_stock_path(path)}.{name}": (module, name)
        for path, module in model.named_modules()
        if module in linears or is_experts(module)
        for name in matrix_names(module)
        if (weight := getattr(module, name)) in matrices and weight not in non_text
    }


def planned_formats(model: PreTrainedModel) -> dict[str, str]:
    """Return the format that `quantize` gives each matrix, by its name in the stock model.

    Only its files say for certain which matrices a 4-bit checkpoint has in 4 bits. Until
    `set_planned_formats` is called, the answer comes from its config, or is NF4.
    """
    slots = frozen_block_matrices(model)
    if (known := getattr(model, "planned_formats", None)) is not None:
        return {key: known[key] for key in slots if key in known}
    if (published := published_format(model.config)) == "none":
        return dict.fromkeys(slots, "nf4")
    return {
        key: published
        for key, (module, _) in slots.items()
        if not is_skipped(model.config, key) and (published != "mxfp4" or is_experts(module))
    }


def set_planned_formats(model: PreTrainedModel, formats: Mapping[str, str]) -> None:
    model.planned_formats = dict(formats)


def leave_experts_unquantized(model: PreTrainedModel) -> None:
    """Have `quantize` pass over the experts, as it did in the runs of earlier versions."""
    slots, formats = frozen_block_matrices(model), planned_formats(model)
    set_planned_formats(model, {k: f for k, f in formats.items() if not is_experts(slots[k][0])})


def quantizable(model: PreTrainedModel) -> list[Slot]:
    """Return the matrices that are quantized after `quantize`. The model may be empty."""
    slots = frozen_block_matrices(model)
    return [slots[key] for key in planned_formats(model)]


def deferred(module: nn.Module) -> dict[str, Any]:
    """Return the readers of a module's matrices that are not loaded or not quantized yet, by name.

    A reader is a checkpoint's `Source` or an `_Encoder`. The parameter is a `placeholder`.
    """
    return getattr(module, "deferred", {})


def placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return one NaN, or one zero if `dtype` has no NaN, expanded to the shape of `like`."""
    return torch.tensor(torch.nan if dtype.is_floating_point else 0, dtype=dtype).expand(like.shape)


def load_deferred(root: nn.Module) -> None:
    """Read the deferred matrices in `root`, one at a time.

    Those of `defer_quantization` are quantized onto its device. The others go to host memory, in
    fp32 if the checkpoint has them in 4 bits.
    """
    for module, name, weight in weight_slots(root):
        if not (read := deferred(module).pop(name, None)):
            continue
        matrix = read()
        if isinstance(read, _Encoder):
            weight.data, getattr(module, _scales_name(name)).data = matrix.values, matrix.scales
        else:
            values = matrix.decoded() if matrix.format else matrix.values.to(weight.dtype)
            weight.data = transposed_like(module, values).contiguous()


def dequantize(model: PreTrainedModel) -> None:
    """Turn a model that was loaded for `quantize`, but not given to it, into a plain one."""
    load_deferred(model)
    remove_quantization_config(model.config)


def quantize(model: PreTrainedModel, device: torch.device, keep_originals: bool) -> None:
    """Quantize the `quantizable` matrices onto `device`, one at a time, and load the others.

    Those of a 4-bit checkpoint keep their codes. With `keep_originals`, the others can be read
    again unquantized, which takes no memory if they were deferred.
    """
    defer_quantization(model, device, keep_originals)
    load_deferred(model)


def defer_quantization(model: PreTrainedModel, device: torch.device, keep_originals: bool) -> None:
    """Put in the parameters that `quantize` would, and leave the work to `load_deferred`."""
    slots = frozen_block_matrices(model)
    module: Any
    for key, format in planned_formats(model).items():
        module, name = slots[key]
        if (stored := stored_matrix(module, name)).format:
            continue
        codes, scales = empty_codes(format, stored.shape, torch.device("meta"))
        original = None
        if not stored.values.is_meta:
            resident = partial(StoredMatrix, stored.values.detach(), *stored[1:])
            read = deferred(module).get(name, resident)
            vars(module).setdefault("deferred", {})[name] = _Encoder(read, format, device)
            codes, scales = placeholder(codes, codes.dtype), placeholder(scales, scales.dtype)
            original = read if keep_originals and not getattr(read, "format", "") else None
        setattr(module, name, nn.Parameter(codes, requires_grad=False))
        setattr(module, _scales_name(name), nn.Parameter(scales, requires_grad=False))
        vars(module).setdefault("quantized", {})[name] = Quantized(format, stored.shape, original)


@dataclass(frozen=True, eq=False)
class _Encoder:
    """Reads a matrix, and returns it quantized on `device`."""

    read: Reader
    format: str
    device: torch.device

    def __call__(self) -> StoredMatrix:
        values, scales, _, shape = self.read()
        if scales is None:
            codes, scales = (encode_fp8 if self.format == "fp8" else encode_nf4)(
                values, self.device
            )
        else:
            codes, scales = (tensor.to(self.device, copy=True) for tensor in (values, scales))
        return StoredMatrix(codes, scales, self.format, shape)

    def __deepcopy__(self, _: Any) -> "_Encoder":
        return self


def original_bytes(model: nn.Module) -> int:
    """Return the size, in half precision, of the quantized matrices whose originals can be read."""
    matrices = (q for module in model.modules() for q in getattr(module, "quantized", {}).values())
    return sum(2 * math.prod(matrix.shape) for matrix in matrices if matrix.original)


def substitute_weights(part: nn.Module, slots: list[WeightSlot], transform: Transform) -> ExitStack:
    """Replace each slot's weight with its differentiable `transform` whenever `part` runs.

    Closing the returned stack removes the hooks that do so. If a weight is substituted twice, the
    second `transform` gets the result of the first.
    """
    replaced: list[Any] = []

    def substitute(*_: Any) -> None:
        for module, name, _weight in slots:
            replaced.append(current := getattr(module, name))
            module._parameters[name] = transform(module, current)  # type: ignore[assignment]

    def restore(*_: Any) -> None:
        for (module, name, weight), previous in zip(slots, replaced, strict=False):
            if getattr(module, name) is not weight:  # An earlier hook may have restored it.
                module._parameters[name] = previous
        replaced.clear()

    hooks = ExitStack()
    if slots:
        hooks.enter_context(part.register_forward_pre_hook(substitute))
        # Activation checkpointing ends its recomputation early, by raising an exception.
        hooks.enter_context(part.register_forward_hook(restore, always_call=True))
    return hooks
