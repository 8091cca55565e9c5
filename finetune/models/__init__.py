"""The stock transformers model, and what is done to one instance of it to make it fast."""

from transformers import PreTrainedModel

from finetune.models.causal_lm import Family
from finetune.models.hf_model import Plain, Stock
from finetune.models.specs.gptj import GptJ
from finetune.models.specs.llama import Llama
from finetune.models.specs.neox import NeoX

# By the `model_type` of config.json.
FAMILIES: dict[str, type[Family]] = {
    "gpt_neox": NeoX,
    "gptj": GptJ,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
}


def family_of(model: PreTrainedModel, fast_path: bool = True) -> Family:
    return (FAMILIES.get(model.config.model_type, Stock) if fast_path else Plain)(model)
