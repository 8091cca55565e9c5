"""Several processes: how they agree, and how the weights are spread over them."""

from finetune.distributed.group import Group, join_group
from finetune.distributed.strategy import Placement, local

__all__ = ["Group", "Placement", "join_group", "local"]
