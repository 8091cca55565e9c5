"""Any other causal model, through its own forward and its own attention."""

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.attention import BACKENDS
from finetune.batch import Batch
from finetune.errors import InputError
from finetune.kernels.cross_entropy import Scores, logits_loss
from finetune.model.family import Family, Recipe


def usual_attention(model: PreTrainedModel) -> str:
    # transformers' SDPA path drops a soft cap on the scores without a word.
    capped = getattr(model.config, "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not capped else "eager"


class Stock(Family):
    fused = False

    def refusals(self) -> dict[str, str]:
        own = dict.fromkeys((usual_attention(self.model), "eager"))
        kind = self.model.config.model_type
        reason = f"this {kind} model runs with its own {' or '.join(own)} attention"
        return {name: reason for name in BACKENDS if name not in own}

    def tune(self, recipe: Recipe) -> str:
        self.recipe = recipe
        self.model.set_attn_implementation(recipe.attention)
        if recipe.backend.problem.shape.packed:
            self._require_isolation(recipe.backend.problem.device)
        if recipe.compiled:
            for block in self.model.modules():
                if isinstance(block, GradientCheckpointingLayer):
                    block.compile(dynamic=False)
        return f"the model's own forward with its {recipe.attention} attention"

    def forward(self, batch: Batch) -> Scores:
        dtype = self.recipe.dtype
        with torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype != torch.float32):
            logits = self._logits(batch.input_ids, batch.positions)
        return logits_loss(logits.flatten(0, 1), batch.targets.flatten())

    def _logits(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        # transformers masks across examples where positions restart, given no mask and no cache.
        return self.model(input_ids=input_ids, position_ids=positions, use_cache=False).logits

    @torch.no_grad()
    def _require_isolation(self, device: torch.device) -> None:
        """The second example of a row must not notice a change in the first."""
        self.model.eval()
        positions = torch.tensor([[0, 1, 0, 1]], device=device)
        one, other = (
            self._logits(torch.tensor([[*first, 5, 6]], device=device), positions)[:, 2:]
            for first in ((1, 2), (3, 4))
        )
        if not torch.allclose(one, other, rtol=1e-5, atol=1e-5):
            raise InputError(
                f"data.packing: a {self.model.config.model_type} model lets packed examples see "
                "each other. Set data.packing=false."
            )
