"""Choose the library for Hopper's matmuls with epilogues, which apply a function to each result."""

import logging
from functools import cache
from importlib import metadata

log = logging.getLogger(__name__)

# The flash4 extra installs this version. quack's interface for epilogues is not stable.
QUACK_VERSION = "0.6.4"


@cache
def fastest_library() -> str:
    """Return quack, whose matmuls run on during an epilogue, if it is installed, or else Triton."""
    versions = [package.version for package in metadata.distributions(name="quack-kernels")]
    if versions[:1] == [QUACK_VERSION]:
        log.info("fused matmuls: quack")
        return "quack"
    log.info("fused matmuls: Triton, as quack-kernels %s is not installed", QUACK_VERSION)
    return "Triton"
