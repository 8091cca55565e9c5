"""`ModelSpec` describes a model family as data, from which the fused decoder is built."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class BlockModules(NamedTuple):
    """The modules of one block, by role. `ModelSpec` has a path for each under the same name."""

    attention: nn.Module
    attention_norm: nn.Module
    qkv: tuple[nn.Module, ...]
    attention_out: nn.Module
    mlp_norm: nn.Module
    mlp_up: tuple[nn.Module, ...]
    activation: nn.Module
    mlp_down: nn.Module
    qk_norms: tuple[nn.Module, ...]
    residual_dropouts: tuple[nn.Module, ...]


def rotary_emb_cos_sin(backbone: Any, positions: Tensor, recompute: bool) -> tuple[Tensor, ...]:
    """Get RoPE's cos and sin from the model's `rotary_emb`, which applies any RoPE scaling."""
    rotary_emb = backbone.rotary_emb
    if recompute:
        rotary_emb = type(rotary_emb)(backbone.config).to(positions.device)
    cos_sin = rotary_emb(positions.new_empty(0, dtype=torch.float32), positions)
    # transformers repeats every angle, and the kernels take each once.
    return tuple(table.chunk(2, -1)[0].contiguous() for table in cos_sin)


@dataclass(frozen=True)
class ModelSpec:
    """Where a family's transformers model keeps its parts. The defaults describe Llama."""

    # These are attribute paths from the backbone, `model.base_model`.
    blocks: str = "layers"
    final_norm: str = "norm"
    embedding_dropout: str | None = None

    # These are attribute paths from a block.
    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # one path if the MLP has no gate
    activation: str = "mlp.act_fn"
    mlp_down: str = "mlp.down_proj"
    qk_norms: tuple[str, ...] = ()  # applied to each query and key head, before RoPE
    residual_dropouts: tuple[str, ...] = ()  # after attention, and after the MLP
    sliding_window: str | None = None  # a number of tokens, or None in a layer without a window

    attention_dropout: str = "attention_dropout"  # the rate's key in the model's config
    parallel_residual: bool = False  # attention and the MLP both read the block's input
    gqa: bool = True  # the model reads `num_key_value_heads` from its config
    qkv_by_head: bool = False  # a fused QKV projection holds q, k and v of each head in turn
    rotary_dim: int | None = None  # None if RoPE rotates the whole head
    interleaved_rope: bool = False  # RoPE pairs dimension 2i with 2i + 1
    # Maps the backbone and positions [batch, seq_len] to fp32 cos and sin, each
    # [batch, seq_len, rotary_dim / 2]. With the flag, it ignores the model's stored frequencies.
    rope_cos_sin: Callable[[Any, Tensor, bool], tuple[Tensor, ...]] = rotary_emb_cos_sin
    needs_centring: bool = False  # keys and logits have large offsets; see `models.precision`

    def modules_of(self, block: nn.Module) -> BlockModules:
        def resolve(path: str | tuple[str, ...]) -> Any:
            return attrgetter(path)(block) if isinstance(path, str) else tuple(map(resolve, path))

        return BlockModules(*(resolve(getattr(self, role)) for role in BlockModules._fields))

    def window_of(self, block: nn.Module) -> int | None:
        return attrgetter(self.sliding_window)(block) if self.sliding_window else None
