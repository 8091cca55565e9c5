"""Run the stock model in fp32, whatever its weights are stored in and wherever they are.

A block's linear layers are upcast while it runs. Experts and the lm_head are too large for that, so
they run in slices, each of which the backward pass upcasts again. An embedding upcasts only the
rows that it looks up.
"""

import copy
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from finetune.models.blocks import blocks_of, override_forward
from finetune.models.experts import experts_of, run_as_stored
from finetune.models.hf_compat import expert_matrices, is_experts, is_linear, routers_of
from finetune.models.lora.experts import expert_adapter
from finetune.models.storage import (
    WeightSlot,
    deferred,
    is_look_up,
    look_up,
    read_matrix,
    stored_matrix,
    substitute_weights,
    transposed_like,
)
from finetune.ops.kernels.matmul import fp32_product
from finetune.ops.kernels.quantization import decode_rows

SLICE_BYTES = 2**28  # A slice has this much in fp32 weights, or else it is a single expert.


class Upcaster:
    """Makes a model compute in fp32 on `device`, where its vectors and quantized weights are."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._dtype = torch.float32  # what matrices become, which only `autocast` changes
        self._in_routers: set[nn.Module] = set()
        self.uses_originals = False  # Quantized matrices are read unquantized, where they can be.
        # Reading a layer's experts may merge them, which should not be repeated for each slice.
        self.read_experts = lru_cache(2)(operator.call)

    def apply(self, model: nn.Module) -> ExitStack:
        """Change this one instance, until the returned stack is closed. Dropping it does not."""
        changes, parts = ExitStack(), dict[nn.Module, list[WeightSlot]]()
        block_of = {module: block for block in blocks_of(model) for module in block.modules()}
        lm_head = _hf_model(model).get_output_embeddings()
        self._in_routers = router_modules(model)
        for module in model.modules():
            weights = dict(module.named_parameters(recurse=False))
            unread = deferred(module)
            weights = {n: w for n, w in weights.items() if n in unread or self._needs_upcast(w)}
            if is_experts(module):
                names = expert_matrices(module)
                if any(name in weights or expert_adapter(module, name) for name in names):
                    override_forward(module, partial(self._run_experts, module), changes)
                weights = {name: w for name, w in weights.items() if name not in names}
            elif "weight" in weights and is_look_up(module):
                override_forward(module, partial(look_up, module), changes)
                del weights["weight"]
            elif "weight" in weights and module is lm_head and type(module) is nn.Linear:
                override_forward(module, partial(self._run_lm_head, module), changes)
                del weights["weight"]
            slots = parts.setdefault(block_of.get(module, module), [])
            slots += [(module, name, weight) for name, weight in weights.items()]
        for part, slots in parts.items():
            changes.enter_context(substitute_weights(part, slots, self._upcast))
        return changes

    @contextmanager
    def autocast(self, model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
        """Run the blocks' matmuls in `dtype` inside this context, which is for generation.

        Routers and logits stay fp32. In half precision, the experts run as grouped matmuls.
        """
        with ExitStack() as changes:
            if dtype != torch.float32:
                lm_head = _hf_model(model).get_output_embeddings()
                override_forward(
                    lm_head, partial(self._fp32_logits, lm_head, lm_head.forward), changes
                )
                for router in routers_of(model):
                    override_forward(router, partial(self._in_fp32, router.forward), changes)
                for experts in experts_of(model):
                    override_forward(experts, partial(_run_grouped, experts, dtype), changes)
                changes.enter_context(self._computing_in(dtype))
            yield

    @contextmanager
    def _computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        before, self._dtype, is_half = self._dtype, dtype, dtype != torch.float32
        try:
            # Autocast's cache would hold a second copy of all trained weights.
            with torch.autocast(self.device.type, dtype, enabled=is_half, cache_enabled=False):
                yield
        finally:
            self._dtype = before

    def _in_fp32(self, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kw: Any) -> Any:
        with self._computing_in(torch.float32):
            return forward(hidden.float(), *args, **kw)

    def _fp32_logits(self, lm_head: Any, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        weight = lm_head.weight
        is_plain = type(lm_head) is nn.Linear and lm_head.bias is None
        if not (is_plain and weight.is_cuda and weight.dtype == self._dtype):
            return self._in_fp32(forward, hidden)
        with self._computing_in(torch.float32):
            logits = fp32_product(hidden.flatten(0, -2).to(weight.dtype), weight.T)
        return logits.unflatten(0, hidden.shape[:-1])

    def _needs_upcast(self, weight: Tensor) -> bool:
        return weight.dtype != torch.float32 or weight.device.type != self.device.type

    def _upcast(self, module: Any, weight: Tensor) -> Tensor:
        is_unread = weight.ndim > 1 and "weight" in deferred(module)
        is_autocast = weight.ndim > 1 and is_linear(module) and module not in self._in_routers
        dtype = self._dtype if is_autocast else torch.float32
        if weight.is_floating_point() and not is_unread:
            return weight.to(self.device).to(dtype)
        if weight.ndim == 1:  # MXFP4's scales
            return weight
        matrix = (self._original(module, "weight") or partial(read_matrix, module, "weight"))()
        return transposed_like(module, matrix.decoded(dtype).to(self.device).to(dtype))

    def _original(self, module: nn.Module, name: str) -> Any:
        quantized = getattr(module, "quantized", {}).get(name)
        return quantized.original if quantized and self.uses_originals else None

    def _run_lm_head(self, lm_head: nn.Linear, hidden: Tensor) -> Tensor:
        def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return linear(hidden, weight.to(self.device).float(), bias)

        rows = max(SLICE_BYTES // (4 * lm_head.in_features), 1)
        weights = lm_head.weight.split(rows)
        biases = [None] * len(weights) if lm_head.bias is None else lm_head.bias.split(rows)
        slices = zip(weights, biases, strict=True)
        return torch.cat([_checkpointed(logits, hidden, *tensors) for tensors in slices], -1)

    def _run_experts(self, experts: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Sum the stock forward pass over slices of experts, each on the tokens that chose it."""
        hidden, chosen, routing_weights = _positional(experts, args, kwargs)
        shapes = [stored_matrix(experts, name).shape for name in expert_matrices(experts)]
        num_experts, expert_size = shapes[0][0], sum(math.prod(shape[1:]) for shape in shapes)
        count = max(SLICE_BYTES // (4 * expert_size), 1)
        tensors, output = _sliced_tensors(experts, count), torch.zeros_like(hidden)
        for index, start in enumerate(range(0, num_experts, count)):
            rows = range(start, min(start + count, num_experts))
            tokens, ranks = torch.where((rows.start <= chosen) & (chosen < rows.stop))
            if len(tokens):
                routing = chosen[tokens, ranks, None] - start, routing_weights[tokens, ranks, None]
                run = partial(self._run_slice, experts, rows, list(tensors))
                weights = (slices[index] for slices in tensors.values())
                result = _checkpointed(run, hidden[tokens], *routing, *weights)
                output.index_put_((tokens,), result.to(output.dtype), accumulate=True)
        return output

    def _run_slice(self, experts: Any, rows: range, keys: list[str], *args: Tensor) -> Tensor:
        """Run the experts `rows`. `args` are the stock arguments, and then a tensor for each key.

        The tensors are arguments because FSDP has gathered them only while the block runs.
        """
        tensors = dict(zip(keys, args[3:], strict=True))
        for name in expert_matrices(experts):
            codes, scales = (tensors.pop(f"{name}.{part}", None) for part in ("codes", "scales"))
            if name in tensors:
                matrix = tensors[name].to(self.device).float()
            elif read := self._original(experts, name):
                matrix = self.read_experts(read).values[rows.start : rows.stop]
                matrix = matrix.to(self.device).float()
            else:
                _, _, format, shape = stored_matrix(experts, name)
                assert codes is not None and scales is not None
                matrix = decode_rows(codes, scales, format, shape, torch.float32, rows)
            if f"{name}.A" in tensors:
                matrix = matrix.baddbmm(tensors.pop(f"{name}.B"), tensors.pop(f"{name}.A"))
            tensors[name] = transposed_like(experts, matrix)
        part = copy.copy(experts)
        vars(part).update(tensors, num_experts=len(rows))
        return _stock_forward(experts)(part, *args[:3])


def router_modules(model: nn.Module) -> set[nn.Module]:
    """Return the routers and their parts, whose rounding would change the choice of experts."""
    return {module for router in routers_of(model) for module in router.modules()}


def _hf_model(model: nn.Module) -> PreTrainedModel:
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def _stock_forward(experts: nn.Module) -> Callable[..., Tensor]:
    """Return the family's own loop over the experts, which transformers calls "eager"."""
    return inspect.unwrap(type(experts).forward)


def _positional(experts: nn.Module, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
    """Return the hidden states, the chosen experts and their weights, whatever their names are."""
    return inspect.signature(_stock_forward(experts)).bind(experts, *args, **kwargs).args[1:]


def _run_grouped(experts: nn.Module, dtype: torch.dtype, *args: Tensor, **kwargs: Tensor) -> Tensor:
    hidden, chosen, weights = _positional(experts, args, kwargs)
    return run_as_stored(experts, dtype, hidden, chosen, weights).to(hidden.dtype)


def _sliced_tensors(experts: Any, count: int) -> dict[str, tuple[Tensor, ...]]:
    """Split the unquantized matrices, the biases and the adapters into `count` experts a slice.

    Every slice gets all the codes and scales of a quantized matrix.
    """
    tensors, whole = {}, dict[str, tuple[Tensor, ...]]()
    for name in expert_matrices(experts):
        values, scales, _, shape = read_matrix(experts, name)
        if scales is None:
            tensors[name] = values
        else:
            slices = math.ceil(shape[0] / count)
            whole |= {f"{name}.codes": (values,) * slices, f"{name}.scales": (scales,) * slices}
        if experts.has_bias:
            tensors[f"{name}_bias"] = getattr(experts, f"{name}_bias")
        if adapter := expert_adapter(experts, name):
            tensors[f"{name}.A"], tensors[f"{name}.B"] = adapter
    return {key: tensor.split(count) for key, tensor in tensors.items()} | whole


def _checkpointed(function: Callable[..., Tensor], *args: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


def streamed(model: nn.Module, device: torch.device, upcaster: Upcaster | None = None) -> ExitStack:
    """Return a context in which a model of any size runs on `device` in fp32, without gradients.

    Its vectors and buffers move there for good. Its matrices are copied there as they are needed,
    and deferred ones are read each time.
    """
    # The scales of a deferred matrix are an expanded placeholder, which moving would allocate.
    vectors = [w for w in model.parameters() if w.ndim <= 1 and w.is_contiguous()]
    for tensor in (*vectors, *model.buffers()):
        tensor.data = tensor.data.to(device)
    # Gemma 4 takes a row from the embedding without calling it.
    embedding = _hf_model(model).get_input_embeddings().weight
    stored, embedding.data = embedding.data, embedding.data.to(device)
    changes = (upcaster or Upcaster(device)).apply(model)
    changes.callback(setattr, embedding, "data", stored)
    return changes
