"""Switch dropout off for a comparison, and leave the rest of training mode on."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def _rates(module: nn.Module) -> dict[str, float]:
    """The module's own attributes that hold a rate of dropout."""
    if isinstance(module, nn.Dropout):
        return {"p": module.p} if module.p else {}
    return {k: v for k, v in vars(module).items() if "drop" in k and isinstance(v, float) and v > 0}


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """A model that has no dropout stays in training mode, and so runs the very same graphs."""
    model.train()
    # Blocks are recomputed only in training mode, so one that drops by itself loses its rates.
    blocks = {m: _rates(m) for m in model.modules() if isinstance(m, GradientCheckpointingLayer)}
    if any(map(_rates, model.modules())):
        for module in model.modules():
            module.training = module in blocks
    for block, rates in blocks.items():
        vars(block).update(dict.fromkeys(rates, 0.0))
    try:
        yield
    finally:
        for block, rates in blocks.items():
            vars(block).update(rates)
        model.train()
