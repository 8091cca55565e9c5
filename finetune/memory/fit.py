"""Fit a run to the devices that it has, or refuse it."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate.utils import parse_flag_from_env
from transformers import PreTrainedModel

from finetune.config import Config, with_values
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group, ParallelStrategy
from finetune.distributed.strategy import DDPStrategy, FSDPStrategy
from finetune.memory.allocator import available_bytes
from finetune.memory.dims import ModelDims
from finetune.memory.planner import RESERVED, SHORTEST_CHECK, Hardware, Planner
from finetune.utils.device import GIB, has_bf16, peak_flops, resolve_precision
from finetune.utils.errors import InputError, RunError
from finetune.utils.host_memory import free_host_bytes, local_world_size
from finetune.utils.text import table

log = logging.getLogger(__name__)


STRATEGIES = {kind.name: kind for kind in (ParallelStrategy, DDPStrategy, FSDPStrategy)}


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
        group.world_size,
        parse_flag_from_env("ACCELERATE_USE_FSDP"),
        group.on_main(lambda: peak_flops(device)),
    )
    dims = ModelDims.of(stock, config)
    rows = min(config.train.batch_size, len(corpus.train))
    planner = Planner(config, dims, published, hardware, corpus.shape(1), rows)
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
    needed = planner.footprint.offloaded_bytes(planner.plans()[0]) * local_world_size()
    if needed > (free := free_host_bytes()):
        raise RunError(
            f"memory.offload: it needs {needed / GIB:.1f} GiB of host memory, and "
            f"{free / GIB:.1f} are free. Set train.optimizer_state=8bit, or use a larger machine."
        )


def choose_strategy(planner: Planner, group: Group) -> ParallelStrategy:
    name, why = planner.strategy
    if name == ParallelStrategy.name:
        return ParallelStrategy(group)
    log.info("processes: %d, with %s, as %s", group.world_size, name, why)
    batch_size = planner.config.train.batch_size
    if idle := -batch_size % group.world_size:
        log.warning(
            "train.batch_size: %d rows do not split evenly over %d processes. %d take no longer",
            batch_size,
            group.world_size,
            batch_size + idle,
        )
    return STRATEGIES[name](group)


def _room(group: Group) -> int | None:
    """On the GPU that has the least. None on a CPU."""
    return (
        min(group.all_gather(available_bytes(group.device)))
        if group.device.type == "cuda"
        else None
    )


SUGGESTED_RANK = 16
LORA = {"lora.rank": SUGGESTED_RANK}
QLORA = LORA | {"model.quantization": "nf4"}
BF16, EIGHT_BIT = {"train.weight_dtype": "bf16"}, {"train.optimizer_state": "8bit"}
OFFLOAD = {"memory.offload": "all"}
# Those that change the result least come first.
MEMORY_OPTIONS: tuple[tuple[dict[str, Any], str], ...] = (
    ({}, "the same result"),
    ({"distributed.strategy": "fsdp"}, "the same result"),
    ({"memory.offload": "optimizer"}, "the same result, slower"),
    (OFFLOAD, "the same result, slower"),
    (EIGHT_BIT, "rounds the optimizer's state"),
    (BF16, "rounds the weights"),
    (BF16 | EIGHT_BIT, "rounds the weights and the optimizer's state"),
    (BF16 | OFFLOAD, "rounds the weights, slower"),
    (LORA, "trains adapters only"),
    (QLORA, "trains adapters on 4-bit weights"),
    (QLORA | OFFLOAD, "trains adapters on 4-bit weights, slower"),
)


class Suggestion(NamedTuple):
    settings: dict[str, Any]
    needed_gib: float
    effect: str


def needed_gib(planner: Planner) -> float:
    """The least limit under which the planner would start, rounded up."""
    roomless = replace(planner, hardware=planner.hardware._replace(room=1))
    peak = planner.footprint.estimate(planner.smallest, roomless.checked_length).peak
    return math.ceil(100 * RESERVED * peak / GIB) / 100


def suggestions(planner: Planner) -> list[Suggestion]:
    """None of them contains another."""
    found: list[Suggestion] = []
    for settings, effect, changed in _variants(planner):
        is_new = not any(earlier.settings.items() <= settings.items() for earlier in found)
        if is_new and changed.fits:
            found.append(Suggestion(settings, needed_gib(changed), effect))
    return found


def _variants(planner: Planner) -> Iterator[tuple[dict[str, Any], str, Planner]]:
    config = planner.config
    current = {
        f"{section}.{key}": value
        for section in ("model", "train", "lora", "memory", "distributed")
        for key, value in vars(getattr(config, section)).items()
    }
    unpinned = dict.fromkeys(("train.micro_batch_size", "memory.checkpointing"), "auto")
    for saver, effect in MEMORY_OPTIONS:
        wanted = unpinned | saver | ({"lora.rank": config.lora.rank} if config.lora.rank else {})
        settings = {key: value for key, value in wanted.items() if current[key] != value}
        changed = replace(planner, config=with_values(config, settings))
        if _can_run(changed):
            yield settings, effect, changed
    length = planner.shape.seq_len // 2
    while length >= SHORTEST_CHECK:
        settings = {"data.max_length": length}
        longest = min(length, planner.shape.max_seqlen)
        shape = replace(planner.shape, seq_len=length, max_seqlen=longest)
        if (shorter := replace(planner, shape=shape)).fits:
            yield settings, "cuts longer examples", shorter
            return
        length //= 2


def _can_run(planner: Planner) -> bool:
    config, hardware = planner.config, planner.hardware
    if planner.refusal or (planner.strategy[0] == "fsdp" and not planner.dims.blocks):
        return False
    if config.lora.rank and not planner.dims.linears:
        return False
    return hardware.precision != "fp16" or config.train.weight_dtype != "bf16"


def list_suggestions(found: Sequence[Mapping[str, Any]]) -> str:
    """Each is a `Suggestion` as a dict."""
    lines = [
        (
            " ".join(f"{key}={value}" for key, value in one["settings"].items()),
            f"{one['needed_gib']:.2f} GiB",
            one["effect"],
        )
        for one in found
    ]
    return f"These settings would fit:\n{table(lines)}" if lines else "No setting would fit."


def explain(planner: Planner, room: str) -> str:
    """`room` says what limits the memory."""
    cure = list_suggestions([one._asdict() for one in suggestions(planner)])
    return f"this run needs at least {needed_gib(planner):.2f} GiB, and {room}. {cure}"
