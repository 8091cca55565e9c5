"""GPT-J: one norm for attention and the MLP, interleaved rotary, and a head with a bias."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.gptj.modeling_gptj import create_sinusoidal_positions

from finetune.models.decoder import FusedCausalLM
from finetune.models.specs.base import BlockModules
from finetune.ops.kernels.rope import QKVLayout


class GptJ(FusedCausalLM):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.attention_dropout = model.config.attn_pdrop

    def parts(self, block: Any) -> BlockModules:
        attention, mlp = block.attn, block.mlp
        return BlockModules(
            attention,
            block.ln_1,
            (attention.q_proj, attention.k_proj, attention.v_proj),
            attention.out_proj,
            block.ln_1,
            (mlp.fc_in,),
            mlp.act,
            mlp.fc_out,
            parallel=True,
            dropouts=(attention.resid_dropout, mlp.dropout),
        )

    def head_layout(self) -> QKVLayout:
        rotary_dim = self.blocks()[0].attn.pos_embd_dim
        return QKVLayout(
            self.num_heads, self.num_heads, self.head_dim, rotary_dim, interleaved=True
        )

    def final_norm(self) -> nn.Module:
        return self.model.transformer.ln_f

    def blocks(self) -> Any:
        return self.model.transformer.h

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.model.transformer.drop(super().embed(input_ids))

    def tables(self, positions: Tensor, afresh: bool) -> tuple[Tensor, ...]:
        table = self.blocks()[0].attn.embed_positions
        if afresh:
            table = create_sinusoidal_positions(*table.shape).to(positions.device)
        sin, cos = table.chunk(2, -1)
        return cos[positions], sin[positions]
