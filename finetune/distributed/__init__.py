"""Distributed training: the process group, the launcher's options, and DDP or FSDP."""

from finetune.distributed.group import Group, join_group
from finetune.distributed.strategy import ParallelStrategy, local, local_offset

__all__ = ["Group", "ParallelStrategy", "join_group", "local", "local_offset"]
