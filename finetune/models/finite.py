"""Refuse a base model whose weights hold NaN or infinity."""

import torch
from torch import nn

from finetune.utils.errors import InputError
from finetune.utils.text import listing


@torch.no_grad()
def require_finite_weights(model: nn.Module, name: str) -> None:
    """`name` is `model.name`. The check allocates no mask of a weight's size."""
    broken = [
        path
        for path, weight in model.named_parameters()
        if weight.numel() and not torch.stack(torch.aminmax(weight)).isfinite().all()
    ]
    if broken:
        raise InputError(
            f"model.name: the weights of {name!r} hold NaN or infinity, in {listing(broken, 3)}. "
            "Download the model again, or give a checkpoint from before its training diverged."
        )
