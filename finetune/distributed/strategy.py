"""The parallel strategies, which place the weights and reduce the gradients: single, DDP, FSDP."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import zip_longest
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from finetune.distributed.group import Group, ensure_process_group
from finetune.distributed.sharding import Sharding
from finetune.models import CausalLM
from finetune.models.blocks import blocks_of
from finetune.models.storage import load_deferred
from finetune.utils.errors import InputError, RunError, first_line

GRADIENT_ALIGNMENT = 8  # elements, so that kernels can load 16 bytes at once


def local(tensor: Tensor) -> Tensor:
    """Return a detached view of this rank's shard of `tensor`, or of all of an unsharded one."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_offset(tensor: Tensor) -> int:
    """Return the flat index in `tensor` at which this rank's shard starts."""
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    rows = math.ceil(len(tensor) / mesh.size())
    return mesh.get_local_rank() * rows * math.prod(tensor.shape[1:])


def weight_aliases(model: nn.Module) -> dict[int, nn.Parameter]:
    """Map each weight's id to a new parameter that shares its memory but not its gradient."""
    return {id(w): nn.Parameter(w.detach(), w.requires_grad) for w in model.parameters()}


class SharedOutOfMemory(torch.OutOfMemoryError):
    """Some rank ran out of memory in a trial. Every rank raises this, so all can try again."""

    is_shared = True


