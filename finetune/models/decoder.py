"""The fused decoder: a transformers model whose blocks run our kernels, as its `ModelSpec` says."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.data.batch import Batch
from finetune.models.blocks import is_checkpointed
from finetune.models.causal_lm import AttentionLayer, CausalLM, KernelConfig
from finetune.models.fused_block import FusedBlock, normalize
from finetune.models.linear import Projection
from finetune.models.multimodal import text_backbone
from finetune.models.specs.base import ModelSpec
from finetune.models.storage import look_up_in_fp32
from finetune.ops.kernels import rope
from finetune.ops.kernels.cross_entropy import LogitTransform
from finetune.ops.kernels.embedding import embed
from finetune.utils.device import has_triton


class FusedCausalLM(CausalLM):
    """Runs the embedding, a `FusedBlock` for each layer, and the final norm."""

    fused = True
    backbone: Any

    def __init__(self, model: PreTrainedModel, spec: ModelSpec) -> None:
        super().__init__(model)
        self.spec, config = spec, model.config.get_text_config()
        self.logit_transform = LogitTransform(softcap=spec.logit_softcap)
        vars(self)["backbone"] = text_backbone(model)  # It must not become a second submodule.
        num_heads = config.num_attention_heads
        num_kv_heads = (spec.gqa and config.num_key_value_heads) or num_heads
        head_dim = getattr(config, "head_dim", None) or self.hidden_size // num_heads
        rotary_dim = head_dim if spec.rotary_dim is None else spec.rotary_dim
        self.qkv_layout = rope.QKVLayout(
            num_heads, num_kv_heads, head_dim, rotary_dim, spec.qkv_by_head, spec.interleaved_rope
        )
        self._attention_layers = [
            AttentionLayer(
                *(num_heads, num_kv_heads, head_dim),
                window=spec.value_of(block, spec.sliding_window),
                softcap=spec.attention_softcap,
                sinks=spec.sinks,
                scale=spec.value_of(block, spec.softmax_scale),
                dropout=getattr(config, spec.attention_dropout, 0.0),
            )
            for block in self.blocks
        ]
        self._rope_types = [spec.value_of(block, spec.rope_layer_type) for block in self.blocks]
        self._caches_casts = False

    @property
    def blocks(self) -> Any:
        return self._submodule(self.spec.blocks)

    def _declared_attention(self) -> list[AttentionLayer]:
        return self._attention_layers

    def _replace_modules(self) -> None:
        look_up_in_fp32(self.model)
        for index, block in enumerate(self.blocks):
            self.blocks[index] = FusedBlock(block, self.spec, self.qkv_layout)

    def apply_kernels(self, kernels: KernelConfig) -> str:
        self._set_kernels(kernels)
        self.lm_head = self._make_lm_head(self.logit_transform)
        plain_rope = kernels.reference_rope or self.spec.qk_norms or not has_triton(kernels.device)
        for block, layer in zip(self.blocks, self.attention_layers, strict=True):
            block.apply_kernels(kernels, kernels.backend_for(layer), triton_rope=not plain_rope)
        applied = [f"{'PyTorch' if plain_rope else 'Triton'} rotary", *kernels.describe_attention()]
        applied += mlp.describe() if (mlp := self.blocks[-1].dense_mlp) else []
        applied += ["grouped experts"] if any(block.experts for block in self.blocks) else []
        return ", ".join([*applied, "chunked loss"])

    def cached_projections(self) -> list[Projection]:
        """Return the trained projections, if caching their casts costs no memory.

        That is so if every block keeps its cast weights for the backward pass anyway.
        """
        is_free = all(block.keeps_casts and not is_checkpointed(block) for block in self.blocks)
        if not is_free or self.kernels.dtype == torch.float32:
            return []
        return [p for block in self.blocks for p in block.projections() if p.is_trained]

    @contextmanager
    def weights_fixed(self) -> Iterator[None]:
        cached = self.cached_projections()
        self._caches_casts = bool(cached)
        try:
            with super().weights_fixed():
                yield
        finally:
            self._caches_casts = False
            for projection in cached:
                projection.clear_cache()

    def hidden_states(self, batch: Batch) -> Tensor:
        kernels, spec = self.kernels, self.spec
        hidden = embed(self.backbone.get_input_embeddings(), batch.input_ids, kernels.in_place)
        if spec.embedding_dropout:
            hidden = self._submodule(spec.embedding_dropout)(hidden)
        first = self.blocks[0]
        if torch.is_grad_enabled() and not (first.checkpoints_itself and is_checkpointed(first)):
            # After a frozen embedding, block 0 would otherwise compile a graph of its own.
            hidden.requires_grad_()
        cos_sin = {
            kind: spec.rope_cos_sin(self.backbone, batch.positions, kernels.reference_rope, kind)
            for kind in dict.fromkeys(self._rope_types)
        }
        masks = {backend: backend.layout_of(batch) for backend in kernels.backends}
        # Training moves the activations' mean, so fp16 blocks measure it on every batch.
        sample = batch.sample if kernels.attention_dtype == torch.float16 else None
        branches = self._first_branches(hidden)
        for block, rope_type in zip(self.blocks, self._rope_types, strict=True):
            # Casting block by block keeps the GPU busy while the host launches the next casts.
            for projection in block.projections() if self._caches_casts else ():
                projection.cache_weights(kernels.compiled)
            mask = masks[block.backend]
            hidden, *branches = block(hidden, cos_sin[rope_type], mask, sample, *branches)
        finish = _compiled_final_norm() if branches else _final_norm
        return finish(self._submodule(spec.final_norm), spec.zero_centred_norms, hidden, *branches)

    def _first_branches(self, hidden: Tensor) -> list[Tensor]:
        """Return zeros as the first block's `branches`, so that blocks defer residual adds.

        Return none where that gains nothing: uncompiled, under FSDP, with activation checkpointing,
        which would save the branches too, and where the branches are fp32.
        """
        kernels, parts = self.kernels, self.blocks[0].parts
        dtypes = kernels.attention_dtype, kernels.mlp_dtype
        if not kernels.compiled or kernels.sharded or parts.post_norms or torch.float32 in dtypes:
            return []
        if any(block.experts or is_checkpointed(block) for block in self.blocks):
            return []
        # As after any block, only the MLP's branch has a gradient, so all blocks share one graph.
        # Its leaf is a scalar, because autograd keeps a leaf alive until the backward pass.
        zero = hidden.new_zeros((), dtype=dtypes[1], requires_grad=True)
        return [torch.zeros_like(hidden, dtype=dtypes[0]), zero.expand_as(hidden).contiguous()]

    def _submodule(self, path: str) -> Any:
        return attrgetter(path)(self.backbone)


def _final_norm(norm: Any, zero_centred: bool, hidden: Tensor, *branches: Tensor) -> Tensor:
    return normalize(norm, sum(branches, hidden), zero_centred).flatten(0, 1)


@cache
def _compiled_final_norm() -> Callable[..., Tensor]:
    return torch.compile(_final_norm, fullgraph=True, dynamic=False)
