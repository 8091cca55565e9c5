"""Refuse settings that `train.objective` would leave without effect, or cannot honour."""

from operator import attrgetter

from finetune.config.schema import PREFERENCE_OBJECTIVES, Config
from finetune.utils.errors import InputError

# Each key with the objectives that read it.
_OWNERS: dict[str, tuple[str, ...]] = {
    "preference.beta": PREFERENCE_OBJECTIVES,
    "preference.margin": ("simpo",),
    "preference.desirable_weight": ("kto",),
    "preference.undesirable_weight": ("kto",),
    "distill.teacher": ("distill",),
    "distill.quantization": ("distill",),
    "distill.temperature": ("distill",),
}


def require_consistent_objective(config: Config) -> None:
    objective = config.train.objective
    defaults = Config(model=config.model, data=config.data)
    for key, owners in _OWNERS.items():
        if objective not in owners and attrgetter(key)(config) != attrgetter(key)(defaults):
            raise InputError(
                f"{key}: train.objective is {objective}, which does not use it. Set "
                f"train.objective={owners[0]}, or leave {key} out."
            )
    if objective == "distill" and not config.distill.teacher:
        raise InputError("train.objective: distill needs a teacher. Set distill.teacher=MODEL.")
    if objective in PREFERENCE_OBJECTIVES and config.data.train_on == "all":
        raise InputError(
            f"data.train_on: {objective} compares answers, and cannot train on prompts. Unset it."
        )
