"""Several processes: how they agree, and how the weights are spread over them."""

from finetune.distributed.group import Group, join_group
from finetune.distributed.strategy import ParallelStrategy, local

__all__ = ["Group", "ParallelStrategy", "join_group", "local"]
