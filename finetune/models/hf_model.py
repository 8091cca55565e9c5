"""Any other causal model, through its own forward and its own attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.data.batch import Batch
from finetune.models.causal_lm import CausalLM, KernelConfig
from finetune.models.linear import Matmul, Projection
from finetune.models.load import filled_model
from finetune.models.specs.base import hooked
from finetune.models.storage import LINEARS, blocks_of
from finetune.ops.attention import BACKENDS
from finetune.ops.kernels.cross_entropy import LossOutput, logits_loss
from finetune.utils.errors import InputError


def default_attention(model: PreTrainedModel) -> str:
    # transformers' SDPA path drops a soft cap on the scores without a word.
    capped = getattr(model.config, "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not capped else "eager"


def _run_linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    kind = inputs.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    return Projection([layer], Matmul(dtype))(inputs)


class HFCausalLM(CausalLM):
    fused = False
    runs_adapters = True  # or else peft does, where it can

    def refusals(self) -> dict[str, str]:
        own = dict.fromkeys((default_attention(self.model), "eager"))
        kind = self.model.config.model_type
        reason = f"this {kind} model runs with its own {' or '.join(own)} attention"
        return {name: reason for name in BACKENDS if name not in own}

    def fuse(self) -> None:
        """Only layers that are frozen, adapted or not in fp32 need any of our code."""
        module: Any
        for module in self.model.modules():
            if type(module) is nn.Embedding and module.weight.dtype != torch.float32:
                module.register_forward_hook(lambda _, __, rows: rows.float())
            elif type(getattr(module, "base_layer", module)) in LINEARS and (
                module.weight.dtype != torch.float32
                or (self.runs_adapters and not module.weight.requires_grad)
            ):
                module.forward = partial(_run_linear, module)

    def apply_kernels(self, kernels: KernelConfig) -> str:
        self.model.set_attn_implementation(kernels.attention)
        packed = kernels.backend.spec.shape.packed
        self.kernels = replace(kernels, dtype=torch.float32)
        if packed and leaks(self.eval()._logits, kernels.backend.spec.device):
            raise InputError(
                f"data.packing: a {self.model.config.model_type} model lets packed examples see "
                "each other. Set data.packing=false."
            ).shared()
        self.kernels = kernels
        if kernels.compiled:
            for block in blocks_of(self.model):
                block.compile(dynamic=False)
        apart = ", which keeps packed examples apart" if packed else ""
        return f"the model's own forward with its {kernels.attention} attention{apart}"

    def forward(self, batch: Batch) -> LossOutput:
        dtype = self.kernels.dtype
        # transformers masks across examples where positions restart, given no mask and no cache.
        with torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype != torch.float32):
            output = self.model(
                input_ids=batch.input_ids, position_ids=batch.positions, use_cache=False
            )
        return logits_loss(output.logits.flatten(0, 1), batch.targets.flatten())

    def _logits(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """Through this module's own call, which gathers sharded weights."""
        outputs = []
        with hooked([self.model], lambda _, __, output: outputs.append(output)):
            self(Batch(input_ids, input_ids, positions, positions[0], positions[0]))
        return outputs[0].logits


class BaselineCausalLM(HFCausalLM):
    """Any model with `train.fast_path=false`."""

    runs_adapters = False


PERIOD = 65521  # a prime, so that no two rows of a stand-in's matrix are alike
NOISE = 2e-5  # of the logits' spread: a mixture of experts rounds by the company that a token has


@torch.no_grad()
def leaks(forward: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> bool:
    """Whether the second example of a row notices a change in the first.

    `forward` takes tokens and their positions, and gives fp32 logits.
    """
    one, other = (
        forward(*torch.tensor([[[*first, 5, 6]], [[0, 1, 0, 1]]], device=device))[0, 2:]
        for first in ((1, 2), (3, 4))
    )
    return bool((one - other).abs().max() > NOISE * (one.max() - one.min()))


def is_known_to_leak(architecture: PreTrainedConfig) -> bool:
    """Before any weights are loaded, on a stand-in whose matrices all share the largest's room."""
    pattern = 0.02 * torch.randn(PERIOD, generator=torch.Generator().manual_seed(0))
    room = pattern

    def matrix(_: str, size: torch.Size) -> Tensor:
        nonlocal room
        if size.numel() > len(room):
            room = pattern.repeat(size.numel() // PERIOD + 1)
        return room[: size.numel()].view(size)

    def forward(input_ids: Tensor, positions: Tensor) -> Tensor:
        return stand_in(input_ids=input_ids, position_ids=positions, use_cache=False).logits

    stand_in = filled_model(architecture, matrix).eval()
    try:
        return stand_in._is_stateful or leaks(forward, torch.device("cpu"))
    except Exception:  # some models run only on a GPU, where the real one is tried before step 1
        return False
