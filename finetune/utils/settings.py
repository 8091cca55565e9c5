"""The allocator reads its settings once, so this module does not import torch."""

import os

VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def request_expandable_segments() -> bool:
    """Ask for one growing segment, in which freed blocks merge. The user's own setting wins."""
    if any(os.environ.get(variable) for variable in VARIABLES):
        return False
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return True
