"""A `ModelSpec` for each model family that runs on the fused decoder."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from finetune.models.specs import gemma, gptj, llama, moe, neox, phi
from finetune.models.specs.base import ModelSpec

# The keys are the `model_type` of config.json.
SPECS = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3,
    "gpt_neox": neox.gpt_neox,
    "gpt_oss": moe.gpt_oss,
    "gptj": gptj.gptj,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": moe.mixtral,
    "phi3": phi.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": moe.qwen3_moe,
}
# These families keep their own blocks. The keys are the `model_type` of the text model.
_BLOCK_ARGUMENTS = {"gemma4_text": gemma.gemma4_arguments}


def spec_of(architecture: PreTrainedConfig) -> Callable[[PreTrainedModel], ModelSpec] | None:
    """Return the function that describes a model of this architecture, if it has a spec."""
    is_causal = not getattr(architecture.get_text_config(), "use_bidirectional_attention", False)
    return SPECS.get(architecture.model_type) if is_causal else None


def block_arguments(architecture: PreTrainedConfig) -> dict[str, Any]:
    """Return the arguments that a model's own compiled blocks get in place of the stock ones."""
    return _BLOCK_ARGUMENTS.get(architecture.get_text_config().model_type, dict)()
