"""Plan a run for the devices that it has, or refuse it and suggest settings that would fit."""

import logging
import math
from collections.abc import Mapping, Sequence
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
from finetune.memory.planner import MIN_PARITY_SEQ_LEN, RESERVED_PER_ALLOCATED, Hardware, Planner
from finetune.utils.device import GIB, has_bf16, missing_fp8_hardware, peak_flops, resolve_precision
from finetune.utils.errors import InputError, RunError
from finetune.utils.host_memory import free_host_bytes, local_world_size
from finetune.utils.text import table

log = logging.getLogger(__name__)

STRATEGIES = {kind.name: kind for kind in (ParallelStrategy, DDPStrategy, FSDPStrategy)}
LORA = {"lora.rank": 16}
QLORA = LORA | {"model.quantization": "nf4"}
BF16, EIGHT_BIT = {"train.weight_dtype": "bf16"}, {"train.optimizer_state": "8bit"}
OFFLOAD = {"memory.offload": "all"}
# The settings to suggest, with their effects. The ones that change the result least come first.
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


def plan_run(
    config: Config,
    corpus: Corpus,
    hf_model: PreTrainedModel,
    checkpoint_dtype: torch.dtype | None,
    group: Group,
) -> Planner:
    """Give every rank the same planner, or the same error. `hf_model` needs no weights."""
    device = group.device
    if "bf16" in (config.train.weight_dtype, config.moments) and not has_bf16(device):
        key = "weight_dtype" if config.train.weight_dtype == "bf16" else "optimizer_state"
        raise InputError(f"train.{key}: this GPU has no bf16. Use auto.").shared()
    require_fp8_hardware(config, device)
    hardware = Hardware(
        cap_at_limit(_min_available_bytes(group), config),
        device.type == "cuda",
        resolve_precision(config.train.precision, device),
        group.world_size,
        parse_flag_from_env("ACCELERATE_USE_FSDP"),
        group.on_main(lambda: peak_flops(device)),
    )
    dims = ModelDims.of(hf_model, config)
    rows = min(config.train.batch_size, len(corpus.train))
    planner = Planner(config, dims, checkpoint_dtype, hardware, corpus.shape(1), rows)
    require_supported(planner)
    if not planner.fits:
        advice = format_suggestions([suggestion._asdict() for suggestion in suggestions(planner)])
        raise RunError(
            f"out of memory: this run needs at least {needed_gib(planner):.2f} GiB, and "
            f"{describe_memory_limit(planner)}. {advice}"
        ).shared()
    return planner


def require_fp8_hardware(config: Config, device: torch.device) -> None:
    if config.model.quantization == "fp8" and (reason := missing_fp8_hardware(device)):
        raise InputError(f"model.quantization: fp8 {reason}. Use none or nf4.").shared()


def cap_at_limit(available: int | None, config: Config) -> int | None:
    """Cap `available` bytes at `memory.limit_gib`. None means unlimited."""
    if not config.memory.limit_gib:
        return available
    limit = max(int(config.memory.limit_gib * GIB), 1)
    return min(limit, available or limit)


def describe_memory_limit(planner: Planner) -> str:
    available, limit = planner.hardware.memory_bytes or 0, planner.config.memory.limit_gib
    if available == cap_at_limit(None, planner.config):
        return f"memory.limit_gib is {limit:g}"
    return f"the GPU has {available / GIB:.2f} GiB free"


def require_supported(planner: Planner) -> None:
    if reason := planner.unsupported_reason:
        raise InputError(reason).shared()


def require_host_memory(planner: Planner) -> None:
    needed = planner.estimator.offloaded_bytes(planner.plans()[0]) * local_world_size()
    if needed > (free := free_host_bytes()):
        raise RunError(
            f"memory.offload: it needs {needed / GIB:.1f} GiB of host memory, and "
            f"{free / GIB:.1f} are free. Set train.optimizer_state=8bit, or use a larger machine."
        )


def choose_strategy(planner: Planner, group: Group) -> ParallelStrategy:
    name, reason = planner.strategy
    if name == ParallelStrategy.name:
        return ParallelStrategy(group)
    log.info("processes: %d, with %s, as %s", group.world_size, name, reason)
    batch_size = planner.config.train.batch_size
    if idle := -batch_size % group.world_size:
        log.warning(
            "train.batch_size: %d rows do not split evenly over %d processes. %d take no longer",
            batch_size,
            group.world_size,
            batch_size + idle,
        )
    return STRATEGIES[name](group)


def _min_available_bytes(group: Group) -> int | None:
    if group.device.type != "cuda":
        return None
    return min(group.all_gather(available_bytes(group.device)))


def needed_gib(planner: Planner) -> float:
    """Return the lowest `memory.limit_gib` at which the run fits, rounded up to 0.01."""
    tightest = replace(planner, hardware=planner.hardware._replace(memory_bytes=1))
    peak = planner.estimate(planner.smallest, parity_seq_len=tightest.parity_seq_len).peak
    return math.ceil(100 * RESERVED_PER_ALLOCATED * peak / GIB) / 100


def suggestions(planner: Planner) -> list[Suggestion]:
    """Return the settings with which a run that is too large would fit, without their supersets."""
    config = planner.config
    current = {
        f"{section}.{key}": value
        for section in ("model", "train", "lora", "memory", "distributed")
        for key, value in vars(getattr(config, section)).items()
    }
    auto = dict.fromkeys(("train.micro_batch_size", "memory.checkpointing"), "auto")
    auto |= {"train.cuda_graphs": "auto"} if config.train.cuda_graphs is True else {}
    fitting: list[Suggestion] = []
    for option, effect in MEMORY_OPTIONS:
        wanted = auto | option | ({"lora.rank": config.lora.rank} if config.lora.rank else {})
        settings = {key: value for key, value in wanted.items() if current[key] != value}
        changed = replace(planner, config=with_values(config, settings))
        is_new = not any(earlier.settings.items() <= settings.items() for earlier in fitting)
        if is_new and _can_run(changed) and changed.fits:
            fitting.append(Suggestion(settings, needed_gib(changed), effect))
    seq_len = planner.shape.seq_len
    while (seq_len := seq_len // 2) >= MIN_PARITY_SEQ_LEN:
        max_seqlen = min(seq_len, planner.shape.max_seqlen)
        shape = replace(planner.shape, seq_len=seq_len, max_seqlen=max_seqlen)
        if (shorter := replace(planner, shape=shape)).fits:
            settings = {"data.max_length": seq_len}
            return [*fitting, Suggestion(settings, needed_gib(shorter), "cuts longer examples")]
    return fitting


def _can_run(planner: Planner) -> bool:
    config, dims = planner.config, planner.dims
    if planner.unsupported_reason or (planner.strategy[0] == "fsdp" and not dims.num_blocks):
        return False
    if config.lora.rank and not dims.lora_params_per_rank:
        return False
    return planner.hardware.precision != "fp16" or config.train.weight_dtype != "bf16"


def format_suggestions(entries: Sequence[Mapping[str, Any]]) -> str:
    """Format suggestions, each given as a dict, as a table."""
    lines = []
    for entry in entries:
        settings = " ".join(f"{key}={value}" for key, value in entry["settings"].items())
        lines.append((settings, f"{entry['needed_gib']:.2f} GiB", entry["effect"]))
    return f"These settings would fit:\n{table(lines)}" if lines else "No setting would fit."
