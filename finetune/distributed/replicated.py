"""DDP: every process has all weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from finetune.distributed.group import require_backend
from finetune.distributed.strategy import Placement
from finetune.models import Family


class Replicated(Placement):
    name = "ddp"
    can_retry = False

    def wrap(self, model: Family) -> nn.Module:
        require_backend(self.device)
        return DistributedDataParallel(
            model,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=not model.fused,  # such as an expert that got no token
        )

    @contextmanager
    def accumulating(self, wrapped: Any, last: bool) -> Iterator[None]:
        # The compiler would split each block at the buckets' borders. A block is small enough.
        with (
            torch._dynamo.config.patch(optimize_ddp=False),
            nullcontext() if last else wrapped.no_sync(),
        ):
            yield
