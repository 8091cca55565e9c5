"""Switch dropout off for a comparison, and leave the rest of training mode on."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def _drops(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return any("drop" in k and isinstance(v, float) and v > 0 for k, v in vars(module).items())


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """A model that has no dropout stays in training mode, and so runs the very same graphs."""
    model.train()
    if any(map(_drops, model.modules())):
        for module in model.modules():
            module.training = isinstance(module, GradientCheckpointingLayer)
    try:
        yield
    finally:
        model.train()
