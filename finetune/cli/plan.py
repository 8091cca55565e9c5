"""`finetune plan`: estimate a run's memory and micro-batch size from the model's config alone."""

import math
from typing import Any

import torch

from finetune.config import Config
from finetune.data.batch import BatchShape
from finetune.memory import fit
from finetune.memory.allocator import available_bytes
from finetune.memory.dims import ModelDims
from finetune.memory.planner import Hardware, Planner
from finetune.models.load import empty_model, load_hf_config, max_positions
from finetune.models.teacher import teacher_architecture
from finetune.training.inputs import require_lora_if_quantized
from finetune.utils.device import GIB, peak_flops, resolve_precision
from finetune.utils.text import printable, table

ASSUMED_GPU_GIB = 80


def worst_case_planner(config: Config, architecture: Any, hardware: Hardware) -> Planner:
    """Return a planner for the worst case, in which every example is as long as it can be."""
    require_lora_if_quantized(config, architecture)
    max_length = config.data.max_length
    max_seqlen = min(max_length, max_positions(architecture) or max_length)
    if config.distill.teacher:
        max_seqlen = min(max_seqlen, max_positions(teacher_architecture(config)) or max_seqlen)
    seq_len = max(max_length, config.group_size * max_seqlen)  # A row holds a whole pair.
    shape = BatchShape(1, seq_len, max_seqlen, math.ceil(seq_len / max_seqlen))
    dims = ModelDims.of(empty_model(architecture), config)
    rows, steps = config.train.batch_size, config.train.steps
    planner = Planner(config, dims, architecture.dtype, hardware, shape, rows, steps)
    fit.require_supported(planner)
    return planner


def plan_report(config: Config, processes: int) -> dict[str, Any]:
    """Plan for a GPU of `memory.limit_gib` if that is set, whatever GPU this machine has."""
    budget = fit.cap_at_limit(None, config)
    precision: str = "bf16" if config.train.precision == "auto" else config.train.precision
    hardware = Hardware(budget, True, precision, processes, local_world_size=processes)
    if torch.cuda.is_available():
        device = torch.device("cuda", 0)
        fit.require_fp8_hardware(config, device)
        precision = resolve_precision(config.train.precision, device)
        budget, capability = budget or available_bytes(device), torch.cuda.get_device_capability(0)
        hardware = hardware._replace(
            precision=precision, flops=peak_flops(device), capability=capability
        )
    hardware = hardware._replace(memory_bytes=budget or ASSUMED_GPU_GIB * GIB)
    architecture = load_hf_config(config.model.name, config.model.revision)
    planner = worst_case_planner(config, architecture, hardware)
    plan, estimator = planner.best, planner.estimator
    why_no_graphs = planner.why_no_graphs(plan)
    estimate = planner.estimate(plan, cuda_graphs=not why_no_graphs)
    sizes = estimate._asdict() | {"peak": estimate.peak}
    teacher: dict[str, Any] = {}
    if its := estimator.teacher:
        teacher = {"model": config.distill.teacher, "weights": its.dims.num_params}
        teacher = {"teacher": teacher | {"storage": its.describe_storage()}}
    else:
        del sizes["teacher"]
    if not config.eval.metric:
        del sizes["generation"]
    assumption = f"{ASSUMED_GPU_GIB} GiB are assumed, as there is no GPU and no memory.limit_gib"
    return {
        "model": config.model.name,
        "weights": planner.dims.num_params,
        "trained_weights": estimator.trained_params,
        **teacher,
        "memory_gib": (hardware.memory_bytes or 0) / GIB,
        "memory_reason": fit.describe_memory_limit(planner) if budget else assumption,
        "processes": processes,
        "strategy": planner.strategy[0],
        "precision": precision,
        "fits": planner.fits,
        "batch_size": config.train.batch_size,
        "row_length": planner.shape.seq_len,
        "blocks": planner.dims.num_blocks,
        **plan._asdict(),
        "cuda_graphs_reason": why_no_graphs or "they keep the activations' memory to themselves",
        "checked_length": planner.parity_seq_len(plan) if config.parity.every else 0,
        "estimate_gib": {name: size / GIB for name, size in sizes.items()},
        "needed_gib": fit.needed_gib(planner),
        "offloaded_gib": estimator.offloaded_bytes(plan) / GIB,
        "host_gib": planner.host_bytes(plan) / GIB,
        "sent_gib": planner.sent_bytes(plan) / GIB,
        "more_memory": fit.more_memory(planner),
        "checkpoint_gib": estimator.checkpoint_bytes / GIB,
        "suggestions": [] if planner.fits else [s._asdict() for s in fit.suggestions(planner)],
    }


def render(report: dict[str, Any]) -> str:
    per_gpu = " on each of {processes} GPUs ({strategy})" if report["processes"] > 1 else ""
    notes = {
        "activations": "micro-batch {micro_batch_size} x {row_length} tokens, batch {batch_size}; "
        "activation checkpointing in {checkpointing} of {blocks} blocks",
        "parity": "{checked_length} tokens of an example, reusing the activations' memory",
        "generation": "one answer of eval.metric, likewise; a batch takes what is spare",
        "cuda_graphs": "{cuda_graphs_reason}",
        "teacher": "{teacher[weights]:,} weights, frozen, as {teacher[storage]}",
        "peak": "{memory_reason}",
    }
    if report["tiles"] > 1:
        notes["activations"] += ", in {tiles} tiles"
    parts = [
        (name, f"{gib:7.2f}", notes.get(name, "").format(**report))
        for name, gib in report["estimate_gib"].items()
    ]
    title = "{model}: {weights:,} weights, {trained_weights:,} trained, in {precision}" + per_gpu
    lines = [printable(title.format(**report)), table([("", "    GiB", ""), *parts])]
    lines.append("A checkpoint takes {checkpoint_gib:.2f} GiB of disk.".format(**report))
    host = "The host needs {host_gib:.2f} GiB of free memory".format(**report)
    if report["offloaded_gib"]:
        parts_offloaded = ", ".join(report["offload"])
        host += f". Each process offloads {report['offloaded_gib']:.2f} GiB: {parts_offloaded}"
    lines.append(f"{host}.")
    if report["processes"] > 1:
        lines.append("On paper, each GPU sends {sent_gib:.1f} GiB a step.".format(**report))
    if report["fits"]:
        lines.append("It fits, and needs at least {needed_gib:.2f} GiB.".format(**report))
        lines.append(f"By estimate, {fit.describe_gain(report['more_memory'])}.")
    else:
        lines.append(f"It does NOT fit. {fit.format_suggestions(report['suggestions'])}")
    return "\n".join(lines)
