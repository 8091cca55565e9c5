"""Plan a run for the devices that it has, or refuse it and suggest settings that would fit."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate.utils import parse_flag_from_env
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.config import Config, with_values
from finetune.data.batch import TILE, BatchShape
from finetune.data.mismatched import shape_for_mismatched
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.sampler import Sampler
from finetune.distributed import Group, ParallelStrategy
from finetune.distributed.strategy import DDPStrategy, FSDPStrategy
from finetune.memory.allocator import available_bytes
from finetune.memory.dims import ModelDims
from finetune.memory.planner import MIN_PARITY_SEQ_LEN, Hardware, Planner
from finetune.memory.sharing import choose_sharing
from finetune.models import packs
from finetune.models.load import max_positions
from finetune.utils.device import GIB, has_bf16, missing_fp8_hardware, peak_flops, resolve_precision
from finetune.utils.errors import InputError, RunError
from finetune.utils.host_memory import free_host_bytes, local_world_size
from finetune.utils.text import table

log = logging.getLogger(__name__)

STRATEGIES = {kind.name: kind for kind in (ParallelStrategy, DDPStrategy, FSDPStrategy)}
LORA = {"lora.rank": 16}
QLORA = LORA | {"model.quantization": "nf4"}
BF16, EIGHT_BIT = {"train.weight_dtype": "bf16"}, {"train.optimizer_state": "8bit"}
OFFLOAD = {"memory.offload": "auto"}
NF4_TEACHER = {"distill.quantization": "nf4"}
MAX_HOST_FILL = 0.9
# The settings to suggest, with their effects. The ones that change the result least come first.
MEMORY_OPTIONS: tuple[tuple[dict[str, Any], str], ...] = (
    ({}, "the same result"),
    ({"distributed.strategy": "fsdp"}, "the same result"),
    (OFFLOAD, "the same result"),
    (EIGHT_BIT, "rounds the optimizer's state"),
    (BF16, "rounds the weights"),
    (BF16 | EIGHT_BIT, "rounds the weights and the optimizer's state"),
    (BF16 | OFFLOAD, "rounds the weights"),
    (LORA, "trains adapters only"),
    (QLORA, "trains adapters on 4-bit weights"),
    (QLORA | OFFLOAD, "trains adapters on 4-bit weights"),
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
    had_sharing: bool | None = None,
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
        local_world_size=group.on_main(local_world_size),
    )
    if hardware.on_gpu:
        capability = min(group.all_gather(torch.cuda.get_device_capability(device)))
        hardware = hardware._replace(capability=capability)
    dims, shape = ModelDims.of(hf_model, config), row_shape(config, corpus, hf_model.config)
    rows = min(config.train.batch_size, len(corpus.train))
    if config.train.objective == "kto" and rows * int(corpus.train.sizes.max()) < 2:
        raise InputError(
            "train.batch_size: kto needs several examples in a step, to estimate its reference "
            "point. Raise it."
        ).shared()
    steps = Sampler(corpus.train, config.train).steps
    planner = Planner(config, dims, checkpoint_dtype, hardware, shape, rows, steps)
    # Weights that are loaded already will leave the host's memory again.
    is_loaded = not any(weight.is_meta for weight in hf_model.parameters())
    free = free_host_bytes() + planner.estimator.model_loading_bytes * is_loaded
    planner = with_host_memory(planner, min(group.all_gather(free)))
    require_supported(planner)
    planner = choose_sharing(planner, corpus, had_sharing)
    require_fit(planner)
    return planner


def row_shape(config: Config, corpus: Corpus, architecture: PreTrainedConfig) -> BatchShape:
    """Return the shape in which the model runs one of the corpus's rows."""
    if config.train.objective == "kto":
        return shape_for_mismatched(corpus, max_positions(architecture))
    shape = corpus.shape(1)
    if config.group_size == 1 or packs(architecture, config.train.fast_path):
        return shape
    seq_len = min(shape.max_seqlen + -shape.max_seqlen % TILE, corpus.max_length)
    return BatchShape(config.group_size, seq_len, shape.max_seqlen, 1)


def require_fit(planner: Planner) -> None:
    if not planner.fits:
        advice = format_suggestions([suggestion._asdict() for suggestion in suggestions(planner)])
        raise RunError(
            f"out of memory: this run needs at least {needed_gib(planner):.2f} GiB, and "
            f"{describe_memory_limit(planner)}. {describe_host_limit(planner)}{advice}"
        ).shared()


def with_host_memory(planner: Planner, free_bytes: int) -> Planner:
    usable = max(int(MAX_HOST_FILL * free_bytes), 1)
    return replace(planner, hardware=planner.hardware._replace(host_bytes=usable))


