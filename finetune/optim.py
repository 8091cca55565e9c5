"""AdamW on fp32 weights, and the learning-rate schedule."""

import math

import torch
from torch import nn

from finetune.config.schema import TrainConfig


def make_adamw(model: nn.Module, config: TrainConfig) -> torch.optim.AdamW:
    """Weight decay is for matrices; biases and norms have none."""
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def allocate_state(optimizer: torch.optim.AdamW) -> None:
    """Make a new optimizer's gradients and moments now, through a step that moves nothing."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    set_learning_rate(optimizer, 0.0)
    optimizer.step()
    set_updates(optimizer, 0)


def ensure_state(optimizer: torch.optim.AdamW) -> None:
    if not optimizer.state:
        allocate_state(optimizer)


def set_updates(optimizer: torch.optim.AdamW, updates: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(updates)


def learning_rate(step: int, steps: int, config: TrainConfig) -> float:
    """The rate of `step`, counted from 1. Neither the first nor the last step has a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    shapes = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return config.lr * shapes.get(config.schedule, 1.0)
