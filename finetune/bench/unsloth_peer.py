"""Unsloth as a peer. It loads only from files, and patches transformers when it is imported.

So one process saves the benchmark's model, and another trains it.
"""

import shutil
from importlib import import_module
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
from finetune.models.load import empty_model
from finetune.models.lora import ADAPTER, add_adapters
from finetune.optim.adamw import allocate_state, make_adamw
from finetune.training.throughput import Throughput
from finetune.utils.device import GIB, peak_flops
from finetune.utils.errors import RunError
from finetune.utils.host_memory import free_host_bytes

SPECIAL_TOKENS = ("unk_token", "bos_token", "eos_token", "pad_token")


class SavedModel(NamedTuple):
    folder: str
    throughput: Throughput
    lora_targets: list[str]  # the last parts of the adapted layers' paths
    lora_alpha: int


def save_model(config: Config, workload: Workload, folder: Path) -> SavedModel:
    """Save the model in bf16, with a stand-in for the tokenizer that Unsloth insists on loading."""
    _require_room(2 * empty_model(workload.architecture(config)).num_parameters(), folder)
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


def _require_room(size: int, folder: Path) -> None:
    for place, free in (("disk", shutil.disk_usage(folder).free), ("memory", free_host_bytes())):
        if size > free:
            raise RunError(
                f"its copy of the model needs {size / GIB:.1f} GiB of the host's {place}, and "
                f"{free / GIB:.1f} are free. Keep fewer --layers."
            )


class UnslothTrainer(PeerTrainer):
    """Trains Unsloth's model in bf16, with 4-bit weights and checkpointing if the peer has them."""

    def __init__(self, config: Config, saved: SavedModel, peer: Peer) -> None:
        from unsloth import FastLanguageModel

        self.config, self.peer, self.device = config, peer, join_group().device
        self.dtype, self.autocasts, self.throughput = torch.bfloat16, True, saved.throughput
        checkpointing = "unsloth" if peer.checkpointing else False
        model, _ = FastLanguageModel.from_pretrained(
            saved.folder,
            max_seq_length=config.data.max_length,
            dtype=self.dtype,
            load_in_4bit=peer.nf4,
            full_finetuning=not config.lora.rank,
            use_gradient_checkpointing=checkpointing,
        )
        if config.lora.rank:
            model = FastLanguageModel.get_peft_model(
                model,
                r=config.lora.rank,
                target_modules=saved.lora_targets,
                lora_alpha=saved.lora_alpha,
                lora_dropout=config.lora.dropout,
                use_gradient_checkpointing=checkpointing,
                random_state=config.train.seed,
            )
        FastLanguageModel.for_training(model, use_gradient_checkpointing=checkpointing)
        self.model = self._forward = model
        self.attention_choices = ["unsloth"]
        self.use_attention("unsloth")
        self.optimizer = make_adamw(model, config)
        allocate_state(self.optimizer)

    def use_attention(self, name: str) -> None:
        self.attention = name

    def describe_kernels(self) -> str:
        # On a CPU, Unsloth may load in bf16 although it is asked for 4 bits.
        in_4_bits = any(weight.dtype == torch.uint8 for weight in self.model.parameters())
        weights = "4-bit" if in_4_bits else "bf16"
        checkpointing = "with its offloaded" if self.peer.checkpointing else "without activation"
        return f"its own kernels and attention, {weights} weights, {checkpointing} checkpointing"

    def forget_search(self) -> None:
        if self.peer.checkpointing:  # Its buffers have grown to the largest micro-batch.
            buffers = import_module("unsloth_zoo.gradient_checkpointing")
            buffers.reset_unsloth_gradient_checkpointing_buffers()
        super().forget_search()
