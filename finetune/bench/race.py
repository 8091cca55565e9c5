"""Run each contender in a process of its own, and compare them."""

import argparse
import statistics
from importlib.metadata import version
from typing import Any

from finetune.bench.options import DEFAULTS, WARM_UP_STEPS
from finetune.config import Config, apply_overrides
from finetune.errors import InputError, RunError
from finetune.memory.settings import request_expandable_segments
from finetune.process import in_new_process
from finetune.text import table

OURS, PEER = "finetune", "transformers"
COLUMNS = {
    "micro_batch_size": ("rows at once", "d"),
    "checkpointing": ("recomputed", "d"),
    "attention": ("attention", ""),
    "block_precision": ("blocks", ""),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "mfu": ("MFU", ".1%"),
    "estimated_gib": ("estimated GiB", ".2f"),
    "allocated_gib": ("allocated GiB", ".2f"),
    "reserved_gib": ("reserved GiB", ".2f"),
    "driver_allocations": ("driver allocations", "d"),
    "last_loss": ("last loss", ".4f"),
}


def race(args: argparse.Namespace) -> dict[str, Any]:
    config = apply_overrides(DEFAULTS, args.overrides)
    if config.model.name != "random" or [s.path for s in config.data.train] != ["random"]:
        raise InputError("bench: the model and data are random. Use --shape and --lengths.")
    if (config.train.steps or 0) <= WARM_UP_STEPS:
        raise InputError(f"train.steps: give more than {WARM_UP_STEPS}, as those are not timed.")
    ours = in_new_process(_measure, config, args.shape, args.lengths, None)
    report: dict[str, Any] = {
        "shape": args.shape,
        "lengths": args.lengths,
        "rows": config.train.batch_size,
        "row_length": config.data.max_length,
        "device": ours["device"],
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "results": {OURS: ours},
    }
    if not args.no_peer:
        peer = in_new_process(_measure, config, args.shape, args.lengths, ours["micro_batch_size"])
        report["results"][PEER] = peer
        report["speed_ratio"] = ours["tokens_per_s"] / peer["tokens_per_s"]
        if "allocated_gib" in ours:
            report["memory_ratio"] = ours["allocated_gib"] / peer["allocated_gib"]
    return report


def _measure(config: Config, shape: str, lengths: str, peer_rows: int | None) -> dict[str, Any]:
    """Ours, or the peer at `peer_rows` rows at once. Both get the same allocator settings."""
    requested = config.memory.preallocate and request_expandable_segments()
    import torch

    from finetune.bench.contenders import run_ours, run_transformers

    try:
        if peer_rows:
            records, choices = run_transformers(config, shape, lengths, peer_rows)
        else:
            records, choices = run_ours(config, shape, lengths, requested)
    except torch.OutOfMemoryError:
        name = PEER if peer_rows else OURS
        raise RunError(f"bench: {name} ran out of memory. Lower train.micro_batch_size.") from None
    timed = [record for record in records if record["step"] > WARM_UP_STEPS]
    result = choices | {"last_loss": timed[-1]["train/loss"]}
    for key in timed[-1]:
        group, _, name = key.partition("/")
        if group == "perf":
            result[name] = statistics.median(record[key] for record in timed)
        elif group == "memory":
            result[name] = timed[-1][key]
    return result


def render(report: dict[str, Any]) -> str:
    rows = [("", *(title for title, _ in COLUMNS.values()))]
    for name, result in report["results"].items():
        cells = (
            format(result[k], style) if k in result else "-" for k, (_, style) in COLUMNS.items()
        )
        rows.append((name, *cells))
    title = "{shape}, {rows} x {row_length} tokens a step, {lengths} lengths, on {device}"
    versions = ", ".join(" ".join(pair) for pair in report["versions"].items())
    lines = [f"{title.format(**report)} ({versions})", table(rows)]
    ours = report["results"][OURS]
    if checks := ours["parity_seconds"]:
        lines.append(
            f"{len(checks)} parity checks of {statistics.median(checks):.2f} s took "
            f"{ours['parity_share']:.1%} of the run, and are not in the tokens/s"
        )
    for key, what in (("speed_ratio", "tokens/s"), ("memory_ratio", "peak memory")):
        if key in report:
            lines.append(f"{report[key]:.2f}x the {what} of {PEER}")
    return "\n".join(lines)
