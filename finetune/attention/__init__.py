"""Causal attention over packed rows. A backend is one file and one line in BACKENDS."""

from finetune.attention.base import Backend, Problem
from finetune.attention.cudnn import Cudnn
from finetune.attention.eager import Eager
from finetune.attention.flash import Flash
from finetune.attention.flex import Flex
from finetune.attention.sdpa import Sdpa
from finetune.attention.xformers import Xformers

BACKENDS: dict[str, type[Backend]] = {
    "cudnn": Cudnn,
    "flash": Flash,
    "flex": Flex,
    "xformers": Xformers,
    "sdpa": Sdpa,
    "eager": Eager,
}

__all__ = ["BACKENDS", "Backend", "Problem"]
