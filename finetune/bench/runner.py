"""Run each trainer of a benchmark in its own process, and write the report that compares them."""

import argparse
import logging
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from finetune.artifacts.ownership import is_foreign, require_separate_output
from finetune.bench.options import DEFAULT_SHAPE, DEFAULTS, PEERS, RANDOM, WARM_UP_STEPS
from finetune.config import Config, apply_overrides
from finetune.utils.durable import replace_text, writing
from finetune.utils.errors import InputError, RunError
from finetune.utils.files import expand_path
from finetune.utils.process import importing, in_new_process, request_expandable_segments
from finetune.utils.text import to_json

log = logging.getLogger(__name__)

OURS = "finetune"
FORMAT_VERSION = 1
OUTPUT_FILES = ("bench.json", "bench.svg")
WorkloadArgs = tuple[str | None, str | None]  # `Workload` itself would import torch.


def run_benchmark(args: argparse.Namespace) -> dict[str, Any]:
    config = apply_overrides(DEFAULTS, args.overrides)
    work, folder = _choose_workload(config, args), expand_path(config.output, "output")
    require_separate_output(config, OUTPUT_FILES)
    for name in OUTPUT_FILES:
        if is_foreign(folder / name):  # Only an earlier benchmark's files may be replaced.
            raise InputError(f"output: {folder} already holds {name}. Pass output=ANOTHER_FOLDER.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if "liger" in (args.peers or ()) and (reason := in_new_process(_check_liger, config, work)):
        raise InputError(f"--peers: {reason}. Leave liger out.")

    results = {}
    for name in (OURS, *(PEERS if args.peers is None else args.peers)):
        log.info("bench: %s", name)
        results[name] = in_new_process(_run_trainer, name, config, work, time.time())
        if "failure" not in results[name]:
            log.info("bench: %s, %s tokens/s", name, f"{results[name]['tokens_per_s']:,.0f}")
    ours = results[OURS]
    for name, peer in results.items():
        if name != OURS and "failure" not in peer:
            peer["speed_ratio"] = ours["tokens_per_s"] / peer["tokens_per_s"]
            if "allocated_gib" in ours:
                peer["memory_ratio"] = ours["allocated_gib"] / peer["allocated_gib"]
    packages = ["torch", "transformers"]
    packages += ["liger-kernel"] * ("speed_ratio" in results.get("liger", {}))
    packages += ["torchao"] * (ours["precision"] == "fp8")
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "model": work[0] or config.model.name,
        "lora_rank": config.lora.rank,
        "data": f"{work[1]} lengths" if work[1] else ", ".join(s.path for s in config.data.train),
        "rows": config.train.batch_size,
        "row_length": config.data.max_length,
        "device": ours["device"],
        "versions": {name: version(name) for name in packages},
        "results": results,
        "passed": not ours["parity_failures"],
        "output": str(folder),
    }
    _save(report, folder)  # The results survive if the attention timing is interrupted.
    if args.attention != []:
        report["attention"] = in_new_process(_time_attention, config, work, args.attention)
        _save(report, folder)
    return report


def _choose_workload(config: Config, args: argparse.Namespace) -> WorkloadArgs:
    has_model = config.model.name != RANDOM
    has_data = [source.path for source in config.data.train] != [RANDOM]
    if has_data and not has_model:
        raise InputError("data.train: text needs a tokenizer. Give model.name too.")
    if has_data and args.lengths:
        raise InputError("--lengths is for random examples. Leave it out, or data.train.")
    if args.shape and has_model and not has_data:
        raise InputError("model.name: beside --shape it only tokenizes data.train. Give one.")
    if (config.train.steps or 0) <= WARM_UP_STEPS:
        raise InputError(f"train.steps: give more than {WARM_UP_STEPS}, as those are not timed.")
    shape = args.shape or (None if has_model else DEFAULT_SHAPE)
    return shape, None if has_data else args.lengths or "full"


def _save(report: dict[str, Any], folder: Path) -> None:
    from finetune.bench.plot import plot

    with writing(folder):
        replace_text(folder / "bench.json", to_json(report, indent=2) + "\n")
        replace_text(folder / "bench.svg", plot(report))


def _run_trainer(name: str, config: Config, work: WorkloadArgs, launched: float) -> dict[str, Any]:
    """Run one trainer. Ours and the peers all get the same allocator settings."""
    expandable = config.memory.preallocate and request_expandable_segments()
    with importing():
        import torch

        from finetune.bench.trainers import run_ours, run_peer
        from finetune.bench.workload import Workload

    try:
        if name == OURS:
            return run_ours(config, Workload(*work), launched, expandable)
        return run_peer(config, Workload(*work), launched, PEERS[name])
    except torch.OutOfMemoryError:
        if name == OURS:
            raise RunError("bench: out of memory. Lower train.micro_batch_size.") from None
        return {"failure": "out of memory"}


def _check_liger(config: Config, work: WorkloadArgs) -> str | None:
    from finetune.bench.trainers import liger_unsupported
    from finetune.bench.workload import Workload

    return liger_unsupported(Workload(*work).architecture(config).model_type)


def _time_attention(
    config: Config, work: WorkloadArgs, lengths: list[int] | None
) -> dict[str, Any]:
    from finetune.bench.attention import time_attention
    from finetune.bench.workload import Workload

    return time_attention(config, Workload(*work), lengths)
