"""Training objectives. Each defines a loss twice: for the fast path, and as an fp32 reference."""

from finetune.config import Config
from finetune.objectives.base import Objective
from finetune.objectives.distillation import Distillation
from finetune.objectives.kto import KTO
from finetune.objectives.preference import DPO, ORPO, PreferenceObjective, SimPO
from finetune.objectives.supervised import SupervisedObjective

__all__ = [
    "Distillation",
    "Objective",
    "PreferenceObjective",
    "SupervisedObjective",
    "make_objective",
]


def make_objective(config: Config, max_seqlen: int) -> Objective:
    """Return `train.objective`, for a run whose examples may have up to `max_seqlen` tokens.

    `Distillation` needs a placed teacher, so `training.teacher` makes that one.
    """
    name, preference = config.train.objective, config.preference
    if name == "kto":
        weights = preference.desirable_weight, preference.undesirable_weight
        return KTO(config.beta, weights, max_seqlen)
    if name == "simpo":
        return SimPO(config.beta, config.margin)
    if name in ("dpo", "orpo"):
        return (DPO if name == "dpo" else ORPO)(config.beta)
    assert name == "sft"
    return SupervisedObjective()
