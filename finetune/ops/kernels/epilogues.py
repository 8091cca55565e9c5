"""Choose the library that runs matmuls with fused epilogues on Hopper."""

import logging
from functools import cache
from importlib import metadata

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
