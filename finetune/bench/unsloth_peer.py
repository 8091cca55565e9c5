"""Unsloth as a peer. It loads only from files, and patches transformers when it is imported.

So one process saves the benchmark's model, and another trains it.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from finetune.bench.options import Peer
from finetune.bench.trainers import PeerTrainer
from finetune.bench.workload import Workload
from finetune.config import Config
from finetune.distributed import join_group
from finetune.models import wrap_model
from finetune.models.lora import ADAPTER, add_adapters
from finetune.optim.adamw import allocate_state, make_adamw
from finetune.training.throughput import Throughput
from finetune.utils.device import peak_flops

SPECIAL_TOKENS = ("unk_token", "bos_token", "eos_token", "pad_token")


class SavedModel(NamedTuple):
    folder: str
    throughput: Throughput
    lora_targets: list[str]  # the last parts of the adapted layers' paths
    lora_alpha: int


def save_model(config: Config, workload: Workload, folder: Path) -> SavedModel:
    """Save the model in bf16, with a stand-in for the tokenizer that Unsloth insists on loading."""
    device = join_group().device
    model = workload.model(config, device)
    for weight in model.parameters():  # Random weights overlap in memory, and safetensors refuses.
        weight.data = weight.data.to(torch.bfloat16, copy=True)
    model.save_pretrained(folder)
    tokens = {role: f"<{role}>" for role in SPECIAL_TOKENS}
    words = WordLevel({token: i for i, token in enumerate(tokens.values())}, tokens["unk_token"])
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **tokens).save_pretrained(folder)
    if config.lora.rank:
        add_adapters(model, config.lora, config.train.seed)
    adapted = {path: m for path, m in model.named_modules() if hasattr(m, "lora_alpha")}
    return SavedModel(
        str(folder),
        Throughput(wrap_model(model), peak_flops(device)),
        sorted({path.rpartition(".")[2] for path in adapted}),
        next((layer.lora_alpha[ADAPTER] for layer in adapted.values()), 0),
    )


class UnslothTrainer(PeerTrainer):
    """Trains Unsloth's model at its fastest: in bf16, and without activation checkpointing."""

    def __init__(self, config: Config, saved: SavedModel, peer: Peer) -> None:
        from unsloth import FastLanguageModel

        self.config, self.peer, self.device = config, peer, join_group().device
        self.dtype, self.autocasts, self.throughput = torch.bfloat16, True, saved.throughput
        model, _ = FastLanguageModel.from_pretrained(
            saved.folder,
            max_seq_length=config.data.max_length,
            dtype=self.dtype,
            load_in_4bit=False,
            full_finetuning=not config.lora.rank,
            use_gradient_checkpointing=False,
        )
        if config.lora.rank:
            model = FastLanguageModel.get_peft_model(
                model,
                r=config.lora.rank,
                target_modules=saved.lora_targets,
                lora_alpha=saved.lora_alpha,
                lora_dropout=config.lora.dropout,
                use_gradient_checkpointing=False,
                random_state=config.train.seed,
            )
        FastLanguageModel.for_training(model, use_gradient_checkpointing=False)
        self.model = self._forward = model
        self.attention_choices = ["unsloth"]
        self.use_attention("unsloth")
        self.optimizer = make_adamw(model, config)
        allocate_state(self.optimizer)

    def use_attention(self, name: str) -> None:
        self.attention = name

    def describe_kernels(self) -> str:
        return "its own kernels and attention, without activation checkpointing"
