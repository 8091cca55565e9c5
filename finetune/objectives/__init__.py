"""Training objectives. Each defines a loss twice: for the fast path, and as an fp32 reference."""

from finetune.objectives.base import Objective
from finetune.objectives.supervised import SupervisedObjective

__all__ = ["Objective", "SupervisedObjective"]
