"""What a fused block needs to know of a stock one."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class BlockModules(NamedTuple):
    """The stock block's own modules, by what they do."""

    attention: nn.Module  # as a whole
    attention_norm: nn.Module
    qkv: tuple[nn.Module, ...]  # laid out as the family's `QKVLayout` say
    out: nn.Module
    mlp_norm: nn.Module
    up: tuple[nn.Module, ...]  # one, or a gate and what it multiplies
    activation: nn.Module
    down: nn.Module
    parallel: bool = False  # attention and the MLP read the same input
    head_norms: tuple[nn.Module, nn.Module] | None = None  # of queries and keys, before rotary
    dropouts: tuple[nn.Module, nn.Module] | None = None  # after attention, and after the MLP
    window: int | None = None  # how many tokens a token sees, itself included


def normalize(norm: Any, hidden: Tensor) -> Tensor:
    """In fp32. Any norm but a LayerNorm is one of transformers' RMS norms, which are slow."""
    if isinstance(norm, nn.LayerNorm):
        return norm(hidden)
    return torch.rms_norm(hidden.float(), norm.weight.shape, norm.weight, norm.variance_epsilon)


def hooked(modules: Iterable[nn.Module], hook: Callable[..., Any], **options: bool) -> ExitStack:
    """A context in which each of `modules` has the forward hook."""
    hooks = ExitStack()
    for module in modules:
        hooks.enter_context(module.register_forward_hook(hook, **options))
    return hooks
