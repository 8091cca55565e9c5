"""Where the weights are. This class is one process with all of them; its subclasses are several.

FSDP2: each process has some rows of every weight, and gathers a block when it runs.

Weights are gathered in fp32, so a block computes just what it would on one GPU.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

from finetune.distributed.group import Group, ensure_process_group
from finetune.models import CausalLM
from finetune.models.blocks import blocks_of
from finetune.models.storage import owned_weights, substitute_weights
from finetune.utils.errors import InputError, RunError


def local(tensor: Tensor) -> Tensor:
    """What this process holds of `tensor`. It shares the memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def aliases(model: nn.Module) -> dict[int, nn.Parameter]:
    """By each weight's id, another that shares its memory but not its gradient."""
    return {id(w): nn.Parameter(w.detach(), w.requires_grad) for w in model.parameters()}


class ParallelStrategy:
    name: ClassVar[str] = "single"
    sharded: ClassVar[bool] = False
    # Whether work that ran out of memory can be tried again. Others would be left waiting for it.
    can_retry: ClassVar[bool] = True

    def __init__(self, group: Group) -> None:
        self.group = group
        self.device = group.device

    def place(self, model: CausalLM) -> None:
        """From the main process's model, and from those without weights that the others have."""
        require_same_tensors(model, self.group)
        self._receive(model.parameters(), model.buffers())

    def share_weights(self, model: nn.Module, copy: nn.Module) -> None:
        """Have `copy`, which was made before `place`, use the memory of the model's weights."""
        lent = aliases(model)
        for path, module in copy.named_modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                weight = getattr(model.get_submodule(path), name)
                module.register_parameter(name, lent[id(weight)])
        placed = dict(model.named_buffers(remove_duplicate=False))
        for name, buffer in copy.named_buffers():
            buffer.data = placed[name].clone()

    def wrap(self, model: CausalLM) -> nn.Module:
        """What to call in training. Its gradients are the mean of all processes'."""
        return model

    def accumulating(self, wrapped: nn.Module, last: bool) -> AbstractContextManager[Any]:
        """Around the forward and backward pass of a step's micro-batch."""
        return nullcontext()

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Over the processes, in place."""
        if self.group.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_over_shards(self, sums: Tensor) -> Tensor:
        """From sums over what this process holds to those over the model, the same in all."""
        return (
            self.all_reduce_sum(sums)
            if self.sharded
            else self.all_reduce_sum(sums) / self.group.world_size
        )

    def reduce_gradients(self, gradients: Iterable[Tensor]) -> None:
        """Make each process's gradients of a lent copy the sum of all processes'."""
        for gradient in gradients:
            self.all_reduce_sum(gradient)

    def gather_state_dict(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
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
            if self.group.world_size > 1:
                dist.broadcast(tensor.data, 0)


class DDPStrategy(ParallelStrategy):
    name = "ddp"
    can_retry = False

    def wrap(self, model: CausalLM) -> nn.Module:
        ensure_process_group(self.device)
        return DistributedDataParallel(
            model,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=not model.fused,  # such as an expert that got no token
        )

    @contextmanager
    def accumulating(self, wrapped: Any, last: bool) -> Iterator[None]:
        # The compiler would split each block at the buckets' borders. A block is small enough.
        with (
            torch._dynamo.config.patch(optimize_ddp=False),
            nullcontext() if last else wrapped.no_sync(),
        ):
            yield


class FSDPStrategy(ParallelStrategy):
    name = "fsdp"
    sharded = True
    can_retry = False

    def place(self, model: CausalLM) -> None:
        require_same_tensors(model, self.group)
        ensure_process_group(self.device)
        mesh = init_device_mesh(self.device.type, (self.group.world_size,))
        for part in (*_require_blocks(model), model):
            whole = [weight for weight in part.parameters() if not isinstance(weight, DTensor)]
            self._receive(whole, part.buffers())
            fully_shard(part, mesh=mesh, reshard_after_forward=True)

    def share_weights(self, model: nn.Module, copy: nn.Module) -> None:
        """The copy gathers its weights by itself, so that it checks FSDP's exchange too."""
        super().share_weights(model, copy)
        taken: set[nn.Module] = set()
        for part in (*blocks_of(copy), copy):
            substitute_weights(
                part, (p for p in owned_weights(part) if p[0] not in taken), _gathered
            )
            taken.update(part.modules())

    def reduce_gradients(self, gradients: Iterable[Tensor]) -> None:
        """The backward pass has done so."""

    @torch.no_grad()
    def gather_state_dict(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        on_host: dict[int, Tensor] = {}  # tied weights stay one tensor
        for key, tensor in {id(tensor): tensor for tensor in state.values()}.items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            on_host[key] = whole.detach().to("cpu" if self.group.is_main else "meta")
        return {name: on_host[id(tensor)] for name, tensor in state.items()}


def _require_blocks(model: CausalLM) -> list[nn.Module]:
    if not (blocks := blocks_of(model)):
        raise InputError(
            f"distributed.strategy: fsdp finds no blocks to shard in a "
            f"{model.model.config.model_type} model. Use ddp."
        )
    return blocks


def _gathered(_: nn.Module, shard: Any) -> Tensor:
    return shard.full_tensor(grad_placements=[Partial()])


class _Spec(NamedTuple):
    kind: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"the {self.kind} {self.name} ({self.dtype}, shape {list(self.shape)})"


def require_same_tensors(model: nn.Module, group: Group) -> None:
    """Raise on every rank unless all have the same weights and buffers, in the same order."""
    if group.world_size == 1:
        return
    _match_half_buffers(model, group)
    main, *others = group.all_gather(_specs(model))
    for rank, specs in enumerate(others, 1):
        for expected, found in zip_longest(main, specs, fillvalue="nothing"):
            if found != expected:
                raise RunError(
                    f"the processes have built different models: process {rank} has {found} where "
                    f"process 0 has {expected}. Give every machine the same config, model files "
                    "and package versions."
                ).shared()


def _match_half_buffers(model: nn.Module, group: Group) -> None:
    """Give a buffer the half-precision dtype that it has on the main rank.

    Only that rank loads the checkpoint, in whose dtype some buffers are then made, such as Gemma's
    embedding scale. The other ranks build the model in fp32.
    """
    buffers = dict(model.named_buffers())
    for name, dtype in group.all_gather({name: b.dtype for name, b in buffers.items()})[0].items():
        is_half = dtype in (torch.float16, torch.bfloat16)
        if is_half and name in buffers and buffers[name].dtype == torch.float32:
            buffers[name].data = buffers[name].data.to(dtype)


def _specs(model: nn.Module) -> list[_Spec]:
    weights = [
        _Spec("trained weight" if w.requires_grad else "frozen weight", name, (*w.shape,), w.dtype)
        for name, w in model.named_parameters()
    ]
    return weights + [_Spec("buffer", n, (*b.shape,), b.dtype) for n, b in model.named_buffers()]
