"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from finetune.models.storage import blocks_of


def set_checkpointing(model: nn.Module, blocks: int, offload: bool = False) -> None:
    """The first `blocks` run again: by then, the later ones have freed their activations.

    With `offload`, their inputs wait in host memory.
    """
    block: Any
    for index, block in enumerate(blocks_of(model)):
        block.gradient_checkpointing = index < blocks
        block._gradient_checkpointing_func = _offloaded if offload else _recomputed


def checkpointed_blocks(model: nn.Module) -> int:
    return sum(bool(block.gradient_checkpointing) for block in blocks_of(model))


def _recomputed(run: Callable[..., Any], *inputs: Any) -> Any:
    return checkpoint(run, *inputs, use_reentrant=False)


def _offloaded(run: Callable[..., Any], *inputs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host):
        return _recomputed(run, *inputs)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device | None]:
    if not tensor.requires_grad:  # a mask or a table, which all blocks share
        return tensor, None
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return copy.copy_(tensor.detach(), non_blocking=True), tensor.device


def _from_host(kept: tuple[Tensor, torch.device | None]) -> Tensor:
    tensor, device = kept
    return tensor.to(device, non_blocking=True) if device else tensor
