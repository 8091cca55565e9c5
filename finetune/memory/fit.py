"""Fit a run to its devices: where the weights go, and the micro-batches to try."""

import logging
import math

from accelerate.utils import parse_flag_from_env

from finetune.config import Config, with_values
from finetune.data.corpus import Corpus
from finetune.device import resolve_precision
from finetune.distributed import Group, Placement
from finetune.distributed.replicated import Replicated
from finetune.distributed.sharded import Sharded
from finetune.memory.allocator import available_bytes
from finetune.memory.plan import Footprint, Plan, candidate_plans
from finetune.model import Family

log = logging.getLogger(__name__)


def choose_placement(config: Config, corpus: Corpus, model: Family, group: Group) -> Placement:
    wanted = config.distributed.strategy
    shard, why = wanted == "fsdp", "distributed.strategy asks"
    if wanted == "auto":
        if parse_flag_from_env("ACCELERATE_USE_FSDP"):
            shard, why = True, "the launcher asks"
        elif group.size == 1:
            return Placement(group)
        else:
            replicated, available = (
                _footprint(config, corpus, model, Replicated(group)),
                _room(group),
            )
            shard = available is not None and not replicated.fits(Plan(1, False), available)
            why = f"the model {'does not fit' if shard else 'fits'} on one device"
    placement = (Sharded if shard else Replicated)(group)
    log.info("processes: %d, with %s, as %s", group.size, placement.name, why)
    if idle := -config.train.batch_size % group.size:
        log.warning(
            "train.batch_size: %d rows do not split evenly over %d processes. %d take no longer",
            config.train.batch_size,
            group.size,
            config.train.batch_size + idle,
        )
    return placement


def plans_for(
    config: Config, corpus: Corpus, model: Family, placement: Placement, compiled: bool
) -> list[Plan]:
    footprint, group = _footprint(config, corpus, model, placement), placement.group
    # Other blocks keep their rounded weights for the backward pass, which would be a whole model.
    keeps_casts = footprint.half_precision and not (model.fused and compiled)
    if placement.sharded and keeps_casts and config.memory.checkpointing == "auto":
        config = with_values(config, {"memory.checkpointing": True})
    step_rows = math.ceil(min(config.train.batch_size, len(corpus.train)) / group.size)
    return candidate_plans(config, step_rows, footprint, _room(group))


def _footprint(config: Config, corpus: Corpus, model: Family, placement: Placement) -> Footprint:
    half = resolve_precision(config.train.precision, placement.device) != "fp32"
    length = corpus.shape(1).length
    return Footprint(placement.weight_bytes(model), model.layers, model.width, length, half)


def _room(group: Group) -> int | None:
    """On the GPU that has the least. None on a CPU."""
    return min(group.gather(available_bytes(group.device))) if group.device.type == "cuda" else None
