"""Choose the library that runs matmuls with fused epilogues on Hopper."""

import logging
from functools import cache
from importlib import import_module, metadata

import torch

from finetune.utils.device import is_hopper

log = logging.getLogger(__name__)

# The flash4 extra installs this version. quack's interface for epilogues is not stable.
QUACK_VERSION = "0.6.4"


@cache
def fastest_library() -> str:
    """Return "quack" if its pinned version is installed, or else "Triton", and log the choice.

    quack is faster because it overlaps one tile's epilogue with another tile's matmul.
    """
    versions = [package.version for package in metadata.distributions(name="quack-kernels")]
    if versions[:1] == [QUACK_VERSION]:
        log.info("fused matmuls: quack")
        return "quack"
    log.info("fused matmuls: Triton, as quack-kernels %s is not installed", QUACK_VERSION)
    return "Triton"


def import_library(device: torch.device) -> None:
    """Import quack now if `device` will use it, and not at its first call.

    The import registers a pytree node. A graph with FlexAttention is guarded by the number of
    those, so one that was compiled earlier would compile again, even while it is being captured.
    """
    if is_hopper(device) and fastest_library() == "quack":
        import_module(f"{__package__}.epilogues_quack")
