"""Choose the library for Hopper's matmuls with epilogues, which apply a function to each result."""

from functools import cache
from importlib import metadata

# The flash4 extra installs this version. quack's interface for epilogues is not stable.
QUACK_VERSION = "0.6.4"


@cache
def fastest_library() -> str:
    """Return quack, whose matmuls run on during an epilogue, if it is installed, or else Triton."""
    versions = [package.version for package in metadata.distributions(name="quack-kernels")]
    return "quack" if versions[:1] == [QUACK_VERSION] else "Triton"
