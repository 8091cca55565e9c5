"""Train a model that has no `ModelSpec`, through its own forward pass and its own attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.data.batch import Batch
from finetune.models.blocks import blocks_of
from finetune.models.causal_lm import CausalLM, KernelConfig
from finetune.models.hf_compat import default_attention, is_stateful
from finetune.models.linear import MatmulConfig, Projection
from finetune.models.lm_head import IdentityLMHead
from finetune.models.load import filled_model
from finetune.models.storage import LINEARS
from finetune.ops.attention import BACKENDS
from finetune.ops.kernels.cross_entropy import LossOutput
from finetune.utils.errors import InputError

PATTERN_LENGTH = 65521  # A prime keeps the rows of a dummy model's matrix distinct.
# This is a share of the logits' range. It is not zero, because a mixture of experts rounds a token
# differently depending on which other tokens go to the same expert.
LEAK_TOLERANCE = 2e-5


class HFCausalLM(CausalLM):
    """Without `fast_lora`, as under `train.fast_path=false`, PEFT runs the adapters if it can."""

    fused = False

    def __init__(self, model: PreTrainedModel, fast_lora: bool = True) -> None:
        super().__init__(model)
        self.fast_lora = fast_lora
        self.lm_head = IdentityLMHead()

    def unsupported_backends(self) -> dict[str, str]:
        supported = dict.fromkeys((default_attention(self.model), "eager"))
        model_type = self.model.config.model_type
        reason = f"this {model_type} model runs with its own {' or '.join(supported)} attention"
        return {name: reason for name in BACKENDS if name not in supported}

    def fuse(self) -> None:
        """Give our matmul to the linear layers that are frozen, adapted or not in fp32."""
        module: Any
        for module in self.model.modules():
            if type(module) is nn.Embedding and module.weight.dtype != torch.float32:
                module.register_forward_hook(lambda _, __, embedded: embedded.float())
            elif type(getattr(module, "base_layer", module)) in LINEARS and (
                module.weight.dtype != torch.float32
                or (self.fast_lora and not module.weight.requires_grad)
            ):
                module.forward = partial(_run_linear, module)

    def apply_kernels(self, kernels: KernelConfig) -> str:
        self.model.set_attn_implementation(kernels.attention)
        self.kernels = replace(kernels, dtype=torch.float32)  # The leak test needs fp32 logits.
        if kernels.shape.packed and _leaks(self.eval()._logits, kernels.device):
            raise InputError(
                f"data.packing: a {self.model.config.model_type} model lets packed examples see "
                "each other. Set data.packing=false."
            ).shared()
        self.kernels = kernels
        if kernels.compiled:
            for block in blocks_of(self.model):
                block.compile(dynamic=False)
        packing = ", which keeps packed examples apart" if kernels.shape.packed else ""
        return f"the model's own forward with its {kernels.attention} attention{packing}"

    def hidden_states(self, batch: Batch) -> Tensor:
        """Return the logits, [batch * seq_len, vocab_size], as the model applies its own head."""
        dtype = self.kernels.dtype
        # Without a mask or a cache, transformers starts a new sequence wherever positions restart.
        with torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype != torch.float32):
            output = self.model(
                input_ids=batch.input_ids, position_ids=batch.positions, use_cache=False
            )
        return output.logits.flatten(0, 1)

    def _logits(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """Get the logits through the root module's call, in which FSDP gathers the weights."""
        batch = Batch(input_ids, input_ids, positions, positions[0], positions[0])
        return self(batch, lambda logits, *_: LossOutput(logits)).loss[None]


def _run_linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    kind = inputs.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    return Projection([layer], MatmulConfig(dtype))(inputs)


@torch.no_grad()
def _leaks(forward: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> bool:
    """Return True if the logits of a row's second example depend on its first example.

    `forward` maps input ids and positions, each [1, 4], to fp32 logits [1, 4, vocab_size].
    """
    one, other = (
        forward(*torch.tensor([[[*first, 5, 6]], [[0, 1, 0, 1]]], device=device))[0, 2:]
        for first in ((1, 2), (3, 4))
    )
    return bool((one - other).abs().max() > LEAK_TOLERANCE * (one.max() - one.min()))


def is_known_to_leak(architecture: PreTrainedConfig) -> bool:
    """Test whether packed examples would attend to each other, before any weights are loaded.

    The test runs on a dummy model whose matrices are all views of one buffer.
    """
    pattern = 0.02 * torch.randn(PATTERN_LENGTH, generator=torch.Generator().manual_seed(0))
    buffer = pattern

    def matrix(_: str, size: torch.Size) -> Tensor:
        nonlocal buffer
        if size.numel() > len(buffer):
            buffer = pattern.repeat(size.numel() // PATTERN_LENGTH + 1)
        return buffer[: size.numel()].view(size)

    def forward(input_ids: Tensor, positions: Tensor) -> Tensor:
        return dummy(input_ids=input_ids, position_ids=positions, use_cache=False).logits

    dummy = filled_model(architecture, matrix).eval()
    try:
        return is_stateful(dummy) or _leaks(forward, torch.device("cpu"))
    except Exception:  # Some models run only on a GPU, where `apply_kernels` tests the real one.
        return False
