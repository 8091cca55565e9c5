"""LoRA adapters on the stacked matrices of an MoE layer's experts."""

from typing import Any

from torch import Tensor


def expert_adapter(experts: Any, name: str) -> tuple[Tensor, Tensor] | None:
    """Return the adapter of the matrix `name`, in fp32, or None if it has none.

    That is A, [num_experts, rank, in_features], and B times the scaling, [num_experts,
    out_features, rank], however the module lays out its own matrices.
    """
    if (lora_A := getattr(experts, f"{name}_lora_A", None)) is None:
        return None
    return lora_A, getattr(experts, f"{name}_lora_B") * experts.lora_scaling
