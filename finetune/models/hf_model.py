"""Any other causal model, through its own forward and its own attention."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.data.batch import Batch
from finetune.models.causal_lm import Family, Recipe
from finetune.models.isolation import leaks
from finetune.models.linear import Matmul, Projection
from finetune.models.specs.base import hooked
from finetune.models.storage import LINEARS, blocks_of
from finetune.ops.attention import BACKENDS
from finetune.ops.kernels.cross_entropy import Scores, logits_loss
from finetune.utils.errors import InputError


def usual_attention(model: PreTrainedModel) -> str:
    # transformers' SDPA path drops a soft cap on the scores without a word.
    capped = getattr(model.config, "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not capped else "eager"


def _run_linear(layer: nn.Module, inputs: Tensor) -> Tensor:
    kind = inputs.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    return Projection([layer], Matmul(dtype))(inputs)


class Stock(Family):
    fused = False
    runs_adapters = True  # or else peft does, where it can

    def refusals(self) -> dict[str, str]:
        own = dict.fromkeys((usual_attention(self.model), "eager"))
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

    def tune(self, recipe: Recipe) -> str:
        self.model.set_attn_implementation(recipe.attention)
        packed = recipe.backend.problem.shape.packed
        self.recipe = replace(recipe, dtype=torch.float32)
        if packed and leaks(self.eval()._logits, recipe.backend.problem.device):
            raise InputError(
                f"data.packing: a {self.model.config.model_type} model lets packed examples see "
                "each other. Set data.packing=false."
            ).shared()
        self.recipe = recipe
        if recipe.compiled:
            for block in blocks_of(self.model):
                block.compile(dynamic=False)
        apart = ", which keeps packed examples apart" if packed else ""
        return f"the model's own forward with its {recipe.attention} attention{apart}"

    def forward(self, batch: Batch) -> Scores:
        dtype = self.recipe.dtype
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


class Plain(Stock):
    """Any model with `train.fast_path=false`."""

    runs_adapters = False
