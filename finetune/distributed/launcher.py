"""Warn of the options of `accelerate launch` that a run ignores. docs/accelerate.md lists them."""

import logging
import math
import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
from accelerate.utils import str_to_bool

from finetune.config import Config
from finetune.distributed.group import Group
from finetune.utils.device import resolve_precision
from finetune.utils.text import printable

log = logging.getLogger(__name__)

# The launcher passes an option on in a variable of its own name, or with ACCELERATE_ before it.
# These are the exceptions.
_VARIABLES = {
    "debug": "ACCELERATE_DEBUG_MODE",
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
}
_FP8_DEFAULTS: dict[str, list[object]] = {
    "fp8_backend": ["ao"],
    "fp8_format": ["hybrid"],
    "fp8_margin": [0],
    "fp8_interval": [1],
    "fp8_use_autocast_during_eval": [False],
    **{f"fp8_override_{matmul}": [False] for matmul in ("fprop", "dgrad", "wgrad")},
    # These three have a short name as a flag, and a long one in a config file.
    **{f"fp8_amax_history_{word}": [1024] for word in ("len", "length")},
    **{f"fp8_amax_compute_{word}": ["most_recent"] for word in ("algo", "algorithm")},
    **{f"fp8_{word}_level": ["o2"] for word in ("opt", "optimization")},
}


def check_launcher_options(config: Config, group: Group) -> None:
    """Log one warning that names each launcher option that the user set and the run ignores."""
    if not group.is_main:
        return
    flags, lines = _launcher_flags(), []
    for advice, options in _expected_values(config, group).items():
        ignored = []
        for option, expected in options.items():
            prefix = "" if option.startswith(("fsdp", "parallelism")) else "ACCELERATE_"
            text = os.environ.get(_VARIABLES.get(option, prefix + option.upper()))
            if (text := text or flags.get(option)) and _parse(text) not in (*expected, "none"):
                ignored.append(f"--{option}={printable(text[:60])}")
        if ignored:
            lines.append(f"  {', '.join(ignored)}: {advice}.")
    if lines:
        log.warning("these options of accelerate launch are ignored:\n%s", "\n".join(lines))


def _expected_values(config: Config, group: Group) -> dict[str, dict[str, list[object]]]:
    """Return the options, grouped by their advice, each with the values that need no warning.

    Those values are the launcher's default and any that describes what the run does anyway.
    """
    train, memory, world_size = config.train, config.memory, group.world_size
    usual_precision = resolve_precision("auto", group.device)
    precision = usual_precision if train.precision == "auto" else train.precision
    # `auto` also needs a model that is on the fast path, which is not known this early.
    can_compile = group.device.type == "cuda" and train.fast_path
    compiled = can_compile if train.compile == "auto" else train.compile
    rows = train.batch_size if train.micro_batch_size == "auto" else train.micro_batch_size
    micro_batches = math.ceil(train.batch_size / (rows * world_size))
    is_ddp = config.distributed.strategy == "ddp"
    return {
        f"the launcher started only {world_size}. Several processes need --multi_gpu": {
            "num_processes": [world_size],
        },
        f"set train.precision. This run uses {precision}": {"mixed_precision": [False, precision]},
        f"set train.batch_size ({train.batch_size}), which counts all GPUs and micro-batches": {
            "gradient_accumulation_steps": [1, micro_batches],
        },
        f"set train.max_grad_norm ({train.max_grad_norm:g})": {
            "gradient_clipping": [train.max_grad_norm],
        },
        "set train.compile=true, which compiles each block with inductor": {
            "dynamo_backend": [False, compiled and "inductor"],
            "dynamo_use_fullgraph": [False, compiled and train.fast_path],
            "dynamo_use_regional_compilation": [False, compiled],
        },
        "no key. Blocks compile in the default mode, with static shapes": {
            "dynamo_mode": ["default"],
            "dynamo_use_dynamic": [False],
        },
        "set distributed.strategy: fsdp shards over all processes, and ddp over none": {
            "use_fsdp": [False, not is_ddp],
            "fsdp_sharding_strategy": [1, "full_shard", "no_shard" if is_ddp else 1],
            "fsdp_reshard_after_forward": [1, "full_shard", "no_shard" if is_ddp else 1],
            "parallelism_config_dp_replicate_size": [1, world_size if is_ddp else 1],
            "parallelism_config_dp_shard_size": [1, 1 if is_ddp else world_size],
            "zero_stage": [0],
            "deepspeed_config_file": [],
        },
        "set memory.checkpointing=true": {
            "fsdp_activation_checkpointing": [False, memory.checkpointing is True],
        },
        "set memory.offload, which moves optimizer state and activations, but not weights": {
            "fsdp_offload_params": [False],
            "fsdp_activation_checkpointing_offload": [False, memory.offloads("activations")],
            "offload_optimizer_device": ["cpu"] if memory.offloads("optimizer") else [],
            "offload_param_device": [],
        },
        "no key. FSDP2 shards each transformer block, with its default prefetching": {
            "fsdp_version": [1, 2],
            "fsdp_auto_wrap_policy": ["transformer_based_wrap"],
            "fsdp_transformer_layer_cls_to_wrap": [],
            "fsdp_min_num_params": [1e8],
            "fsdp_ignored_modules": [],
            "fsdp_backward_prefetch": ["backward_pre"],
            "fsdp_forward_prefetch": [False],
            "fsdp_use_orig_params": [True],
        },
        "no key. Rank 0 loads the weights and broadcasts them": {
            "fsdp_cpu_ram_efficient_loading": [True],
            "fsdp_sync_module_states": [True],
        },
        "no key. Checkpoints are sharded, and the final model is saved whole": {
            "fsdp_state_dict_type": ["sharded_state_dict"],
        },
        "no key. There is no tensor, context or sequence parallelism": {
            f"parallelism_config_{kind}_size": [1] for kind in ("tp", "cp", "sp")
        },
        "no key. train.precision=fp8 always uses torchao's tensorwise scaling": _FP8_DEFAULTS,
        "no key. It checks Accelerate's collectives, which are not used": {"debug": [False]},
    }


def _launcher_flags() -> dict[str, str]:
    """Return the word after each flag of the parent process, if that is `accelerate launch`.

    The launcher drops some flags without a word: `--gradient_accumulation_steps` and
    `--gradient_clipping` reach the environment only under DeepSpeed.
    """
    try:
        command = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:  # process 1 of a container has no parent
        return {}
    if not any(Path(word).name.startswith("accelerate") for word in command):
        return {}
    pairs = pairwise(part for word in command for part in word.split("=", 1))
    return {flag[2:].replace("-", "_"): value for flag, value in pairs if flag.startswith("--")}


def _parse(text: str) -> object:
    """Return `text` as a number if it is one or a truth value ("no" is 0), else in lower case."""
    for parse in (float, str_to_bool):
        with suppress(ValueError):
            return parse(text)
    return text.lower()
