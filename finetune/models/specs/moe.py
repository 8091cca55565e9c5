"""The mixtures of experts whose blocks are otherwise Llama's."""

from dataclasses import replace

from transformers import PreTrainedModel

from finetune.models.specs.base import ModelSpec
from finetune.models.specs.llama import mistral, qwen2, qwen3


def mixtral(model: PreTrainedModel) -> ModelSpec:
    return replace(mistral(model), moe="mlp")


def qwen3_moe(model: PreTrainedModel) -> ModelSpec:
    # Its mask has the config's window in every layer, as Mistral's does.
    return replace(qwen3(model), moe="mlp", sliding_window=mistral(model).sliding_window)


def gpt_oss(model: PreTrainedModel) -> ModelSpec:
    return replace(qwen2(model), moe="mlp", sinks=True)
