"""Any other causal model, through its own forward and its own attention."""

from dataclasses import replace
from math import isclose

import torch
from transformers import PreTrainedModel

from finetune.attention import BACKENDS
from finetune.batch import IGNORED, Batch
from finetune.errors import InputError
from finetune.kernels.cross_entropy import Scores, logits_loss
from finetune.model.family import Family, Recipe, blocks_of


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
        self.model.set_attn_implementation(recipe.attention)
        if recipe.backend.problem.shape.packed:
            self.recipe = replace(recipe, dtype=torch.float32)
            self._require_isolation(recipe.backend.problem.device)
        self.recipe = recipe
        if recipe.compiled:
            for block in blocks_of(self.model):
                block.compile(dynamic=False)
        return f"the model's own forward with its {recipe.attention} attention"

    def forward(self, batch: Batch) -> Scores:
        dtype = self.recipe.dtype
        # transformers masks across examples where positions restart, given no mask and no cache.
        with torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype != torch.float32):
            output = self.model(
                input_ids=batch.input_ids, position_ids=batch.positions, use_cache=False
            )
        return logits_loss(output.logits.flatten(0, 1), batch.targets.flatten())

    @torch.no_grad()
    def _require_isolation(self, device: torch.device) -> None:
        """The second example of a row must not notice a change in the first."""

        def loss(first: tuple[int, int], target: int) -> float:
            parts = ([*first, 5, 6], [IGNORED, IGNORED, target, target], [0, 1, 0, 1], [2])
            return self(Batch(*(torch.tensor([part], device=device) for part in parts))).loss.item()

        self.model.eval()
        if not all(isclose(loss((1, 2), t), loss((3, 4), t), rel_tol=2e-6) for t in range(4)):
            raise InputError(
                f"data.packing: a {self.model.config.model_type} model lets packed examples see "
                "each other. Set data.packing=false."
            ).shared()
