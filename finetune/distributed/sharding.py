"""Divide a model into FSDP2 units, and shard it a unit at a time.

FSDP2 gathers a unit's weights together, whatever their dtypes, but reduces its gradients in one
dtype. So where a block's matrices are trained in bf16 or exchanged in it, the block's fp32 biases,
norms and router belong to the root unit, which stays gathered from the forward pass to the end of
the backward pass.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial

from finetune.distributed import fsdp_compat
from finetune.distributed.exchange import HalfExchange, LocalAllGather, LocalReduceScatter
from finetune.distributed.group import Group
from finetune.models import CausalLM
from finetune.models.blocks import blocks_of
from finetune.models.storage import load_deferred, substitute_weights, weight_slots

# Matrices are exchanged in bf16 only if that moves at most this share of the block to the root.
MAX_SHARE_IN_ROOT = 1 / 8


class Sharding:
    """Shards `model` in place. `broadcast` puts rank 0's tensors on every rank's device."""

    def __init__(
        self, model: CausalLM, group: Group, broadcast: Callable[[list[Tensor]], None]
    ) -> None:
        self._mesh = init_device_mesh(group.device.type, (group.world_size,))
        self._device, self._broadcast = group.device, broadcast
        self._units: list[Any] = []
        self._has_table_units = False
        broadcast(list(model.buffers()))
        exchange = HalfExchange(model)
        for block in blocks_of(model):
            self._shard_block(block, exchange)
        load_deferred(model)
        kept = self._shard_tables(model)
        # The root does not look into other units, so it reaches their fp32 weights through this.
        model.add_module("root_weights", _Holder(model, _unsharded(model)))
        self._shard(model, _unsharded(model), reshard=False)
        model.register_forward_pre_hook(exchange.follow_kernels)
        model.register_forward_hook(partial(_reshard_if_no_backward, kept))

    def gather_in(self, copy: Any) -> None:
        """Have a transformers model that shares the shards gather them with plain collectives."""
        units = [(block, list(weight_slots(block))) for block in blocks_of(copy)]
        if self._has_table_units:
            embedding = copy.get_input_embeddings()
            units.append((embedding, [(embedding, "weight", embedding.weight)]))
        covered = {slot[:2] for _, slots in units for slot in slots}
        units.append((copy, [slot for slot in weight_slots(copy) if slot[:2] not in covered]))
        for unit, slots in units:
            substitute_weights(unit, slots, _all_gather)

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Replace the collectives with local copies, and recover from a pass that fails."""
        try:
            with fsdp_compat.using(self._units, LocalAllGather(), LocalReduceScatter()):
                yield
        except Exception:
            fsdp_compat.abandon_pass(self._units, self._device)
            raise

    def _shard_block(self, block: nn.Module, exchange: HalfExchange) -> None:
        load_deferred(block)
        weights = _unsharded(block)
        trained = {weight for weight in weights if weight.requires_grad}
        in_bf16 = {weight for weight in trained if weight.dtype != torch.float32}
        halved = trained & exchange.eligible(block)
        if in_bf16 or _count(trained - halved) > MAX_SHARE_IN_ROOT * _count(trained):
            halved = set()
        in_root = trained - (in_bf16 or halved or trained)
        self._shard(block, [weight for weight in weights if weight not in in_root])
        if halved:
            exchange.add(block)

    def _shard_tables(self, model: Any) -> list[Any]:
        """Shard the embedding and the LM head, and return the units that stay gathered.

        A fused model that does not tie them gathers each only while it is needed. Any other leaves
        them to the root, unless they are trained in bf16.
        """
        embedding, lm_head = model.model.get_input_embeddings(), model.model.get_output_embeddings()

        def unit(name: str, weights: list[Tensor], reshard: bool) -> Any:
            model.add_module(name, holder := _Holder(model, weights))
            return self._shard(holder, weights, reshard)

        if model.fused and embedding.weight is not lm_head.weight:
            self._has_table_units = True
            look_up = unit("embedding_unit", [embedding.weight], reshard=True)
            look_up.set_unshard_in_backward(False)
            embedding.forward = partial(look_up, embedding.forward)
            head = unit("head_unit", [lm_head.weight], reshard=False)
            model.register_forward_pre_hook(lambda _, args: (args[0], partial(head, args[1])))
            return [head]
        weights = [w for w in _unsharded(model) if w.requires_grad and w.dtype != torch.float32]
        if not weights:
            return []
        tables = unit("table_unit", weights, reshard=False)
        model.forward = partial(tables, model.forward)
        return [tables]

    def _shard(self, unit: Any, weights: list[Tensor], reshard: bool = True) -> Any:
        """Make `unit` the FSDP unit of `weights`. With `reshard`, a forward pass frees them."""
        self._broadcast(weights)
        ignored = set(unit.parameters()) - set(weights)
        with fsdp_compat.allowing_integers(unit, weights):
            fully_shard(
                unit, mesh=self._mesh, reshard_after_forward=reshard, ignored_params=ignored
            )
        self._units.append(unit)
        return unit


class _Holder(nn.Module):
    """Shares the parameters of the modules of `model` that own `weights`, and runs any function.

    As an FSDP unit, it gathers those weights for their owners while the function runs.
    """

    def __init__(self, model: nn.Module, weights: Collection[Tensor]) -> None:
        super().__init__()
        held = set(weights)
        owners = dict.fromkeys(module for module, _, w in weight_slots(model) if w in held)
        for index, owner in enumerate(owners):
            self.add_module(str(index), alias := nn.Module())
            alias._parameters = owner._parameters

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def _unsharded(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if not isinstance(weight, DTensor)]


def _count(weights: Collection[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _reshard_if_no_backward(kept: list[Any], root: Any, *_: Any) -> None:
    for unit in () if torch.is_grad_enabled() else (*kept, root):
        unit.reshard()


def _all_gather(_: nn.Module, shard: Any) -> Tensor:
    return shard.full_tensor(grad_placements=[Partial()])
