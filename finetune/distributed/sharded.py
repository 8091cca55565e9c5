"""FSDP2: each process has some rows of every weight, and gathers a block when it runs.

Weights are gathered in fp32, so a block computes just what it would on one GPU.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

from finetune.distributed.group import require_backend
from finetune.distributed.placement import STATE_BYTES, Placement
from finetune.errors import InputError
from finetune.model import Family
from finetune.model.family import blocks_of

# fp32 copies of a gathered part at the peak: itself, its gradient, and each one's message.
COPIES_IN_FLIGHT = 4


class Sharded(Placement):
    name = "fsdp"
    sharded = True
    can_retry = False

    def weight_bytes(self, model: Family) -> int:
        blocks = [sum(w.numel() for w in block.parameters()) for block in blocks_of(model)]
        weights = model.model.num_parameters()
        gathered = weights - sum(blocks) + max(blocks, default=0)
        return STATE_BYTES * weights // self.group.size + 4 * COPIES_IN_FLIGHT * gathered

    @contextmanager
    def visiting(self, model: Family) -> Iterator[None]:
        """A block's matrices are on the device only while it runs, so changes to them are lost."""
        with ExitStack() as hooks:
            hosted = set()
            for block in _require_blocks(model):
                matrices = [(w, w.data) for w in block.parameters() if w.ndim > 1]
                hosted |= {id(weight) for weight, _ in matrices}

                def fetch(*_: Any, matrices: list[Any] = matrices) -> None:
                    for weight, on_host in matrices:
                        weight.data = on_host.to(self.device)

                def drop(*_: Any, matrices: list[Any] = matrices) -> None:
                    for weight, on_host in matrices:
                        weight.data = on_host

                hooks.enter_context(block.register_forward_pre_hook(fetch))
                hooks.enter_context(block.register_forward_hook(drop))
            for tensor in (*model.parameters(), *model.buffers()):
                if id(tensor) not in hosted:
                    tensor.data = tensor.data.to(self.device)
            yield

    def place(self, model: Family) -> None:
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
            modules = [module for module in part.modules() if module not in taken]
            _gather_while_running(part, modules)
            taken.update(modules)

    def combine(self, gradients: Iterable[Tensor]) -> None:
        """The backward pass has done so."""

    @torch.no_grad()
    def collect(self, model: nn.Module) -> dict[str, Tensor]:
        state = model.state_dict(keep_vars=True)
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


def _gather_while_running(part: nn.Module, modules: list[nn.Module]) -> None:
    shards = [
        (module, name, cast(DTensor, shard))
        for module in modules
        for name, shard in module.named_parameters(recurse=False)
    ]

    def gather(*_: Any) -> None:
        for module, name, shard in shards:
            whole = shard.full_tensor(grad_placements=[Partial()])
            module._parameters[name] = cast(nn.Parameter, whole)

    def release(*_: Any) -> None:
        for module, name, shard in shards:
            module._parameters[name] = cast(nn.Parameter, shard)

    part.register_forward_pre_hook(gather)
    part.register_forward_hook(release, always_call=True)  # a recomputation ends early
