"""Load a transformers model, and change that one instance so that it trains fast.

`causal_lm` is the interface. `decoder` implements it with fused blocks for the families in `specs`,
`generic` for any other model, with the model's own blocks, and `hf_model` without the fast path.
"""

from transformers import PreTrainedConfig, PreTrainedModel

from finetune.models.causal_lm import CausalLM
from finetune.models.decoder import FusedCausalLM
from finetune.models.generic import GenericCausalLM
from finetune.models.hf_model import HFCausalLM
from finetune.models.specs import spec_of
from finetune.models.survey import survey_architecture


def wrap_model(model: PreTrainedModel, fast_path: bool = True) -> CausalLM:
    """Choose the model's wrapper. This needs no weights, and changes nothing yet."""
    if not fast_path:
        return HFCausalLM(model)
    if spec := spec_of(model.config):
        return FusedCausalLM(model, spec(model))
    return GenericCausalLM(model, survey_architecture(model.config, fast_path))


def packs(architecture: PreTrainedConfig, fast_path: bool) -> bool:
    """Return True if packed examples stay apart, as far as that shows without the weights."""
    is_fused = fast_path and spec_of(architecture)
    return bool(is_fused) or survey_architecture(architecture, fast_path).packs
