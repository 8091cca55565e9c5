"""Find a model's transformer blocks, and apply activation checkpointing to them."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from finetune.models.hf_compat import is_hf_block
from finetune.models.multimodal import text_modules


class Block(nn.Module):
    """The base class of our own transformer blocks."""


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the text model's blocks. Those of a vision or audio tower are left out."""
    owner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    modules = text_modules(owner).values() if owner else model.modules()
    blocks = [m for m in modules if isinstance(m, Block) or is_hf_block(m)]
    if blocks or not owner:
        return blocks
    # The oldest families have no common base class for their blocks.
    num_layers = getattr(owner.config.get_text_config(), "num_hidden_layers", None)
    return list(next((m for m in modules if type(m) is nn.ModuleList and len(m) == num_layers), ()))


def replace_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    """Make `function` the forward method of this one module.

    The compiler guards a bound method by its function, so blocks can still share a graph. It would
    guard a `partial` by its identity, and compile every block on its own.
    """
    module.forward = MethodType(function, module)


def set_checkpointing(model: nn.Module, count: int, offload: bool = False) -> None:
    """Checkpoint the first `count` blocks. With `offload`, their inputs wait in host memory.

    The first blocks are chosen because the later ones have freed their activations by the time
    that these are recomputed. Compiling a block undoes this, so compile first.
    """
    for index, block in enumerate(blocks_of(model)):
        call = block._compiled_call_impl
        compiled = call.compiled if isinstance(call, _CheckpointedCall) else call
        checkpointed = _CheckpointedCall(block, compiled, offload)
        block._compiled_call_impl = checkpointed if index < count else compiled


def is_checkpointed(block: nn.Module) -> bool:
    return isinstance(block._compiled_call_impl, _CheckpointedCall)


class _CheckpointedCall:
    """Runs a block under `checkpoint`. Like a compiled call, it lives in `_compiled_call_impl`.

    The block's hooks must run again when it is recomputed, and the checkpoint must stay outside a
    compiled graph. transformers' own checkpointing does neither in version 5.27, where it
    wraps `forward` alone. A block may have an `after_recomputing` function, which is then called.
    """

    def __init__(self, block: nn.Module, compiled: Callable[..., Any] | None, offload: bool):
        self.block = weakref.proxy(block)  # A cycle would delay freeing the weights.
        self.compiled = compiled
        self.offload = offload

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = partial(self.compiled or self.block._call_impl, **kwargs)
        if not torch.is_grad_enabled():
            return call(*args)
        with saved_tensors_hooks(_to_host, _from_host) if self.offload else nullcontext():
            return checkpoint(call, *args, use_reentrant=False, context_fn=self._contexts)

    def _contexts(self) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """Return the contexts of the forward pass and of its recomputation."""
        recomputing = ExitStack()
        if callback := getattr(self.block, "after_recomputing", None):
            recomputing.callback(callback)
        return nullcontext(), recomputing


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device | None]:
    if not tensor.requires_grad:  # All blocks share the attention mask and the RoPE tables.
        return tensor, None
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return copy.copy_(tensor.detach(), non_blocking=True), tensor.device


def _from_host(saved: tuple[Tensor, torch.device | None]) -> Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True) if device else tensor
