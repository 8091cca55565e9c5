"""Read a safetensors checkpoint a matrix at a time, with transformers' conversion of its keys.

This is the only module that knows how 4-bit weights are laid out in files, and the only one that
uses transformers' `core_model_loading`.
"""

import copy
import json
import logging
import math
import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import core_model_loading as hf_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from finetune.models.hf_compat import Conv1D, is_experts
from finetune.models.storage import frozen_block_matrices, placeholder, transposed_like
from finetune.ops.kernels.quantization import BLOCK_SIZES, StoredMatrix
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

_BNB_STATE = ".quant_state.bitsandbytes__"  # The format's name follows.
_BNB_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_MXFP4_NAN = 255


class Entry(NamedTuple):
    """A tensor of the checkpoint. One in 4 bits is stored as several."""

    key: str  # the key that it would have unquantized
    format: str  # "" if it is not quantized
    shape: list[int]
    parts: list[str]  # the keys that it is stored under


class Files:
    """Open safetensors files. They stay readable even if they are deleted during the run."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.file_of: dict[str, str] = {}
        self.entries: dict[str, Entry] = {}
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    self.file_of[key] = f"/dev/fd/{descriptor}"
                    self.entries[key] = Entry(key, "", file.get_slice(key).get_shape(), [key])
        for entry in list(self._four_bit_entries()):
            for part in entry.parts:
                del self.entries[part]
            self.entries[entry.key] = entry

    def _four_bit_entries(self) -> Iterator[Entry]:
        for state, packed in self._map(k for k in self.entries if _BNB_STATE in k).items():
            key, format = state.split(_BNB_STATE)
            parts = [key, state, *(key + part for part in _BNB_PARTS if key + part in self.entries)]
            yield Entry(key, format, _json_in(packed)["shape"], parts)
        for blocks, entry in self.entries.items():
            key = blocks.removesuffix("_blocks")
            if key != blocks and f"{key}_scales" in self.entries:
                shape = [*entry.shape[:-2], BLOCK_SIZES["mxfp4"] * entry.shape[-2]]
                yield Entry(key, "mxfp4", shape, [blocks, f"{key}_scales"])

    def read(self, entries: list[Entry]) -> list[StoredMatrix]:
        """Return the entries, in the layout that the files have them in."""
        tensors = self._map(part for entry in entries for part in entry.parts)
        return [_unpack(entry, tensors) for entry in entries]

    def _map(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Map the files anew, so that what is read leaves the process's memory with its tensors."""
        keys_in, tensors = defaultdict(list), dict[str, Tensor]()
        for key in keys:
            keys_in[self.file_of[key]].append(key)
        for path, its_keys in keys_in.items():
            with safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in its_keys}
        return tensors


def _json_in(packed: Tensor) -> dict[str, Any]:
    return json.loads(packed.numpy().tobytes())


