"""Llama, and the families that differ from it only in sliding windows or QK norms."""

from dataclasses import replace

from transformers import PreTrainedModel

from finetune.models.specs.base import ModelSpec


def llama(_: PreTrainedModel) -> ModelSpec:
    return ModelSpec()


def mistral(_: PreTrainedModel) -> ModelSpec:
    return ModelSpec(sliding_window="self_attn.config.sliding_window")


def qwen2(_: PreTrainedModel) -> ModelSpec:
    return ModelSpec(sliding_window="self_attn.sliding_window")


def qwen3(model: PreTrainedModel) -> ModelSpec:
    return replace(qwen2(model), qk_norms=("self_attn.q_norm", "self_attn.k_norm"))
