"""LoRA adapters on the stacked matrices of an MoE layer's experts.

Each expert has an adapter of its own. The experts module stays in place and gains the fp32
parameters NAME_lora_A and NAME_lora_B. PEFT's wrappers appear only when PEFT loads the adapter.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.hf_compat import is_experts


def expert_adapter(experts: Any, name: str) -> tuple[Tensor, Tensor] | None:
    """Return the adapter of the matrix `name`, in fp32, or None if it has none.

    That is A, [num_experts, rank, in_features], and B times the scaling, [num_experts,
    out_features, rank], however the module lays out its own matrices.
    """
    if (lora_A := getattr(experts, f"{name}_lora_A", None)) is None:
        return None
    return lora_A, getattr(experts, f"{name}_lora_B") * getattr(experts, f"{name}_lora_scaling")


def add_expert_adapter(
    experts: Any, name: str, lora_A: Tensor, lora_B: Tensor, scaling: float
) -> None:
    """Give the matrix `name` an adapter, which the module's own forward pass then applies."""
    experts.register_parameter(f"{name}_lora_A", nn.Parameter(lora_A))
    experts.register_parameter(f"{name}_lora_B", nn.Parameter(lora_B))
    setattr(experts, f"{name}_lora_scaling", scaling)
    experts.forward = partial(_adapted_forward, experts)


def adapted_matrices(module: nn.Module) -> list[str]:
    """Return the names of a module's expert matrices that have an adapter, in its own order."""
    names = module._parameters if is_experts(module) else {}
    return [name for name in names if f"{name}_lora_A" in names]


def merge_expert_adapters(module: Any) -> None:
    """Add the module's adapters, if it has any, to its matrices in fp32, and remove them."""
    for name in adapted_matrices(module):
        getattr(module, name).data = _adapted_matrix(module, name)
        for part in ("A", "B", "scaling"):
            delattr(module, f"{name}_lora_{part}")
        vars(module).pop("forward", None)


def _adapted_matrix(experts: Any, name: str) -> Tensor:
    """Return W + B A in fp32, in the module's own layout."""
    adapter = expert_adapter(experts, name)
    assert adapter
    lora_A, lora_B = adapter
    factors = (lora_A.mT, lora_B.mT) if experts.is_transposed else (lora_B, lora_A)
    with torch.autocast(lora_A.device.type, enabled=False):
        return torch.baddbmm(getattr(experts, name).float(), *factors)


def _adapted_forward(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run transformers' forward pass on a shallow copy of the module that has W + B A for W."""
    adapted = copy.copy(experts)
    matrices = {name: _adapted_matrix(experts, name) for name in adapted_matrices(experts)}
    adapted._parameters = experts._parameters | matrices
    return type(experts).forward(adapted, *args, **kwargs)
