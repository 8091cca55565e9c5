"""Check that all ranks built the same model, as a collective on tensors that differ can hang."""

from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import nn

from finetune.distributed.group import Group
from finetune.utils.errors import RunError


class _Spec(NamedTuple):
    kind: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"the {self.kind} {self.name} ({self.dtype}, shape {list(self.shape)})"


def require_same_tensors(model: nn.Module, group: Group) -> None:
    """Raise on every rank unless all have the same weights and buffers, in the same order."""
    if group.size == 1:
        return
    _match_half_buffers(model, group)
    main, *others = group.gather(_specs(model))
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
    for name, dtype in group.gather({name: b.dtype for name, b in buffers.items()})[0].items():
        is_half = dtype in (torch.float16, torch.bfloat16)
        if is_half and name in buffers and buffers[name].dtype == torch.float32:
            buffers[name].data = buffers[name].data.to(dtype)


def _specs(model: nn.Module) -> list[_Spec]:
    weights = [
        _Spec("trained weight" if w.requires_grad else "frozen weight", name, (*w.shape,), w.dtype)
        for name, w in model.named_parameters()
    ]
    return weights + [_Spec("buffer", n, (*b.shape,), b.dtype) for n, b in model.named_buffers()]
