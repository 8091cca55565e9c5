"""Keep a frozen embedding in pinned host memory, as a step reads only a few of its rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.models.multimodal import text_modules
from finetune.models.storage import storable
from finetune.utils.host_memory import PinnedArena


def untied_tables(model: PreTrainedModel) -> list[Any]:
    """Return the text model's embedding tables, except one that is also the LM head."""
    head = model.get_output_embeddings().weight
    tables = (m.weight for m in text_modules(model).values() if isinstance(m, nn.Embedding))
    return list(dict.fromkeys(table for table in tables if table is not head))


def offload_embeddings(
    model: PreTrainedModel, device: torch.device, copy: PreTrainedModel | None = None
) -> None:
    """Move LoRA's frozen embeddings to host memory, from which the GPU reads the rows it needs.

    A table remains a CUDA tensor to PyTorch, so look-ups and CUDA graphs work unchanged. A `copy`
    of the model that shares its weights follows them.
    """
    frozen = storable(model)
    for table, alias in zip(untied_tables(model), untied_tables(copy or model), strict=True):
        if table in frozen and not getattr(table, "is_offloaded", False):
            mapped = torch.as_tensor(_MappedMemory(table, device))
            table.data = alias.data = mapped.view(table.dtype).view(table.shape)
            vars(table)["is_offloaded"] = True


class _MappedMemory:
    """A pinned copy of a tensor's bytes, which has the same address on the host and on the GPU."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self._arena = PinnedArena(device)
        self._copy = self._arena.zeros_like([tensor], "memory.offload")[0].copy_(tensor.detach())
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "data": (self._copy.data_ptr(), False),
        }
