"""Measure what the blocks of any transformers model save for the backward pass.

A short row runs on the CPU through a copy of the model that has no weights and skips its matmuls.
Uncompiled, a block keeps whatever autograd saves. Compiled, it keeps what its kernels (matmuls,
attention) save, and the kernel outputs from which it recomputes the elementwise operations.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from finetune.models.blocks import blocks_of
from finetune.models.dummy import fill_weights, scan_chunk_sizes, skip_experts, with_short_chunks
from finetune.models.hf_compat import set_attention
from finetune.models.linear_attention import LinearAttention
from finetune.models.load import empty_model
from finetune.models.multimodal import text_backbone
from finetune.ops.linear_attention.fla import CHUNK
from finetune.utils.errors import first_line

log = logging.getLogger(__name__)

# A prime, so that no other dimension equals it, and close to the 64 that some layers pad a row to.
TOKENS = 61
ATTENTION = "finetune_trace"
SDPA = functional.scaled_dot_product_attention
PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")
MATMULS = {functional.linear, functional.conv1d, SDPA, torch.einsum, Tensor.__matmul__}
MATMULS |= {getattr(owner, name) for owner in (torch, Tensor) for name in PRODUCTS}


class TraceSettings(NamedTuple):
    dtype: torch.dtype  # the matmuls'
    seq_len: int
    trained: bool  # whether the model's own weights are
    attention: str | None  # the model's own implementation, or None for one of our backends
    stock: bool = False  # whether linear attention runs transformers' code


class TracedBytes(NamedTuple):
    """Bytes per token. What experts hold beyond their input is left out."""

    saved: float
    largest: float  # the largest single tensor, which the backward pass's gradients are sized by


class Trace(NamedTuple):
    eager: list[TracedBytes]  # one for each block
    compiled: list[TracedBytes]
    outside: float  # the bytes per token that are saved before, between and after the blocks


class Tracer:
    """Traces one architecture, once for each of the settings that it is called with."""

    def __init__(self, architecture: PreTrainedConfig) -> None:
        self._config = with_short_chunks(architecture, TOKENS)
        self._chunk_size = max(scan_chunk_sizes(architecture).values(), default=0)
        self._traces: dict[TraceSettings, Trace | None] = {}

    def __call__(self, settings: TraceSettings) -> Trace | None:
        """Return the model's trace, or None if it cannot run on a CPU."""
        if settings not in self._traces:
            try:
                with torch.random.fork_rng([]), torch.enable_grad():
                    self._traces[settings] = self._trace(settings)
            except Exception as error:  # The model's own code may raise anything.
                if None not in self._traces.values():
                    log.warning(
                        "memory: the estimate assumes blocks like Llama's, as this model's "
                        "cannot be measured without weights (%s)",
                        first_line(error),
                    )
                self._traces[settings] = None
        return self._traces[settings]

    @cached_property
    def _model(self) -> PreTrainedModel:
        model = empty_model(self._config)
        # Unlike an expanded zero, such a view can be changed in place, as Gemma 3n does.
        fill_weights(
            model, lambda _, size: torch.zeros(sum(size) + 1).as_strided(size, [1] * len(size))
        )
        skip_experts(model, lambda hidden: _kernel(hidden.shape, [hidden]))
        return model.train()

    def _trace(self, settings: TraceSettings) -> Trace:
        model, dtype = self._model.requires_grad_(settings.trained), settings.dtype
        backbone, linear_attention = text_backbone(model), LinearAttention(model)
        set_attention(model, settings.attention or ATTENTION)
        positions, blocks = torch.arange(TOKENS)[None], blocks_of(backbone)
        mode = _Recorder(settings, self._chunk_size)
        for block in blocks:
            block._compiled_call_impl = partial(mode.run_block, block)
        if not settings.stock:
            linear_attention.fuse()
            linear_attention.start(positions)
            for layer in linear_attention.layers:
                layer.shared.delta_rule, layer.shared.dtype = _delta_rule, dtype
        try:
            with (
                torch.autocast("cpu", dtype, enabled=dtype != torch.float32),
                saved_tensors_hooks(mode.pack, lambda _: torch.empty(0)),
                mode,
            ):
                backbone(input_ids=positions % 2, position_ids=positions, use_cache=False)
        finally:
            linear_attention.unfuse()
        tapes = [mode.tapes[block] for block in blocks]
        return Trace(
            [tape.eager() for tape in tapes],
            [tape.compiled() for tape in tapes],
            mode.tape.eager().saved,
        )


def _kernel(shape: Sequence[int], saved: list[Tensor], saves_output: bool = False) -> Tensor:
    """Stand for a kernel that keeps `saved` in the matmuls' dtype. `_Recorder` carries it out."""
    return handle_torch_function(_kernel, saved, shape, saved, saves_output)


def _attention(
    _: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any
) -> tuple[Tensor, None]:
    """Stand for our backends, which take GQA's keys and values without repeating them."""
    batch, heads, seq_len, _ = q.shape
    return _kernel((batch, seq_len, heads, v.shape[-1]), [q, k, v], saves_output=True), None


