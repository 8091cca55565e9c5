"""Whether a model's own forward keeps packed examples apart."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from finetune.models.load import filled_model

PERIOD = 65521  # a prime, so that no two rows of a stand-in's matrix are alike
NOISE = 2e-5  # of the logits' spread: a mixture of experts rounds by the company that a token has


@torch.no_grad()
def leaks(forward: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> bool:
    """Whether the second example of a row notices a change in the first.

    `forward` takes tokens and their positions, and gives fp32 logits.
    """
    one, other = (
        forward(*torch.tensor([[[*first, 5, 6]], [[0, 1, 0, 1]]], device=device))[0, 2:]
        for first in ((1, 2), (3, 4))
    )
    return bool((one - other).abs().max() > NOISE * (one.max() - one.min()))


def is_known_to_leak(architecture: PreTrainedConfig) -> bool:
    """Before any weights are loaded, on a stand-in whose matrices all share the largest's room."""
    pattern = 0.02 * torch.randn(PERIOD, generator=torch.Generator().manual_seed(0))
    room = pattern

    def matrix(_: str, size: torch.Size) -> Tensor:
        nonlocal room
        if size.numel() > len(room):
            room = pattern.repeat(size.numel() // PERIOD + 1)
        return room[: size.numel()].view(size)

    def forward(input_ids: Tensor, positions: Tensor) -> Tensor:
        return stand_in(input_ids=input_ids, position_ids=positions, use_cache=False).logits

    stand_in = filled_model(architecture, matrix).eval()
    try:
        return stand_in._is_stateful or leaks(forward, torch.device("cpu"))
    except Exception:  # some models run only on a GPU, where the real one is tried before step 1
        return False
