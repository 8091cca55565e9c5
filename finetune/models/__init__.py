"""The stock transformers model, and what is done to one instance of it to make it fast."""

from transformers import PreTrainedModel

from finetune.models.causal_lm import CausalLM
from finetune.models.hf_model import BaselineCausalLM, HFCausalLM
from finetune.models.specs.gptj import GptJ
from finetune.models.specs.llama import Llama
from finetune.models.specs.neox import NeoX

# By the `model_type` of config.json.
FAMILIES: dict[str, type[CausalLM]] = {
    "gpt_neox": NeoX,
    "gptj": GptJ,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
}


def wrap_model(model: PreTrainedModel, fast_path: bool = True) -> CausalLM:
    return (FAMILIES.get(model.config.model_type, HFCausalLM) if fast_path else BaselineCausalLM)(
        model
    )
