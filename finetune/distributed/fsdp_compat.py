"""The one module that knows FSDP2's private names, as they are in PyTorch 2.11 to 2.13."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from finetune.models.storage import weight_slots
from finetune.utils.device import synchronize

_EXTENSION_METHODS = ("fsdp_pre_all_gather", "fsdp_post_all_gather")


def _groups(units: Iterable[Any]) -> list[Any]:
    return [group for unit in units if (group := unit._get_fsdp_state()._fsdp_param_group)]


def _params(unit: nn.Module) -> list[Any]:
    return [param for group in _groups([unit]) for param in group.fsdp_params]


@contextmanager
def allowing_integers(unit: nn.Module, weights: list[Tensor]) -> Iterator[None]:
    """Let the body shard a unit whose `weights` include quantized codes, which 2.11 refuses.

    FSDP2 sees floats on the meta device, and then gets the real shards as it would a state dict's.
    """
    integers = {weight for weight in weights if not weight.is_floating_point()}
    slots = [slot for slot in weight_slots(unit) if slot[2] in integers]
    for module, name, codes in slots:
        setattr(module, name, nn.Parameter(torch.empty(codes.shape, device="meta"), False))
    yield
    for module, name, codes in slots:
        empty = getattr(module, name)
        mesh, rows = empty.device_mesh, len(empty.to_local())
        start = mesh.get_local_rank() * -(-len(codes) // mesh.size())
        shard = codes.detach()[start : start + rows].clone()
        sharded = DTensor.from_local(
            shard, mesh, empty.placements, shape=codes.shape, stride=codes.stride()
        )
        setattr(module, name, nn.Parameter(sharded, requires_grad=False))
    for param in _params(unit) if slots else ():
        param.reset_sharded_param()


def set_extension(unit: nn.Module, make_extension: Callable[[Tensor], Any] | None) -> None:
    """Give each trained shard an all-gather extension, or remove them. The unit must be idle."""
    for param in _params(unit):
        if not param.sharded_param.requires_grad:
            continue
        shard = param._sharded_local_tensor
        extension = make_extension and make_extension(shard.detach())
        for method in _EXTENSION_METHODS:
            vars(shard).pop(method, None)
            if extension:
                setattr(shard, method, getattr(extension, method))
        param._init_extensions()
        # FSDP2 would reuse these, in the dtype that they had.
        param.all_gather_outputs = []
        vars(param).pop("_unsharded_param", None)


def using(units: Iterable[nn.Module], all_gather: Any, reduce_scatter: Any) -> ExitStack:
    """Have the units call other collectives, until the returned context exits."""
    changes = ExitStack()
    for group in _groups(units):
        replaced = {"_all_gather_comm": all_gather, "_reduce_scatter_comm": reduce_scatter}
        changes.callback(vars(group).update, {name: getattr(group, name) for name in replaced})
        vars(group).update(replaced)
    return changes


def abandon_pass(units: list[Any], device: torch.device) -> None:
    """Free what a failed forward or backward pass had gathered, and leave the units idle."""
    synchronize(device)  # FSDP2's streams may still use the buffers that are freed below.
    states = [unit._get_fsdp_state() for unit in units]
    for holder in (*states, *_groups(units)):
        holder._training_state = type(holder._training_state).IDLE
    for state in states:
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
    for context in {state._comm_ctx for state in states}:
        context.lazy_init(device)
    for group in _groups(units):
        group._all_gather_result = None
        group._post_forward_indices.clear()
        group.reshard()
        for param in group.fsdp_params:
            param.to_sharded()  # A group that failed while it was gathered still counts as sharded.
            if hasattr(param, "_unsharded_param"):
                param._unsharded_param.grad = None
