"""`finetune train`: set up the CUDA allocator and signal handlers, then import torch and train."""

from collections.abc import Callable
from typing import Any

from finetune.artifacts.ownership import require_separate_output
from finetune.config import Config
from finetune.utils.process import importing, request_expandable_segments
from finetune.utils.signals import Signals


def train(config: Config, resolve: Callable[[Config], Config] | None = None) -> dict[str, Any]:
    """Run the job, and return its summary.

    A config whose starting point is not resolved yet needs `resolve`, which may import torch.
    """
    require_separate_output(config)
    expandable_segments = config.memory.preallocate and request_expandable_segments()
    with Signals() as signals:
        with importing():
            from finetune.training.job import run_job

        if resolve:
            require_separate_output(config := resolve(config))
        return run_job(config, signals, expandable_segments)
