"""Find a model's dropout, and turn it off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def has_dropout(model: nn.Module) -> bool:
    """Return True if training mode makes the model random, through dropout or router jitter."""
    return any(map(is_random_in_training, model.modules()))


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and router jitter. A model with neither keeps its mode and its graphs."""
    model.train(not has_dropout(model))
    try:
        yield
    finally:
        model.train()


def is_random_in_training(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (v for k, v in vars(module).items() if "drop" in k or k.endswith("jitter_noise"))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
