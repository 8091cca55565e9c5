"""Phi 3 and 4 have fused QKV and gate/up projections, partial RoPE, and LongRoPE."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from finetune.models.specs.base import ModelSpec, rotary_emb_cos_sin


def phi3(model: PreTrainedModel) -> ModelSpec:
    is_long = model.config.rope_parameters["rope_type"] == "longrope"
    return ModelSpec(
        qkv=("self_attn.qkv_proj",),
        mlp_up=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
        residual_dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
        sliding_window="self_attn.config.sliding_window",
        rotary_dim=2 * len(model.base_model.rotary_emb.inv_freq),
        rope_cos_sin=partial(_longrope_cos_sin, {}) if is_long else rotary_emb_cos_sin,
    )


def _longrope_cos_sin(
    cache: dict[torch.device, Any], backbone: Any, positions: Tensor, recompute: bool, _: str | None
) -> tuple[Tensor, ...]:
    """Give each example the frequencies for its own length.

    transformers switches a whole batch to the long ones if any example exceeds the original
    context, which would make an example depend on its neighbours.
    """
    config, device = backbone.config, positions.device
    limit = config.rope_parameters["original_max_position_embeddings"]
    if recompute or device not in cache:
        cache[device] = [_frequencies(config, device, length) for length in (limit, limit + 1)]
    (short, scaling), (long, _) = cache[device]
    flat = positions.flatten()
    segments = (flat == 0).cumsum(0) - 1
    last_positions = torch.zeros_like(flat).scatter_reduce(0, segments, flat, "amax")
    is_long = (last_positions[segments] >= limit).view(*positions.shape, 1)
    angles = positions[..., None].float() * torch.where(is_long, long, short)
    return angles.cos() * scaling, angles.sin() * scaling


def _frequencies(
    config: PreTrainedConfig, device: torch.device, length: int
) -> tuple[Tensor, float]:
    inv_freq, scaling = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=length)
    return inv_freq.to(device), scaling
