"""GPT-NeoX and Pythia, and the offsets in them that softmax ignores.

Centring works on the stock model in fp32. docs/half-precision.md has the reasons.
"""

from typing import Any

import torch
from torch import Tensor, nn

from finetune.models.decoder import FusedCausalLM
from finetune.models.lora import trained_tokens
from finetune.models.specs.base import BlockModules, hooked
from finetune.ops.kernels.rope import QKVLayout


class NeoX(FusedCausalLM):
    centres = True

    def parts(self, block: Any) -> BlockModules:
        attention, mlp = block.attention, block.mlp
        return BlockModules(
            attention,
            block.input_layernorm,
            (attention.query_key_value,),
            attention.dense,
            block.post_attention_layernorm,
            (mlp.dense_h_to_4h,),
            mlp.act,
            mlp.dense_4h_to_h,
            parallel=self.model.config.use_parallel_residual,
            dropouts=(block.post_attention_dropout, block.post_mlp_dropout),
        )

    def head_layout(self) -> QKVLayout:
        rotary_dim = 2 * len(self.model.gpt_neox.rotary_emb.inv_freq)
        return QKVLayout(self.num_heads, self.num_heads, self.head_dim, rotary_dim, by_head=True)

    def final_norm(self) -> nn.Module:
        return self.model.gpt_neox.final_layer_norm

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.model.gpt_neox.emb_dropout(super().embed(input_ids))

    @torch.no_grad()
    def centre(self, input_ids: Tensor) -> str:
        return f"{self._centre_keys(input_ids)}; {self._centre_head()}"

    def _centre_keys(self, input_ids: Tensor) -> str:
        """A constant added to every key shifts all of a query's scores alike.

        That holds only in the dimensions that rotary leaves alone, so only those are centred.
        """
        heads, removed = self.head_layout(), []

        def centre(projection: nn.Linear, _: Any, qkv: Tensor) -> None:
            mean_key = heads.views(qkv[0])[1][..., heads.rotary_dim :].mean(0)
            if projection.bias is not None and mean_key.numel():
                heads.views(projection.bias)[1][:, heads.rotary_dim :] -= mean_key
                removed.append(mean_key.abs().max().item())

        with hooked((block.attention.query_key_value for block in self.blocks()), centre):
            self.model.gpt_neox(input_ids, use_cache=False)
        return f"keys moved by up to {max(removed):.4g}" if removed else "keys have no free bias"

    def _centre_head(self) -> str:
        """Subtract the mean row, which shifts all of a token's logits alike."""
        head = self.model.get_output_embeddings().weight
        if head is self.model.get_input_embeddings().weight:
            return "head left alone, as it is tied to the embedding"
        if head.dtype != torch.float32:
            return "head left alone, as it is frozen in half precision"
        if trained_tokens(self.model):
            return "head left alone, as the adapter's rows must fit the published one"
        mean_row = head.mean(0)
        head -= mean_row
        return f"head moved by a row of norm {mean_row.norm().item():.4g}"
