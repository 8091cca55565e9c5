"""Build and step the AdamW optimizer, and compute the learning-rate schedule."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from finetune.config.schema import Config, TrainConfig
from finetune.distributed import local
from finetune.models.lora import token_rows
from finetune.optim.low_memory import LowMemoryAdamW
from finetune.utils.device import has_triton, synchronize

LARGE_WEIGHT = 2**22  # From this many elements, a weight's update is worth a launch of its own.


def make_adamw(model: nn.Module, config: Config) -> torch.optim.Optimizer:
    """Build AdamW with weight decay on matrices only, not on biases, norms or LoRA's token rows.

    Decay would pull token rows away from the frozen rows, which may all share a large offset.
    """
    weights, train = [w for w in model.parameters() if w.requires_grad], config.train
    rows = {w for name, w in model.named_parameters() if name.endswith(token_rows.PARAMETER)}
    decayed = {w for w in weights if w.ndim > 1} - rows
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w in decayed], "weight_decay": train.weight_decay},
        {"params": [w for w in weights if w not in decayed], "weight_decay": 0.0},
    ]
    offload = config.memory.offloads("optimizer")
    if config.trains_in_bf16 or config.moments != "fp32" or offload:
        compiled = weights[0].is_cuda and train.compile is not False
        return LowMemoryAdamW(groups, train, config.moments, offload, compiled)
    return torch.optim.AdamW(groups, train.lr, train.betas, train.eps, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr


@contextmanager
def capturable(optimizer: torch.optim.Optimizer) -> Iterator[bool]:
    """Let a CUDA graph capture `step_unless`, or yield False if the optimizer needs the host.

    The learning rate moves to the device for good, where a replay reads its current value.
    """
    if isinstance(optimizer, LowMemoryAdamW):
        yield False
        return
    device = optimizer.param_groups[0]["params"][0].device
    for group in optimizer.param_groups:
        group.update(lr=torch.as_tensor(group["lr"], dtype=torch.float32, device=device))
        group.update(capturable=True)
    try:
        yield True
    finally:
        for group in optimizer.param_groups:
            group.update(capturable=False)


def step_unless(skip: Tensor, optimizer: torch.optim.Optimizer, grad_scale: Tensor) -> None:
    """Step on the gradients divided by `grad_scale`, unless `skip`, and then zero them.

    `skip` and `grad_scale` are device scalars. A skipped step zeroes the gradients too.
    """
    if isinstance(optimizer, LowMemoryAdamW):
        if not skip.item():
            optimizer.grad_scale = grad_scale
            optimizer.step()
        return optimizer.zero_grad(set_to_none=False)
    found_inf = skip.float()
    done: dict[Tensor, Tensor] = {}  # the gradients of the weights that our kernel updated
    for group in optimizer.param_groups:
        if large := [weight for weight in group["params"] if _has_own_kernel(weight, optimizer)]:
            _step_large(large, optimizer, group, grad_scale, found_inf)
            done |= {weight: weight.grad for weight in large}
    # Fused AdamW reads these two attributes on the device, as it does under GradScaler.
    vars(optimizer).update(grad_scale=grad_scale, found_inf=found_inf)
    try:
        for weight in done:
            weight.grad = None  # The optimizer passes over such a weight.
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    finally:
        vars(optimizer).update(grad_scale=None, found_inf=None)
        for weight, grad in done.items():
            weight.grad = grad


def _has_own_kernel(weight: Tensor, optimizer: torch.optim.Optimizer) -> bool:
    """Return True for a large, unsharded weight on a GPU, once it has moments."""
    if weight.numel() < LARGE_WEIGHT or weight.grad is None or weight not in optimizer.state:
        return False
    is_plain = type(weight) is nn.Parameter and weight.dtype == torch.float32
    is_contiguous = weight.is_contiguous() and weight.grad.is_contiguous()
    return is_plain and is_contiguous and has_triton(weight.device)


def _step_large(
    weights: list[Any],
    optimizer: torch.optim.Optimizer,
    group: dict[str, Any],
    grad_scale: Tensor,
    found_inf: Tensor,
) -> None:
    """Update `weights`, all of one parameter group, on the Triton kernel, and count their step."""
    from finetune.ops.kernels.adamw_triton import update_and_zero

    states, lr, betas = [optimizer.state[weight] for weight in weights], group["lr"], group["betas"]
    steps = [state["step"] for state in states]
    torch._foreach_add_(steps, [1 - found_inf] * len(steps))
    step = torch.stack(steps).double().clamp(min=1)
    decay = torch.ones_like(step) * lr * group["weight_decay"]
    columns = decay, lr / (1 - betas[0] ** step), (1 - betas[1] ** step).sqrt()
    # A row of four stays aligned, so that Triton compiles one kernel for all of them.
    rows = pad(torch.stack(columns, 1).float(), (0, 1))
    for weight, state, factors in zip(weights, states, rows, strict=True):
        moments = state["exp_avg"], state["exp_avg_sq"]
        update_and_zero(
            weight, weight.grad, moments, factors, betas, group["eps"], grad_scale, found_inf
        )


def by_dtype(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """Group this rank's shards of `tensors` by dtype, as a foreach kernel takes only one."""
    lists: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        lists.setdefault(tensor.dtype, []).append(local(tensor))
    return lists.values()


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Allocate any missing gradients and moments, by a step at a learning rate of 0."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.zero_()
    set_learning_rate(optimizer, 0.0)
    optimizer.step()
    set_step_count(optimizer, 0)
    synchronize(weights[0].device)  # offloaded moments are still on their way to the host


def ensure_state(optimizer: torch.optim.Optimizer) -> None:
    if not optimizer.state:
        allocate_state(optimizer)


def set_step_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(updates)


def learning_rate(step: int, steps: int, config: TrainConfig) -> float:
    """Return the learning rate of `step`, counted from 1. Neither the first nor the last is 0."""
    if step <= (warmup := config.num_warmup_steps(steps)):
        return config.lr * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    decay = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return config.lr * decay.get(config.schedule, 1.0)