def require_fp8_hardware(config: Config, device: torch.device) -> None:
    for name, section in (("model", config.model), ("distill", config.distill)):
        if section.quantization == "fp8" and (reason := missing_fp8_hardware(device)):
            raise InputError(f"{name}.quantization: fp8 {reason}. Use none or nf4.").shared()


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


def describe_host_limit(planner: Planner) -> str:
    """Say how much host memory would let a run fit that does not, or return an empty string."""
    ample = replace(planner, hardware=planner.hardware._replace(host_bytes=None))
    if planner.fits or not ample.fits:
        return ""
    needed = ample.host_bytes(ample.best) / MAX_HOST_FILL
    return f"It would fit by offloading, with {needed / GIB:.1f} GiB of free host memory. "


def require_host_memory(planner: Planner) -> None:
    needed, usable = planner.host_bytes(planner.best), planner.hardware.host_bytes or math.inf
    if needed <= usable:
        return
    estimator = planner.estimator
    if needed == estimator.loading_bytes and needed > 2 * estimator.model_loading_bytes:
        cause, fix = "distill.teacher: loading it", "Set distill.quantization=nf4"
    elif needed == estimator.loading_bytes:
        cause, fix = "model.name: loading it", "Set lora.rank=16"
    elif estimator.offloaded_bytes(planner.best):
        cause, fix = "memory.offload: it", "Set memory.offload=auto or train.optimizer_state=8bit"
    else:
        cause, fix = "model.name: saving it", "Set lora.rank=16 or train.weight_dtype=bf16"
    raise RunError(
        f"{cause} needs {needed / MAX_HOST_FILL / GIB:.1f} GiB of host memory, and "
        f"{usable / MAX_HOST_FILL / GIB:.1f} are free. {fix}, or use a larger machine."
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
    return math.ceil(100 * planner.least_bytes(planner.smallest) / GIB) / 100


def more_memory(planner: Planner) -> dict[str, float] | None:
    """Return the memory in which the run would be fastest and its speed there, if that is more."""
    gain = planner.more_memory() if planner.fits else None
    return gain and {"gib": gain[0] / GIB, "speed_ratio": gain[1]}


def describe_gain(gain: Mapping[str, float] | None) -> str:
    """Put the result of `more_memory` in words."""
    if not gain:
        return "more memory would gain less than 1%"
    ratio = gain["speed_ratio"]
    faster = f"{ratio - 1:.0%} faster" if ratio < 2 else f"{ratio:.1f} times as fast"
    return f"{gain['gib']:.1f} GiB would make it {faster}"


def suggestions(planner: Planner) -> list[Suggestion]:
    """Return the settings with which a run that is too large would fit, without their supersets."""
    config = planner.config
    current = {
        f"{section}.{key}": value
        for section in ("model", "train", "lora", "memory", "distributed", "distill")
        for key, value in vars(getattr(config, section)).items()
    }
    auto = dict.fromkeys(("train.micro_batch_size", "memory.checkpointing"), "auto")
    auto |= {"train.cuda_graphs": "auto"} if config.train.cuda_graphs is True else {}
    fitting: list[Suggestion] = []
    for option, effect in _memory_options(planner):
        wanted = auto | option | ({"lora.rank": config.lora.rank} if config.lora.rank else {})
        settings = {key: value for key, value in wanted.items() if current[key] != value}
        changed = replace(planner, config=with_values(config, settings))
        is_new = not any(earlier.settings.items() <= settings.items() for earlier in fitting)
        if is_new and _can_run(changed) and changed.fits:
            slower = ", slower" * bool(changed.best.offload)
            fitting.append(Suggestion(settings, needed_gib(changed), effect + slower))
    per_row = config.group_size // planner.shape.batch_size
    length = planner.shape.seq_len // per_row
    while (length := length // 2) >= MIN_PARITY_SEQ_LEN:
        max_seqlen = min(length, planner.shape.max_seqlen)
        shape = replace(planner.shape, seq_len=per_row * length, max_seqlen=max_seqlen)
        if (shorter := replace(planner, shape=shape, trees=None)).fits:
            settings = {"data.max_length": length}
            return [*fitting, Suggestion(settings, needed_gib(shorter), "cuts longer examples")]
    return fitting


def _memory_options(planner: Planner) -> list[tuple[dict[str, Any], str]]:
    """Return `MEMORY_OPTIONS`, and then the same with a 4-bit teacher if that is an option."""
    teacher, options = planner.estimator.teacher, list(MEMORY_OPTIONS)
    if not teacher or teacher.quantization not in ("none", "fp8"):
        return options
    for option, effect in MEMORY_OPTIONS:
        others = "" if effect == "the same result" else f", and {effect}"
        options.append((NF4_TEACHER | option, f"rounds the teacher to 4 bits{others}"))
    return options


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