class ParallelStrategy:
    """The strategy of a single process, and the base class of the others."""

    name: ClassVar[str] = "single"
    sharded: ClassVar[bool] = False
    # Outside `try_on_all_ranks`, only a single process can retry after running out of memory.
    can_retry: ClassVar[bool] = True

    def __init__(self, group: Group) -> None:
        self.group = group
        self.device = group.device
        self.is_trying = False  # Inside `try_on_all_ranks`, passes must not communicate.

    def place(self, model: CausalLM) -> None:
        """Put rank 0's weights on every rank's device. The other ranks pass a meta-device model.

        Deferred matrices are read a block at a time.
        """
        _require_same_tensors(model, self.group)
        blocks = blocks_of(model)
        for block in blocks:
            load_deferred(block)
            self._broadcast(list(block.parameters()))
        load_deferred(model)
        placed = {weight for block in blocks for weight in block.parameters()}
        self._broadcast([*(w for w in model.parameters() if w not in placed), *model.buffers()])

    def try_on_all_ranks(self, work: Callable[[], None]) -> None:
        """Run `work`, and raise torch.OutOfMemoryError on every rank or on none.

        `work` may run a `StepRunner`'s passes and allocate the optimizer's state, but not the
        parity reference. With several ranks, the passes take their usual memory and communicate
        nothing, so no rank waits for one that has failed. Their losses and gradients are therefore
        meaningless: zero the gradients afterwards.
        """
        if self.name == "single":
            return work()
        failure, self.is_trying = None, True
        try:
            with self._without_collectives():
                work()
        except torch.OutOfMemoryError as error:
            failure = first_line(error)
        finally:
            self.is_trying = False
        for rank, message in enumerate(self.group.all_gather(failure)):
            if message is not None:
                raise SharedOutOfMemory(f"process {rank}: {message}")

    def _without_collectives(self) -> AbstractContextManager[None]:
        return nullcontext()

    def share_weights(self, model: nn.Module, copy: nn.Module) -> None:
        """Point the weights of `copy`, which was made before `place`, at the model's memory."""
        alias_of = weight_aliases(model)
        for path, module in copy.named_modules():
            vars(module).pop("deferred", None)
            for name, _ in list(module.named_parameters(recurse=False)):
                weight = getattr(model.get_submodule(path), name)
                module.register_parameter(name, alias_of[id(weight)])
        placed = dict(model.named_buffers(remove_duplicate=False))
        for name, buffer in copy.named_buffers():
            buffer.data = placed[name].clone()

    def wrap(self, model: CausalLM) -> nn.Module:
        """Return the module to call in training, which averages its gradients over the ranks."""
        return model

    def accumulating(self, wrapped: nn.Module, last: bool) -> AbstractContextManager[Any]:
        """Return the context for a micro-batch's forward and backward. `last` ends the step."""
        return nullcontext()

    def flatten_gradients(self, weights: list[Tensor]) -> list[Tensor]:
        """Prepare to train without `wrap`, and return the buffers to `average` after each step."""
        return []

    def average(self, buffers: list[Tensor]) -> None:
        for buffer in buffers:
            self.all_reduce_sum(buffer.div_(self.group.world_size))

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.group.world_size > 1 and not self.is_trying:
            dist.all_reduce(tensor)
        return tensor

    def sum_over_shards(self, sums: Tensor) -> Tensor:
        """Turn sums over this rank's weights into sums over the model, equal on all ranks."""
        total = self.all_reduce_sum(sums)
        return total if self.sharded else total / self.group.world_size

    def reduce_gradients(self, gradients: Iterable[Tensor]) -> None:
        """Sum over the ranks, in place, the gradients of a copy that shares the weights."""
        for gradient in gradients:
            self.all_reduce_sum(gradient)

    def gather_state_dict(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the unsharded tensors. Under FSDP, only those on rank 0 have values."""
        return {name: tensor.detach() for name, tensor in state.items()}

    @torch.no_grad()
    def _broadcast(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_meta:  # Swapping, unlike assigning, keeps tied weights one object.
                empty = torch.empty_like(tensor, device=self.device)
                torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad))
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
            find_unused_parameters=not model.fused,  # such as a layer that text never reaches
        )

    @contextmanager
    def accumulating(self, wrapped: Any, last: bool) -> Iterator[None]:
        # Dynamo would split each block's graph at DDP's buckets, but one block is small enough.
        with (
            torch._dynamo.config.patch(optimize_ddp=False),
            nullcontext() if last or isinstance(wrapped, CausalLM) else wrapped.no_sync(),
        ):
            yield

    def flatten_gradients(self, weights: list[Tensor]) -> list[Tensor]:
        """Replace the gradients with zeroed views of one buffer for each dtype."""
        for weight in weights:
            weight.grad = None
        buffers = []
        for dtype in dict.fromkeys(weight.dtype for weight in weights):
            members = [weight for weight in weights if weight.dtype == dtype]
            sizes = [weight.numel() + -weight.numel() % GRADIENT_ALIGNMENT for weight in members]
            buffers.append(torch.zeros(sum(sizes), dtype=dtype, device=self.device))
            for weight, part in zip(members, buffers[-1].split(sizes), strict=True):
                weight.grad = part[: weight.numel()].view(weight.shape)
        return buffers


class FSDPStrategy(ParallelStrategy):
    """FSDP2: each rank holds some rows of every weight, and all-gathers a block to run it."""

    name = "fsdp"
    sharded = True
    can_retry = False

    def place(self, model: CausalLM) -> None:
        _require_same_tensors(model, self.group)
        ensure_process_group(self.device)
        if not blocks_of(model):
            raise InputError(
                f"distributed.strategy: fsdp finds no blocks to shard in a "
                f"{model.model.config.model_type} model. Use ddp."
            )
        self._sharding = Sharding(model, self.group, self._broadcast)

    def share_weights(self, model: nn.Module, copy: nn.Module) -> None:
        """Have `copy` all-gather the shards without FSDP, so that parity checks FSDP too."""
        super().share_weights(model, copy)
        self._sharding.gather_in(copy)

    def _without_collectives(self) -> AbstractContextManager[None]:
        return self._sharding.without_collectives()

    def reduce_gradients(self, gradients: Iterable[Tensor]) -> None:
        """Do nothing, since the backward pass of each all-gather has already reduced them."""

    @torch.no_grad()
    def gather_state_dict(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        on_host: dict[int, Tensor] = {}  # Keying by id keeps tied weights one tensor.
        for key, tensor in {id(tensor): tensor for tensor in state.values()}.items():
            full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            on_host[key] = full.detach().to("cpu" if self.group.is_main else "meta")
        return {name: on_host[id(tensor)] for name, tensor in state.items()}


def _require_same_tensors(model: nn.Module, group: Group) -> None:
    """Raise on every rank unless all have the same weights and buffers, in the same order."""
    if group.world_size == 1:
        return
    main, *others = group.all_gather(_describe_tensors(model))
    for rank, tensors in enumerate(others, 1):
        for expected, actual in zip_longest(main, tensors, fillvalue="nothing"):
            if actual != expected:
                raise RunError(
                    f"the processes have built different models: process {rank} has {actual} where "
                    f"process 0 has {expected}. Give every machine the same config, model files "
                    "and package versions."
                ).shared()


def _describe_tensors(model: nn.Module) -> list[str]:
    tensors: list[tuple[str, Tensor]] = [
        (f"{'trained' if weight.requires_grad else 'frozen'} weight {name}", weight)
        for name, weight in model.named_parameters()
    ]
    tensors += [(f"buffer {name}", buffer) for name, buffer in model.named_buffers()]
    return [f"the {label} ({t.dtype}, shape {list(t.shape)})" for label, t in tensors]