AttentionInterface.register(ATTENTION, _attention)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Stand for fla's kernel, which also saves a row of up to two chunk matrices for each head."""
    return _kernel(v.shape, [q, k, v, g, beta, v.new_zeros(*g.shape, 2 * CHUNK)])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Tape:
    """The activations of one block, by the address of their storage."""

    def __init__(self, span: int) -> None:
        self._span = span  # how many tokens each token is paired with, in a matrix of scores
        self._tensors: dict[int, Tensor] = {}  # This keeps the addresses from being used again.
        self.sources: dict[int, set[int]] = {}  # the kernel outputs that each is computed from
        self.saved_eager: set[int] = set()
        self.saved_compiled: set[int] = set()
        self.casts: dict[tuple[int, torch.Size], int] = {}  # The compiler casts a tensor only once.

    def add(self, tensor: Tensor, sources: set[int] | None = None) -> int:
        """Record an activation, which without `sources` is a kernel's output."""
        address = _address(tensor)
        self._tensors.setdefault(address, tensor)
        self.sources.setdefault(address, sources or {address})
        return address

    def sources_of(self, tensors: Iterable[Tensor]) -> set[int]:
        return set().union(*(self.sources.get(_address(tensor), ()) for tensor in tensors))

    def eager(self) -> TracedBytes:
        return self._measure(self.saved_eager, self._tensors)

    def compiled(self) -> TracedBytes:
        return self._measure(self.saved_compiled, self.saved_compiled.union(*self.sources.values()))

    def _measure(self, saved: Iterable[int], formed: Iterable[int]) -> TracedBytes:
        return TracedBytes(sum(map(self._size, saved)), max(map(self._size, formed), default=0))

    def _size(self, address: int) -> float:
        tensor = self._tensors[address]
        pairs = self._span / TOKENS if tensor.shape.count(TOKENS) > 1 else 1
        return pairs * tensor.untyped_storage().nbytes() / TOKENS


class _Recorder(TorchFunctionMode):
    def __init__(self, settings: TraceSettings, chunk_size: int) -> None:
        super().__init__()
        self._settings, self._chunk_size = settings, chunk_size
        self.tape = self._outside = _Tape(settings.seq_len)
        self.tapes: dict[nn.Module, _Tape] = {}
        self._by_structure: dict[str, tuple[_Tape, Any]] = {}
        self._packed: list[Tensor] = []

    def pack(self, tensor: Tensor) -> None:
        self._packed.append(tensor)

    def run_block(self, block: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run a block on a tape of its own, unless one of the same structure has run."""
        others = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        self._outside.saved_eager |= self._outside.sources.keys() & map(_address, others)
        if (structure := _structure(block)) not in self._by_structure:
            self.tape = _Tape(self._chunk_size or self._settings.seq_len)
            hidden = hidden.detach().requires_grad_().clone()
            self.tape.add(hidden)
            self._by_structure[structure] = self.tape, block._call_impl(hidden, *args, **kwargs)
            self.tape = self._outside
        self.tapes[block], outputs = self._by_structure[structure]
        self._outside.add(tree_leaves(outputs)[0])
        return outputs

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tape = kwargs or {}, self.tape
        operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if func is _kernel:
            return self._run_kernel(*args)
        if func in MATMULS:
            to_meta = partial(torch.empty_like, device="meta", dtype=torch.float32)
            meta_args, meta_kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
            shape = func(*meta_args, **meta_kwargs).shape
            return self._run_kernel(shape, operands, saves_output=func is SDPA)
        self._packed, sources = [], tape.sources_of(operands)
        result = func(*args, **kwargs)
        constants = {_address(t) for t in operands} - tape.sources.keys()
        if sources or func is functional.embedding:
            for tensor in (*self._packed, *tree_leaves(result)):
                if isinstance(tensor, Tensor) and _address(tensor) not in constants:
                    tape.add(tensor, sources)
            tape.saved_eager |= tape.sources.keys() & map(_address, self._packed)
            tape.saved_compiled |= tape.sources_of(self._packed)
        return result

    def _run_kernel(
        self, shape: Sequence[int], operands: list[Tensor], saves_output: bool
    ) -> Tensor:
        tape = self.tape
        dtype = self._settings.dtype if torch.is_autocast_enabled("cpu") else torch.float32
        # In a block, a frozen linear layer saves its input too, for its adapter.
        needs_grad = tape is not self._outside or any(t.requires_grad for t in operands)
        output = torch.zeros(shape, dtype=dtype, requires_grad=needs_grad).clone()
        tape.add(output)
        for tensor in (*operands, *[output] * saves_output) if needs_grad else ():
            if _address(tensor) in tape.sources:
                address = tape.add(tensor.to(dtype), tape.sources_of([tensor]))
                tape.saved_eager.add(address)
                tape.saved_compiled.add(
                    tape.casts.setdefault((_address(tensor), tensor.shape), address)
                )
        return output


def _structure(block: nn.Module) -> str:
    """Describe a block's modules, weights and switches, which decide what it saves."""
    switches = [
        {k: v for k, v in vars(m).items() if isinstance(v, bool | str)} for m in block.modules()
    ]
    return f"{block} {[weight.shape for weight in block.parameters()]} {switches}"
