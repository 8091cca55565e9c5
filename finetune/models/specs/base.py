"""`ModelSpec` describes a model family as data, from which the fused decoder is built."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.models.hf_compat import is_experts


class BlockModules(NamedTuple):
    """The modules of one block, by role. `ModelSpec` has a path for each under the same name."""

    attention: Any
    attention_norm: nn.Module
    qkv: tuple[nn.Module, ...]
    attention_out: nn.Module
    mlp_norm: nn.Module
    mlp_up: tuple[nn.Module, ...]
    activation: Any
    mlp_down: Any
    qk_norms: tuple[nn.Module, ...]
    post_norms: tuple[nn.Module, ...]
    residual_dropouts: tuple[nn.Module, ...]
    moe: Any  # If it is not None, it takes the place of the MLP's three roles, which are empty.


def rotary_emb_cos_sin(
    backbone: Any, positions: Tensor, recompute: bool, layer_type: str | None
) -> tuple[Tensor, ...]:
    """Get RoPE's cos and sin from the model's `rotary_emb`, which applies any RoPE scaling."""
    rotary_emb = backbone.rotary_emb
    if recompute:
        rotary_emb = type(rotary_emb)(backbone.config).to(positions.device)
    like = positions.new_empty(0, dtype=torch.float32)
    cos_sin = rotary_emb(like, positions, *([layer_type] if layer_type else []))
    # Most models repeat every angle, and the kernels take each once.
    angles = len(getattr(rotary_emb, f"{layer_type}_inv_freq" if layer_type else "inv_freq"))
    return tuple(table[..., :angles].contiguous() for table in cos_sin)


RoPETables = Callable[[Any, Tensor, bool, str | None], tuple[Tensor, ...]]


@dataclass(frozen=True)
class ModelSpec:
    """Where a family's transformers model keeps its parts. The defaults describe Llama."""

    # These are attribute paths from the backbone, which is the model without its lm_head.
    blocks: str = "layers"
    final_norm: str = "norm"
    embedding_dropout: str | None = None

    # These are attribute paths from a block.
    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # the gate comes first
    activation: str = "mlp.act_fn"
    mlp_down: str = "mlp.down_proj"
    moe: str | None = None  # the router and the experts, which some or all blocks have for an MLP
    qk_norms: tuple[str, ...] = ()  # applied to each query and key head, before RoPE
    post_norms: tuple[str, ...] = ()  # applied to the output of attention, and to that of the MLP
    residual_dropouts: tuple[str, ...] = ()  # after attention, and after the MLP
    sliding_window: str | None = None  # a number of tokens, or None in a layer without a window
    softmax_scale: str | None = None  # a number that replaces 1 / sqrt(head_dim)
    rope_layer_type: str | None = None  # the name of the layer's RoPE, if the model has several

    attention_dropout: str = "attention_dropout"  # the rate's key in the model's config
    attention_softcap: float | None = None
    sinks: bool = False  # the attention module has `sinks`, an extra logit for each head
    logit_softcap: float | None = None
    zero_centred_norms: bool = False  # the RMSNorms multiply by 1 + weight
    gated_mlp: bool = True
    parallel_residual: bool = False  # attention and the MLP both read the block's input
    gqa: bool = True  # the model reads `num_key_value_heads` from its config
    qkv_by_head: bool = False  # a fused QKV projection holds q, k and v of each head in turn
    rotary_dim: int | None = None  # None if RoPE rotates the whole head
    interleaved_rope: bool = False  # RoPE pairs dimension 2i with 2i + 1
    # Maps the backbone and positions [batch, seq_len] to fp32 cos and sin, each
    # [batch, seq_len, rotary_dim / 2]. With the flag, it ignores the model's stored frequencies.
    # The last argument is the layer's `rope_layer_type`.
    rope_cos_sin: RoPETables = rotary_emb_cos_sin
    needs_centring: bool = False  # keys and logits have large offsets; see `models.precision`

    def modules_of(self, block: nn.Module) -> BlockModules:
        moe = self.value_of(block, self.moe)
        is_sparse = moe is not None and any(map(is_experts, moe.modules()))
        absent = (
            {"mlp_up": (), "activation": None, "mlp_down": None} if is_sparse else {"moe": None}
        )
        paths = {role: getattr(self, role) for role in BlockModules._fields} | absent
        return BlockModules(**{role: self.value_of(block, path) for role, path in paths.items()})

    def value_of(self, block: nn.Module, path: str | tuple[str, ...] | None) -> Any:
        """Follow one of the spec's paths from a block, or each of several."""
        if isinstance(path, tuple):
            return tuple(self.value_of(block, each) for each in path)
        return attrgetter(path)(block) if path else None
