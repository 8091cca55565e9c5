"""Load a transformers model, and change that one instance so that it trains fast.

`causal_lm` is the interface. `decoder` implements it with fused blocks for the families in `specs`,
and `hf_model` implements it for any other model, through the model's own forward pass.
"""

from transformers import PreTrainedModel

from finetune.models.causal_lm import CausalLM
from finetune.models.decoder import FusedCausalLM
from finetune.models.hf_model import HFCausalLM
from finetune.models.specs import SPECS


def wrap_model(model: PreTrainedModel, fast_path: bool = True) -> CausalLM:
    spec = SPECS.get(model.config.model_type) if fast_path else None
    return FusedCausalLM(model, spec(model)) if spec else HFCausalLM(model, fast_lora=fast_path)