def _unpack(entry: Entry, tensors: dict[str, Tensor]) -> StoredMatrix:
    key, format, shape, parts = entry
    if not format:
        return StoredMatrix(tensors[key], None, "", shape)
    codes, scales = tensors[parts[0]].flatten().view(torch.uint8)[:, None], tensors[parts[1]]
    block, count = BLOCK_SIZES[format], math.prod(shape)
    if format != "mxfp4":
        state, scales = _json_in(scales), tensors[f"{key}.absmax"]
        if "nested_offset" in state:  # The scales are quantized too, in 8 bits.
            outer = tensors[f"{key}.nested_absmax"].repeat_interleave(state["nested_blocksize"])
            scales = tensors[f"{key}.nested_quant_map"][scales.int()] * outer[: len(scales)]
            scales += state["nested_offset"]
        if state["blocksize"] % block:
            raise ValueError(f"{key} has blocks of {state['blocksize']}, and needs {block} or more")
        repeats = state["blocksize"] // block
        scales = scales.float().repeat_interleave(repeats)[: -(-count // block)]
    if (len(codes), scales.numel()) != (-(-count // 2), -(-count // block)):
        raise ValueError(f"the codes and scales of {key} do not fit its shape, {shape}")
    return StoredMatrix(codes, scales.flatten(), format, shape)


def _dequantized(matrix: StoredMatrix, module: nn.Module | None) -> Tensor:
    """Return an entry as the unquantized checkpoint would have it."""
    is_transposed = matrix.format == "mxfp4" or (matrix.format and isinstance(module, Conv1D))
    return matrix.decoded().mT.contiguous() if is_transposed else matrix.decoded()


@dataclass(eq=False)
class Source:
    """The entries that make up one parameter. Calling it reads the parameter."""

    files: Files
    model: PreTrainedModel  # an empty model, whose shapes some conversions look at
    name: str
    dtype: torch.dtype
    converter: Any  # transformers' WeightConverter, or None for an entry that is only renamed
    entries: list[Entry]
    patterns: list[str | None]  # the converter's pattern that each entry matched

    @property
    def format(self) -> str:
        return self.entries[0].format

    @property
    def module(self) -> nn.Module:
        return self.model.get_submodule(self.name.rpartition(".")[0])

    def __call__(self) -> StoredMatrix:
        parts, shape = self.files.read(self.entries), self._shape()
        if not self.format:
            values = self._convert([part.values.to(self.dtype) for part in parts])
            return StoredMatrix(transposed_like(self.module, values), None, "", shape)
        if not self.converter:
            return parts[0]
        # As a row for each block, codes and scales are stacked just as the weights would be.
        scales = [part.scales[:, None] for part in parts if part.scales is not None]
        codes = [part.values.view(len(rows), -1) for part, rows in zip(parts, scales, strict=True)]
        merged = self._convert(codes).view(-1, 1), self._convert(scales).view(-1)
        return StoredMatrix(*merged, self.format, shape)

    def __deepcopy__(self, _: Any) -> "Source":
        return self

    def is_finite(self) -> bool:
        for values, scales, format, _ in self.files.read(self.entries):
            extremes = torch.stack(torch.aminmax(values if scales is None else scales))
            is_nan = format == "mxfp4" and extremes[1] == _MXFP4_NAN
            if is_nan or not extremes.isfinite().all():
                return False
        return True

    def can_be_deferred(self) -> bool:
        """Return False if the conversion has several results, or would have to look into codes."""
        if self.converter and len(self.converter.target_patterns) > 1:
            return False
        if not any(entry.format for entry in self.entries):
            return True
        if is_experts(self.module) and self.module.is_transposed != (self.format == "mxfp4"):
            return False
        operations = self.converter.operations if self.converter else ()
        return all(entry.format == self.format for entry in self.entries) and all(
            isinstance(operation, hf_loading.MergeModulelist | hf_loading.Concatenate)
            and entry.shape[-1] == self._shape()[-1]
            and not math.prod(entry.shape) % BLOCK_SIZES[self.format]
            for operation in operations
            for entry in self.entries
        )

    def require_shape(self) -> None:
        found = self._convert([torch.empty(entry.shape, device="meta") for entry in self.entries])
        shape = list((found if self.format else transposed_like(self.module, found)).shape)
        if shape != self._shape():
            raise ValueError(f"{self.name} is {shape}, and config.json implies {self._shape()}")

    def _shape(self) -> list[int]:
        return list(transposed_like(self.module, self.model.get_parameter(self.name)).shape)

    def _convert(self, tensors: list[Tensor]) -> Tensor:
        if not self.converter:
            return tensors[0]
        converter = copy.deepcopy(self.converter)
        for entry, pattern, tensor in zip(self.entries, self.patterns, tensors, strict=True):
            converter.add_tensor(self.name, entry.key, pattern, tensor.detach)
        [result] = converter.convert(self.name, self.model, self.model.config).values()
        return result[0] if isinstance(result, list) else result


class Checkpoint:
    """Matches a checkpoint's entries to the parameters of `model`, which is empty."""

    def __init__(self, paths: list[str], model: PreTrainedModel, dtype: torch.dtype) -> None:
        self.files, self.model, self.dtype = Files(paths), model, dtype
        self.conversions = get_model_conversion_mapping(model)
        self._state = model.state_dict(keep_vars=True)
        self.sources: dict[str, Source] = {}
        for key in sorted(self.files.entries, key=hf_loading.dot_natural_key):
            name, converter, pattern = self._match(key)
            new = Source(self.files, model, name, dtype, converter, [], [])
            source = self.sources.setdefault(name, new)
            source.entries.append(self.files.entries[key])
            source.patterns.append(pattern)

    def _match(self, key: str) -> tuple[str, Any, str | None]:
        """Return the parameter that `key` is for, any converter, and its matching pattern."""
        renamings = [c for c in self.conversions if isinstance(c, hf_loading.WeightRenaming)]
        converters = [c for c in self.conversions if isinstance(c, hf_loading.WeightConverter)]
        prefix = self.model.base_model_prefix
        name, pattern = hf_loading.rename_source_key(
            key, renamings, converters, prefix, self._state
        )
        if name not in self._state and key in self._state:
            return key, None, None
        return name, next((c for c in converters if pattern in c.source_patterns), None), pattern

    def is_quantized(self, name: str) -> bool:
        return name in self.sources and any(entry.format for entry in self.sources[name].entries)

    def deferrable(self) -> dict[str, Source]:
        """Return the sources of the frozen matrices of the blocks that can be read one by one."""
        holders, found = Counter(map(id, self._state.values())), {}
        for name in frozen_block_matrices(self.model).keys() & self.sources.keys():
            # transformers would convert the placeholder, unless it goes by the shape.
            operations = getattr(self._match(name)[1], "operations", ())
            is_left_alone = all(getattr(op, "check_dims", False) for op in operations)
            is_tied = holders[id(self._state[name])] > 1
            if is_left_alone and not is_tied and self.sources[name].can_be_deferred():
                found[name] = self.sources[name]
        return dict(sorted(found.items()))

    def load(self, deferred: dict[str, Source]) -> tuple[PreTrainedModel, dict[str, Any]]:
        """Return the model, without the values of `deferred`, and transformers' loading report."""
        others = [source for name, source in self.sources.items() if name not in deferred]
        if unpacked := [s.name for s in others if self.is_quantized(s.name)]:
            log.info("model.name: %s cannot stay in 4 bits", join_names(unpacked, 3))
        entries = [(source, entry) for source in others for entry in source.entries]
        matrices, modules = (
            self.files.read([e for _, e in entries]),
            dict(self.model.named_modules()),
        )
        state = {
            entry.key: _dequantized(matrix, modules.get(source.name.rpartition(".")[0]))
            for (source, entry), matrix in zip(entries, matrices, strict=True)
        }
        for name, source in deferred.items():
            source.require_shape()
            state[name] = placeholder(self._state[name], self.dtype)
        model, report = type(self.model).from_pretrained(
            None,
            config=self.model.config,
            state_dict=dict(state),
            dtype=self.dtype,
            attn_implementation="eager",
            use_kernels=False,
            output_loading_info=True,
        )
        for name, source in deferred.items():
            path, _, attribute = name.rpartition(".")
            model.get_parameter(name).data = state[name]
            readers = vars(model.get_submodule(path)).setdefault("deferred", {})
            readers[attribute] = source
        # `save_pretrained` reverses these, to write the checkpoint's own keys.
        model._weight_conversions = [c for c in self.conversions if c.was_used()]
        return model, report
