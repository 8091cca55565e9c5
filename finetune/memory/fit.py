"""Fit a run to the devices that it has, or refuse it."""

import logging

import torch
from accelerate.utils import parse_flag_from_env
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group, Placement
from finetune.distributed.replicated import Replicated
from finetune.distributed.sharded import Sharded
from finetune.memory.advice import explain
from finetune.memory.allocator import GIB, available_bytes
from finetune.memory.dims import Anatomy
from finetune.memory.planner import Hardware, Planner
from finetune.utils.device import has_bf16, peak_flops, resolve_precision
from finetune.utils.errors import InputError, RunError
from finetune.utils.host_memory import host_bytes, neighbours

log = logging.getLogger(__name__)

PLACEMENTS = {kind.name: kind for kind in (Placement, Replicated, Sharded)}


def plan_run(
    config: Config,
    corpus: Corpus,
    stock: PreTrainedModel,
    published: torch.dtype | None,
    group: Group,
) -> Planner:
    """`stock` need have no weights. Every process gets the same planner, or the same error."""
    device = group.device
    if "bf16" in (config.train.weight_dtype, config.moments) and not has_bf16(device):
        key = "weight_dtype" if config.train.weight_dtype == "bf16" else "optimizer_state"
        raise InputError(f"train.{key}: this GPU has no bf16. Use auto.").shared()
    hardware = Hardware(
        within_limit(_room(group), config),
        device.type == "cuda",
        resolve_precision(config.train.precision, device),
        group.size,
        parse_flag_from_env("ACCELERATE_USE_FSDP"),
        group.on_main(lambda: peak_flops(device)),
    )
    anatomy = Anatomy.of(stock, config)
    rows = min(config.train.batch_size, len(corpus.train))
    planner = Planner(config, anatomy, published, hardware, corpus.shape(1), rows)
    require_supported(planner)
    if not planner.fits:
        raise RunError(f"out of memory: {explain(planner, describe_room(planner))}").shared()
    return planner


def within_limit(available: int | None, config: Config) -> int | None:
    if not config.memory.limit_gib:
        return available
    limit = max(int(config.memory.limit_gib * GIB), 1)
    return min(limit, available or limit)


def describe_room(planner: Planner) -> str:
    room, limit = planner.hardware.room or 0, planner.config.memory.limit_gib
    if room == within_limit(None, planner.config):
        return f"memory.limit_gib is {limit:g}"
    return f"the GPU has {room / GIB:.2f} GiB free"


def require_supported(planner: Planner) -> None:
    if problem := planner.refusal:
        raise InputError(problem).shared()


def require_host_room(planner: Planner) -> None:
    needed = planner.footprint.offloaded_bytes(planner.plans()[0]) * neighbours()
    if needed > (free := host_bytes()):
        raise RunError(
            f"memory.offload: it needs {needed / GIB:.1f} GiB of host memory, and "
            f"{free / GIB:.1f} are free. Set train.optimizer_state=8bit, or use a larger machine."
        )


def choose_placement(planner: Planner, group: Group) -> Placement:
    name, why = planner.strategy
    if name == Placement.name:
        return Placement(group)
    log.info("processes: %d, with %s, as %s", group.size, name, why)
    batch_size = planner.config.train.batch_size
    if idle := -batch_size % group.size:
        log.warning(
            "train.batch_size: %d rows do not split evenly over %d processes. %d take no longer",
            batch_size,
            group.size,
            batch_size + idle,
        )
    return PLACEMENTS[name](group)


def _room(group: Group) -> int | None:
    """On the GPU that has the least. None on a CPU."""
    return min(group.gather(available_bytes(group.device))) if group.device.type == "cuda" else None
