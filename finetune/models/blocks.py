"""Find a model's transformer blocks, and apply activation checkpointing to them."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from finetune.models.hf_compat import is_hf_block
from finetune.models.multimodal import text_modules
from finetune.models.offload import ActivationOffloader

# This is dynamo's recompile limit. Each kind of block needs a graph for training, one for
# evaluation and one for the parity check, and Gemma 4 has six kinds.
MAX_GRAPHS = 64


@dataclass(frozen=True)
class Checkpointing:
    offloader: ActivationOffloader | None  # keeps the blocks' inputs in host memory
    tiles: int  # A dense fused block runs its MLP on this many parts of the micro-batch in turn.


class Block(nn.Module):
    """The base class of our own transformer blocks."""

    checkpoints_itself = False  # If True, `forward` takes a `Checkpointing` as `checkpointing`.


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


def override_forward(module: nn.Module, forward: Callable[..., Any], changes: ExitStack) -> None:
    """Have this one module call `forward`, which gets no `self`, until `changes` is closed."""
    attributes = vars(module)
    if "forward" in attributes:
        changes.callback(attributes.update, forward=attributes["forward"])
    else:
        changes.callback(attributes.pop, "forward")
    attributes["forward"] = forward


def set_checkpointing(
    model: nn.Module, count: int, offloader: ActivationOffloader | None = None, tiles: int = 1
) -> None:
    """Checkpoint the first `count` blocks. `Checkpointing` explains the other arguments.

    The first blocks are chosen because the later ones have freed their activations by the time
    that these are recomputed. Compiling a block undoes this, so compile first.
    """
    for index, block in enumerate(blocks_of(model)):
        call = block._compiled_call_impl
        compiled = call.compiled if isinstance(call, _CheckpointedCall) else call
        checkpointed = _CheckpointedCall(block, compiled, Checkpointing(offloader, tiles))
        block._compiled_call_impl = checkpointed if index < count else compiled


def checkpointing_of(block: nn.Module) -> Checkpointing | None:
    call = block._compiled_call_impl
    return call.how if isinstance(call, _CheckpointedCall) else None


def is_checkpointed(block: nn.Module) -> bool:
    return checkpointing_of(block) is not None


class _CheckpointedCall:
    """Runs a block under `checkpoint`. Like a compiled call, it lives in `_compiled_call_impl`.

    The block's hooks must run again when it is recomputed, and the checkpoint must stay outside a
    compiled graph. transformers' own checkpointing does neither in version 5.27, where it
    wraps `forward` alone. A block may have an `after_recomputing` function, which is then called.
    """

    def __init__(self, block: nn.Module, compiled: Callable[..., Any] | None, how: Checkpointing):
        self.block = weakref.proxy(block)  # A cycle would delay freeing the weights.
        self.compiled = compiled
        self.how = how

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.block, Block) and self.block.checkpoints_itself:
            return self.block._call_impl(*args, checkpointing=self.how)
        call = partial(self.compiled or self.block._call_impl, **kwargs)
        if not torch.is_grad_enabled():
            return call(*args)
        with self.how.offloader.saving() if self.how.offloader else nullcontext():
            return checkpoint(call, *args, use_reentrant=False, context_fn=self._contexts)

    def _contexts(self) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """Return the contexts of the forward pass and of its recomputation."""
        recomputing = ExitStack()
        if callback := getattr(self.block, "after_recomputing", None):
            recomputing.callback(callback)
        return nullcontext(), recomputing
