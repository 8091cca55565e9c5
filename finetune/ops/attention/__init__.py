"""Causal attention over packed rows. A backend is one file and one line in BACKENDS."""

from finetune.ops.attention.base import Backend, Problem
from finetune.ops.attention.cudnn import Cudnn
from finetune.ops.attention.flash import Flash
from finetune.ops.attention.flex import Flex
from finetune.ops.attention.pytorch import Eager
from finetune.ops.attention.sdpa import Sdpa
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
