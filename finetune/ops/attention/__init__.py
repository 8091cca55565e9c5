"""Causal attention over packed rows. A backend is one file and one line in BACKENDS."""

from finetune.ops.attention.base import Backend, Problem
from finetune.ops.attention.pytorch import Cudnn, Eager, Flash, Flex, Sdpa
from finetune.ops.attention.xformers import Xformers

BACKENDS: dict[str, type[Backend]] = {
    "cudnn": Cudnn,
    "flash": Flash,
    "flex": Flex,
    "xformers": Xformers,
    "sdpa": Sdpa,
    "eager": Eager,
}

__all__ = ["BACKENDS", "Backend", "Problem"]
