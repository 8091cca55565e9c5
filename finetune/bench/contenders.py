"""The two training loops. Each returns the metrics of its steps, and what it chose."""

import time
from typing import Any

import torch

from finetune.batch import count_tokens, count_trained, micro_batches
from finetune.bench.workload import random_corpus, random_model
from finetune.config import Config, with_values
from finetune.data.sample import Sampler
from finetune.device import synchronize
from finetune.distributed import join_group
from finetune.history import Metrics
from finetune.memory.allocator import MemoryMeter, probe_allocator
from finetune.optim import learning_rate, make_adamw, set_learning_rate
from finetune.prepare import prepare
from finetune.trainer import Trainer

Result = tuple[list[Metrics], dict[str, Any]]
NO_SAVERS = {
    "train.weight_dtype": "fp32",
    "train.optimizer_state": "fp32",
    "lora.rank": 0,
    "memory.offload": "none",
}


def run_ours(config: Config, shape: str, lengths: str, expandable_requested: bool) -> Result:
    group = join_group()
    if group.device.type == "cuda":
        probe_allocator(group.device, expandable_requested)
    corpus = random_corpus(lengths, config)
    model = random_model(shape, config, group.device)
    prepared = prepare(config, corpus, model, group)
    trainer = Trainer(config, corpus, prepared)
    trainer.train()
    records, spent = trainer.history.records, trainer.history.parity_seconds
    checks = [record["parity/seconds"] for record in records if "parity/seconds" in record]
    share = spent / (spent + trainer.history.training_seconds)
    return records, prepared.choices | {"parity_seconds": checks, "parity_share": share}


def run_transformers(config: Config, shape: str, lengths: str, micro_batch_size: int) -> Result:
    """The stock model and loss with SDPA: fp32 weights, bf16 autocast, fused AdamW, clipping."""
    device = join_group().device
    corpus = random_corpus(lengths, config)
    batch_shape = corpus.shape(micro_batch_size)
    config = with_values(config, NO_SAVERS)
    model = random_model(shape, config, device).to(device).train()
    model.set_attn_implementation("sdpa")
    optimizer = make_adamw(model, config)
    sampler = Sampler(corpus.train, config.train)
    memory = MemoryMeter(device)
    records = []
    for step in range(1, sampler.steps + 1):
        start = time.perf_counter()
        rows = sampler.rows(step)
        total = torch.zeros((), device=device)
        for batch, _ in micro_batches(rows, batch_shape, device):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(
                    input_ids=batch.input_ids,
                    # Only packed rows get positions, and with them a mask, which is slower.
                    position_ids=batch.positions if batch_shape.packed else None,
                    labels=batch.targets,
                    shift_labels=batch.targets,
                    num_items_in_batch=count_trained(rows),
                    use_cache=False,
                ).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.max_grad_norm or torch.inf)
        set_learning_rate(optimizer, learning_rate(step, sampler.steps, config.train))
        optimizer.step()
        optimizer.zero_grad()
        synchronize(device)
        speed = count_tokens(rows) / (time.perf_counter() - start)
        records.append(
            {"step": step, "train/loss": total.item(), "perf/tokens_per_s": speed}
            | memory.metrics()
        )
    choices = {"precision": "bf16", "block_precision": "bf16", "attention": "sdpa"}
    return records, choices | {"micro_batch_size": micro_batch_size, "checkpointing": 0}
