"""A `ModelSpec` for each model family that runs on the fused decoder."""

from finetune.models.specs import gptj, llama, neox

# The keys are the `model_type` of config.json.
SPECS = {
    "gpt_neox": neox.gpt_neox,
    "gptj": gptj.gptj,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
}
