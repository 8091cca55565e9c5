"""The optimizer that a config asks for, and the learning-rate schedule."""

import math
from typing import Any

import torch
from torch import nn

from finetune.compact_adamw import CompactAdamW
from finetune.config.schema import Config, TrainConfig
from finetune.device import synchronize


def make_adamw(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    """Weight decay is for matrices; biases and norms have none."""
    weights, train = [w for w in model.parameters() if w.requires_grad], config.train
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    offload = config.memory.offloads("optimizer")
    if config.trains_in_bf16 or config.moments != "fp32" or offload:
        compiled = weights[0].is_cuda and train.compile is not False
        return CompactAdamW(groups, train, config.moments, offload, compiled)
    return torch.optim.AdamW(groups, train.lr, train.betas, train.eps, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Make a new optimizer's gradients and moments now, through a step that moves nothing."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    set_learning_rate(optimizer, 0.0)
    optimizer.step()
    set_updates(optimizer, 0)
    synchronize(weights[0].device)  # offloaded moments are still on their way to the host


def ensure_state(optimizer: torch.optim.Optimizer) -> None:
    if not optimizer.state:
        allocate_state(optimizer)


def set_updates(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(updates)


def learning_rate(step: int, steps: int, config: TrainConfig) -> float:
    """The rate of `step`, counted from 1. Neither the first nor the last step has a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    shapes = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return config.lr * shapes.get(config.schedule, 1.0)
