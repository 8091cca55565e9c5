"""Train a model through its own forward pass, with its own attention and its whole logits."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.data.batch import Batch
from finetune.models.blocks import blocks_of, replace_forward
from finetune.models.causal_lm import AttentionLayer, CausalLM, KernelConfig
from finetune.models.experts import experts_of, use_grouped_matmuls
from finetune.models.hf_compat import (
    default_attention,
    expert_matrices,
    is_linear,
    set_attention,
    without_router_logits,
)
from finetune.models.linear import MatmulConfig, Projection
from finetune.models.lm_head import IdentityLMHead
from finetune.models.storage import look_up_in_fp32
from finetune.ops.attention import BACKENDS


class HFCausalLM(CausalLM):
    """Serves `train.fast_path=false`. It changes only the layers whose weights are not in fp32."""

    compiles = False

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.lm_head = IdentityLMHead()

    def _declared_attention(self) -> list[AttentionLayer]:
        """Return what the config says of the layers, which only serves to time the attention."""
        config = self.model.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[0]
        num_heads = getattr(config, "num_attention_heads", None) or 1
        num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
        head_dim = getattr(config, "head_dim", None) or self.hidden_size // num_heads
        dropout = getattr(config, "attention_dropout", None) or 0.0
        return [
            AttentionLayer(num_heads, num_kv_heads, head_dim, dropout=dropout)
        ] * self.num_layers

    @property
    def own_attention(self) -> bool:
        return True

    @property
    def chunked_loss(self) -> bool:
        return False

    def unsupported_backends(self) -> dict[str, str]:
        if not self.own_attention:
            return {}
        supported = dict.fromkeys((default_attention(self.model), "eager"))
        model_type = self.model.config.model_type
        reason = f"this {model_type} model runs with its own {' or '.join(supported)} attention"
        return {name: reason for name in BACKENDS if name not in supported}

    def _replace_modules(self) -> None:
        look_up_in_fp32(self.model)
        self._linears: list[Any] = [
            module
            for module in self.model.modules()
            if is_linear(getattr(module, "base_layer", module))
            and self._takes_our_matmul(module, module.weight)
        ]
        for layer in self._linears:
            layer.matmul = MatmulConfig(torch.float32)
            replace_forward(layer, _run_linear)
        self._experts = [
            experts
            for experts in experts_of(self.model)
            if any(
                self._takes_our_matmul(experts, getattr(experts, n))
                for n in expert_matrices(experts)
            )
        ]
        for experts in self._experts:
            use_grouped_matmuls(experts, MatmulConfig(torch.float32))

    def _takes_our_matmul(self, module: nn.Module, weight: Any) -> bool:
        return weight.dtype != torch.float32

    def apply_kernels(self, kernels: KernelConfig) -> str:
        self._set_kernels(kernels)
        set_attention(self.model, kernels.attention)
        for module in (*self._linears, *self._experts):
            module.matmul = MatmulConfig(kernels.dtype)
        self._compile_blocks()
        packing = ", which keeps packed examples apart" if kernels.shape.packed else ""
        return f"the model's own forward with its {kernels.attention} attention{packing}"

    def _compile_blocks(self) -> None:
        for block in blocks_of(self.model):
            block._compiled_call_impl = None
            if self.kernels.compiled:
                from finetune.models.compiler import inductor

                block.compile(backend=inductor, dynamic=False)

    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the logits, [batch * seq_len, vocab_size], as the model applies its own head."""
        return self._logits(batch)

    def _logits(self, batch: Batch) -> Tensor:
        dtype = self.kernels.dtype
        arguments = without_router_logits(self.model.config)
        # Without a mask or a cache, transformers starts a new sequence wherever positions restart.
        with torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype != torch.float32):
            output = self.model(
                input_ids=batch.input_ids,
                position_ids=batch.positions,
                use_cache=False,
                **arguments,
            )
        return output.logits.flatten(0, 1)


def _run_linear(layer: Any, inputs: Tensor) -> Tensor:
    """Run a linear layer on our matmul, which is in fp32 wherever autocast is turned off."""
    is_half = torch.is_autocast_enabled(inputs.device.type)
    matmul = (
        layer.matmul if is_half else MatmulConfig(torch.float32, in_place=layer.matmul.in_place)
    )
    projection = Projection([layer], matmul)
    # A trained projection returns a view, which autograd would not let the model change in place.
    return projection(inputs).clone() if projection.is_trained else projection(inputs)
