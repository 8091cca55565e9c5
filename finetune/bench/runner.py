"""Run each trainer of a benchmark in its own process, and write the report that compares them."""

import argparse
import logging
import os
import pickle
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from finetune.artifacts.ownership import is_foreign, require_separate_output
from finetune.bench.options import (
    DEFAULT_SHAPE,
    DEFAULTS,
    OUT_OF_MEMORY,
    PEERS,
    RANDOM,
    SHAPES,
    WARM_UP_STEPS,
    Peer,
)
from finetune.config import Config, apply_overrides, with_values
from finetune.utils.durable import replace_text, writing
from finetune.utils.errors import InputError, RunError, first_line
from finetune.utils.files import expand_path
from finetune.utils.process import importing, in_new_process, request_expandable_segments
from finetune.utils.text import to_json

log = logging.getLogger(__name__)

OURS = "finetune"
FORMAT_VERSION = 1
OUTPUT_FILES = ("bench.json", "bench.svg")
WorkloadArgs = tuple[str | None, str | None, int | None]  # `Workload` itself would import torch.


def run_benchmark(args: argparse.Namespace) -> dict[str, Any]:
    config = apply_overrides(DEFAULTS, args.overrides)
    work, folder = _choose_workload(config, args), expand_path(config.output, "output")
    require_separate_output(config, OUTPUT_FILES)
    for name in OUTPUT_FILES:
        if is_foreign(folder / name):  # Only an earlier benchmark's files may be replaced.
            raise InputError(f"output: {folder} already holds {name}. Pass output=ANOTHER_FOLDER.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)

    if "unsloth" in (args.peers or ()) and not find_spec("unsloth"):
        raise InputError("--peers: unsloth is not installed. Install it, or leave it out.")

    results = {}
    for name in (OURS, *(PEERS if args.peers is None else args.peers)):
        log.info("bench: %s", name)
        if name == OURS:
            needs_liger = "liger" in (args.peers or ())
            results[name] = in_new_process(_run_ours, config, work, time.time(), needs_liger)
        else:
            peer = PEERS[name]._replace(attention=PEERS[name].attention or args.peer_attention)
            peer = peer._replace(limit_gib=args.peer_limit_gib)
            results[name] = _result_or_failure(peer, config, work)
        if "failure" not in results[name]:
            log.info("bench: %s, %s tokens/s", name, f"{results[name]['tokens_per_s']:,.0f}")
    ours = results[OURS]
    for name, result in results.items():
        if name != OURS and "failure" not in result:
            result["speed_ratio"] = ours["tokens_per_s"] / result["tokens_per_s"]
            if "allocated_gib" in ours:
                result["memory_ratio"] = ours["allocated_gib"] / result["allocated_gib"]
    packages = ["torch", "transformers"]
    packages += ["liger-kernel"] * ("speed_ratio" in results.get("liger", {}))
    packages += ["unsloth"] * ("speed_ratio" in results.get("unsloth", {}))
    packages += ["torchao"] * (ours["precision"] == "fp8")
    report: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "model": work[0] or config.model.name,
        "layers": args.layers,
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
    if config.model.adapter:
        raise InputError("model.adapter: bench trains new adapters. Leave it out.")
    if has_data and not has_model:
        raise InputError("data.train: text needs a tokenizer. Give model.name too.")
    if has_data and args.lengths:
        raise InputError("--lengths is for random examples. Leave it out, or data.train.")
    if args.shape and has_model and not has_data:
        raise InputError("model.name: beside --shape it only tokenizes data.train. Give one.")
    if config.train.objective != "sft":
        raise InputError("train.objective: the benchmark's peers train only sft. Unset it.")
    if (config.train.steps or 0) <= WARM_UP_STEPS:
        raise InputError(f"train.steps: give more than {WARM_UP_STEPS}, as those are not timed.")
    shape = args.shape or (None if has_model else DEFAULT_SHAPE)
    if args.layers is not None:
        if not shape:
            raise InputError("--layers is for random weights. Give --shape too, or leave it out.")
        most = SHAPES[shape]["num_hidden_layers"]
        if not 1 <= args.layers <= most:
            raise InputError(f"--layers: {shape} has {most} layers. Give 1 to {most}.")
    return shape, None if has_data else args.lengths or "full", args.layers


def _save(report: dict[str, Any], folder: Path) -> None:
    from finetune.bench.plot import plot

    with writing(folder):
        replace_text(folder / "bench.json", to_json(report, indent=2) + "\n")
        replace_text(folder / "bench.svg", plot(report))


def _set_up_process(config: Config) -> bool:
    """Give every trainer the same allocator settings. Return whether its segments can expand."""
    expandable = config.memory.preallocate and request_expandable_segments()
    with importing():
        import finetune.bench.trainers  # noqa: F401
    return expandable


def _run_ours(
    config: Config, work: WorkloadArgs, launched: float, needs_liger: bool
) -> dict[str, Any]:
    expandable = _set_up_process(config)
    import torch

    from finetune.bench.trainers import liger_unsupported, run_ours
    from finetune.bench.workload import Workload

    workload = Workload(*work)
    if needs_liger:  # A process of its own for this check would spend seconds on imports.
        start = time.time()
        if reason := liger_unsupported(workload.architecture(config).model_type):
            raise InputError(f"--peers: {reason}. Leave liger out.")
        launched += time.time() - start
    try:
        return run_ours(config, workload, launched, expandable)
    except torch.OutOfMemoryError:
        raise RunError("bench: out of memory. Lower train.micro_batch_size.") from None


def _result_or_failure(peer: Peer, config: Config, work: WorkloadArgs) -> dict[str, Any]:
    if peer.unsloth and not find_spec("unsloth"):
        return {"failure": "unsloth is not installed"}
    try:
        if not peer.unsloth:
            return in_new_process(_run_peer, peer, config, work, time.time())
        with TemporaryDirectory(dir=expand_path(config.output, "output")) as folder:
            saved = in_new_process(_save_for_unsloth, config, work, Path(folder))
            nf4 = config.model.quantization == "nf4"
            for checkpointing in (True,) if nf4 else (False, True):
                peer = peer._replace(nf4=nf4, checkpointing=checkpointing)
                arguments = peer, config, work, time.time(), saved, folder
                result = in_new_process(_run_unsloth, *arguments)
                if result.get("failure") != OUT_OF_MEMORY:
                    break
            return result
    except RunError as error:  # The peer's process died, or its model cannot be saved.
        return {"failure": first_line(error)}


def _run_peer(peer: Peer, config: Config, work: WorkloadArgs, launched: float) -> dict[str, Any]:
    _set_up_process(config)
    from finetune.bench.trainers import run_peer
    from finetune.bench.workload import Workload

    return run_peer(config, Workload(*work), launched, peer)


def _save_for_unsloth(config: Config, work: WorkloadArgs, folder: Path) -> bytes:
    """Return the `SavedModel` pickled, as unpickling it imports transformers."""
    _set_up_process(config)
    from finetune.bench.trainers import NO_MEMORY_OPTIONS
    from finetune.bench.unsloth_peer import save_model
    from finetune.bench.workload import Workload

    return pickle.dumps(save_model(with_values(config, NO_MEMORY_OPTIONS), Workload(*work), folder))


def _run_unsloth(
    peer: Peer, config: Config, work: WorkloadArgs, launched: float, saved: bytes, folder: str
) -> dict[str, Any]:
    """Import Unsloth before transformers, as it asks, with its telemetry off."""
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(Path(folder, "compiled")))
    if config.memory.preallocate:
        request_expandable_segments()
    with redirect_stdout(sys.stderr):  # It prints, and standard output is for the report.
        try:
            import unsloth  # noqa: F401
        except Exception as error:  # It raises on a machine without a GPU.
            return {"failure": first_line(error)}
        from finetune.bench.trainers import run_peer
        from finetune.bench.unsloth_peer import UnslothTrainer
        from finetune.bench.workload import Workload

        make_trainer = partial(UnslothTrainer, saved=pickle.loads(saved), peer=peer)
        return run_peer(config, Workload(*work), launched, peer, make_trainer)


def _time_attention(
    config: Config, work: WorkloadArgs, lengths: list[int] | None
) -> dict[str, Any]:
    from finetune.bench.attention import time_attention
    from finetune.bench.workload import Workload

    return time_attention(config, Workload(*work), lengths)
