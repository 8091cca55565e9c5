"""Where the weights are. This class is one process with all of them; its subclasses are several."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from finetune.distributed.agreement import require_same_tensors
from finetune.distributed.group import Group
from finetune.models import Family


def local(tensor: Tensor) -> Tensor:
    """What this process holds of `tensor`. It shares the memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def aliases(model: nn.Module) -> dict[int, nn.Parameter]:
    """By each weight's id, another that shares its memory but not its gradient."""
    return {id(w): nn.Parameter(w.detach(), w.requires_grad) for w in model.parameters()}


class Placement:
    name: ClassVar[str] = "single"
    sharded: ClassVar[bool] = False
    # Whether work that ran out of memory can be tried again. Others would be left waiting for it.
    can_retry: ClassVar[bool] = True

    def __init__(self, group: Group) -> None:
        self.group = group
        self.device = group.device

    def place(self, model: Family) -> None:
        """From the main process's model, and from those without weights that the others have."""
        require_same_tensors(model, self.group)
        self._receive(model.parameters(), model.buffers())

    def lend(self, model: nn.Module, copy: nn.Module) -> None:
        """Have `copy`, which was made before `place`, use the memory of the model's weights."""
        lent = aliases(model)
        for path, module in copy.named_modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                weight = getattr(model.get_submodule(path), name)
                module.register_parameter(name, lent[id(weight)])
        placed = dict(model.named_buffers(remove_duplicate=False))
        for name, buffer in copy.named_buffers():
            buffer.data = placed[name].clone()

    def wrap(self, model: Family) -> nn.Module:
        """What to call in training. Its gradients are the mean of all processes'."""
        return model

    def accumulating(self, wrapped: nn.Module, last: bool) -> AbstractContextManager[Any]:
        """Around the forward and backward pass of a step's micro-batch."""
        return nullcontext()

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the processes, in place."""
        if self.group.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def whole(self, sums: Tensor) -> Tensor:
        """From sums over what this process holds to those over the model, the same in all."""
        return self.sum(sums) if self.sharded else self.sum(sums) / self.group.size

    def combine(self, gradients: Iterable[Tensor]) -> None:
        """Make each process's gradients of a lent copy the sum of all processes'."""
        for gradient in gradients:
            self.sum(gradient)

    def collect(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors, whole in the main process."""
        return {name: tensor.detach() for name, tensor in state.items()}

    @torch.no_grad()
    def _receive(self, weights: Iterable[nn.Parameter], buffers: Iterable[Tensor]) -> None:
        for tensor in (*weights, *buffers):
            if tensor.is_meta:  # swapped, so that tied weights stay one object
                room = nn.Parameter(
                    torch.empty_like(tensor, device=self.device), tensor.requires_grad
                )
                torch.utils.swap_tensors(tensor, room)
            tensor.data = tensor.data.to(self.device).contiguous()
            if self.group.size > 1:
                dist.broadcast(tensor.data, 0)
