"""Fast fine-tuning on rented GPUs, checked against the stock model in every run."""

from finetune.api import Run, train
from finetune.utils.errors import InputError, ParityError, RunError

__all__ = ["InputError", "ParityError", "Run", "RunError", "train"]
