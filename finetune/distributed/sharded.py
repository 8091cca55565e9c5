"""FSDP2: each process has some rows of every weight, and gathers a block when it runs.

Weights are gathered in fp32, so a block computes just what it would on one GPU.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

from finetune.distributed.agreement import require_same_tensors
from finetune.distributed.group import require_backend
from finetune.distributed.strategy import Placement
from finetune.models import Family
from finetune.models.present import while_running
from finetune.models.storage import blocks_of, owned_weights
from finetune.utils.errors import InputError


class Sharded(Placement):
    name = "fsdp"
    sharded = True
    can_retry = False

    def place(self, model: Family) -> None:
        require_same_tensors(model, self.group)
        require_backend(self.device)
        mesh = init_device_mesh(self.device.type, (self.group.size,))
        for part in (*_require_blocks(model), model):
            whole = [weight for weight in part.parameters() if not isinstance(weight, DTensor)]
            self._receive(whole, part.buffers())
            fully_shard(part, mesh=mesh, reshard_after_forward=True)

    def lend(self, model: nn.Module, copy: nn.Module) -> None:
        """The copy gathers its weights by itself, so that it checks FSDP's exchange too."""
        super().lend(model, copy)
        taken: set[nn.Module] = set()
        for part in (*blocks_of(copy), copy):
            while_running(part, (p for p in owned_weights(part) if p[0] not in taken), _gathered)
            taken.update(part.modules())

    def combine(self, gradients: Iterable[Tensor]) -> None:
        """The backward pass has done so."""

    @torch.no_grad()
    def collect(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        on_host: dict[int, Tensor] = {}  # tied weights stay one tensor
        for key, tensor in {id(tensor): tensor for tensor in state.values()}.items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            on_host[key] = whole.detach().to("cpu" if self.group.is_main else "meta")
        return {name: on_host[id(tensor)] for name, tensor in state.items()}


def _require_blocks(model: Family) -> list[nn.Module]:
    if not (blocks := blocks_of(model)):
        raise InputError(
            f"distributed.strategy: fsdp finds no blocks to shard in a "
            f"{model.model.config.model_type} model. Use ddp."
        )
    return blocks


def _gathered(_: nn.Module, shard: Any) -> Tensor:
    return shard.full_tensor(grad_placements=[Partial()])
