"""`finetune plan`: what a run would choose and need, from the model's config alone."""

import math
from typing import Any

import torch

from finetune.config import Config
from finetune.data.batch import BatchShape
from finetune.memory.allocator import available_bytes
from finetune.memory.dims import ModelDims
from finetune.memory.fit import (
    describe_room,
    list_suggestions,
    needed_gib,
    require_supported,
    suggestions,
    within_limit,
)
from finetune.memory.planner import Hardware, Planner
from finetune.models.load import empty_model, load_architecture, max_positions
from finetune.utils.device import GIB, peak_flops, resolve_precision
from finetune.utils.text import printable, table

ASSUMED_GIB = 80


def plan_full_rows(config: Config, architecture: Any, hardware: Hardware) -> Planner:
    """For the worst data: examples that each fill a row."""
    length = config.data.max_length
    longest = min(length, max_positions(architecture) or length)
    shape = BatchShape(1, length, longest, math.ceil(length / longest))
    dims = ModelDims.of(empty_model(architecture), config)
    planner = Planner(config, dims, architecture.dtype, hardware, shape, config.train.batch_size)
    require_supported(planner)
    return planner


def forecast(config: Config, processes: int) -> dict[str, Any]:
    """With a limit, it plans for a GPU of that size, whatever this machine has."""
    wanted, room = config.train.precision, within_limit(None, config)
    precision: str = "bf16" if wanted == "auto" else wanted
    flops = None
    if torch.cuda.is_available():
        device = torch.device("cuda", 0)
        precision, flops = resolve_precision(wanted, device), peak_flops(device)
        room = room or available_bytes(device)
    hardware = Hardware(room or ASSUMED_GIB * GIB, True, precision, processes, flops=flops)
    planner = plan_full_rows(config, load_architecture(config.model.name), hardware)
    plan, footprint = planner.plans()[0], planner.footprint
    parts = planner.estimate(plan)
    return {
        "model": config.model.name,
        "weights": planner.dims.weights,
        "trained_weights": footprint.trained_weights,
        "memory_gib": (hardware.room or 0) / GIB,
        "memory_reason": describe_room(planner)
        if room
        else f"{ASSUMED_GIB} GiB are assumed, as there is no GPU and no memory.limit_gib",
        "processes": processes,
        "strategy": planner.strategy[0],
        "precision": precision,
        "fits": planner.fits,
        "batch_size": config.train.batch_size,
        "row_length": planner.shape.seq_len,
        "blocks": planner.dims.blocks,
        **plan._asdict(),
        "checked_length": planner.checked_length if config.parity.every else 0,
        "estimate_gib": {k: v / GIB for k, v in (parts._asdict() | {"peak": parts.peak}).items()},
        "needed_gib": needed_gib(planner),
        "offloaded_gib": footprint.offloaded_bytes(plan) / GIB,
        "checkpoint_gib": footprint.checkpoint_bytes / GIB,
        "suggestions": [] if planner.fits else [s._asdict() for s in suggestions(planner)],
    }


def render(report: dict[str, Any]) -> str:
    spread = " on each of {processes} GPUs ({strategy})" if report["processes"] > 1 else ""
    notes = {
        "activations": "{micro_batch_size} of {batch_size} rows at once, {row_length} tokens each; "
        "{checkpointing} of {blocks} blocks recomputed",
        "parity": "{checked_length} tokens of an example, in the activations' room",
        "peak": "{memory_reason}",
    }
    parts = [
        (name, f"{gib:7.2f}", notes.get(name, "").format(**report))
        for name, gib in report["estimate_gib"].items()
    ]
    title = "{model}: {weights:,} weights, {trained_weights:,} trained, in {precision}" + spread
    lines = [printable(title.format(**report)), table([("", "    GiB", ""), *parts])]
    lines.append("A checkpoint takes {checkpoint_gib:.2f} GiB of disk.".format(**report))
    if report["offloaded_gib"]:
        lines.append("Offloading takes {offloaded_gib:.2f} GiB of host memory.".format(**report))
    if report["fits"]:
        return "\n".join(
            [*lines, "It fits, and needs at least {needed_gib:.2f} GiB.".format(**report)]
        )
    return "\n".join([*lines, f"It does NOT fit. {list_suggestions(report['suggestions'])}"])
