"""What FSDP2's collectives carry: bf16 in place of fp32 matrices, or nothing during a trial."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from finetune.distributed import fsdp_compat
from finetune.models.causal_lm import CausalLM, KernelConfig
from finetune.models.hf_compat import Conv1D, routers_of
from finetune.models.hf_model import HFCausalLM
from finetune.models.storage import storable, weight_slots
from finetune.ops.kernels.dither import compiled_dithered, dithered

log = logging.getLogger(__name__)


class HalfExchange:
    """Has blocks that compute in plain bf16 exchange their trained fp32 matrices in bf16.

    Each rank dithers its rows as one GPU would, so the matmuls get the same values. The gradients
    are then reduced in bf16, and added to the shards' fp32 gradients.
    """

    def __init__(self, model: CausalLM) -> None:
        self._blocks: list[nn.Module] = []
        self._kernels: KernelConfig | None = None
        matrices = set() if type(model) is HFCausalLM else storable(model.model)
        # Routers run in fp32, but some models name a whole MoE layer as their router.
        for router in routers_of(model.model):
            if all(weight.ndim <= 2 for weight in router.parameters()):
                matrices -= set(router.parameters())
        # Keeping the weights themselves would keep them whole after they are sharded.
        self._slots = {
            (module, name)
            for module, name, weight in weight_slots(model)
            if weight in matrices and not isinstance(module, Conv1D)
        }

    def eligible(self, block: nn.Module) -> set[Tensor]:
        """Return the block's matrices that the fast path dithers, in the layout that they have."""
        return {w for module, name, w in weight_slots(block) if (module, name) in self._slots}

    def add(self, block: nn.Module) -> None:
        """Include an FSDP unit whose trained weights are all eligible matrices."""
        self._blocks.append(block)

    def follow_kernels(self, model: CausalLM, _: Any) -> None:
        """Choose the dtype before a forward pass, whenever the model has been given new kernels."""
        if (kernels := model.kernels) is self._kernels:
            return
        self._kernels = kernels
        dtypes = {kernels.attention_dtype, kernels.mlp_dtype}
        in_bf16 = dtypes == {torch.bfloat16} and not kernels.fp8
        for block in self._blocks:
            fsdp_compat.set_extension(
                block, partial(_Dithered, kernels.compiled) if in_bf16 else None
            )
        if in_bf16 and self._blocks:
            log.info("fsdp: the blocks' matrices and their gradients are exchanged in bf16")
        else:
            reason = ", as the blocks do not compute in plain bf16" * bool(self._blocks)
            log.info("fsdp: weights and gradients are exchanged as they are stored%s", reason)


class _Dithered:
    """FSDP2's all-gather extension for this rank's rows of a matrix or of stacked experts."""

    def __init__(self, compiled: bool, shard: Tensor) -> None:
        self._shard, self._rounding = shard, compiled_dithered() if compiled else dithered

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        shard, padded = self._shard, math.ceil(size[0] / mesh.size())
        rows = padded * math.prod(size[1:-1])
        # The forward and the backward pass share a compiled kernel only if these modes are equal.
        with torch.no_grad(), torch.autocast(shard.device.type, enabled=False):
            matrix = shard.flatten(0, -2).detach()
            rounded = self._rounding(matrix, torch.bfloat16, mesh.get_local_rank() * rows)
        if len(rounded) < rows:
            rounded = pad(rounded, (0, 0, 0, rows - len(rounded)))
        return (rounded.view(padded, *size[1:]),), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: Any, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        return (gathered[0], ()) if out is None else None


class _LocalCollective:
    """Takes the memory of one of FSDP2's collectives, and sends nothing."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class LocalAllGather(_LocalCollective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        """Repeat this rank's shard, which is in place already, so that the pass stays finite."""
        for rank, shard in enumerate(output_tensor.view(group.size(), -1)):
            if rank != group.rank():
                shard.copy_(input_tensor)


class LocalReduceScatter(_LocalCollective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        output_tensor.copy_(input_tensor.view(group.size(), -1)[group.rank()])
