"""`finetune doctor`: what this machine has, what works on it, and the cure for what does not.

It reports a torch that cannot be imported too, so whatever needs torch is imported late.
"""

import importlib
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from finetune.cli.doctor.finding import Finding, attempt
from finetune.utils.files import CACHE_VARIABLE, cache_folder
from finetune.utils.gpus import SHARED_MEMORY, Gpu, lacks_shared_memory, list_gpus
from finetune.utils.text import printable, table

NEEDED = ("torch", "transformers", "accelerate", "wandb")
OPTIONAL = ("datasets", "peft", "triton", "xformers", "bitsandbytes", "torchao")


def doctor() -> dict[str, Any]:
    """It is `ready` if a run with the default settings can use this machine."""
    gpus, versions = list_gpus(), {"python": platform.python_version()}
    versions |= {name: version for name in (*NEEDED, *OPTIONAL) if (version := _version(name))}
    findings = [found for name in NEEDED if not (found := _imports(name)).works]
    if not findings:
        from finetune.cli.doctor.probes import probe

        findings = [*_misfits(), _gpu(gpus), *probe(), *_surroundings(gpus)]
    return {
        "ready": not any(found.needed and not found.works for found in findings),
        "gpus": [gpu._asdict() for gpu in gpus],
        "versions": versions,
        "findings": [found._asdict() for found in findings],
    }


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _imports(name: str) -> Finding:
    cure = f"Run: pip install --force-reinstall {name}"
    return attempt(name, lambda: importlib.import_module(name).__name__, cure, needed=True)


def _misfits() -> Iterator[Finding]:
    """Packages that were changed after finetune was installed."""
    declared = metadata.requires("finetune") if _version("finetune") else None
    for wanted in map(Requirement, declared or ()):
        found = _version(wanted.name)
        if not wanted.marker and not (found and wanted.specifier.contains(found, prereleases=True)):
            fault = f"{found or 'none'} is installed, and {wanted.specifier} is needed"
            yield Finding(wanted.name, False, fault, f"Run: pip install '{wanted}'", needed=True)


def _gpu(gpus: list[Gpu]) -> Finding:
    import torch

    from finetune.utils.device import gpu_fault

    names = ", ".join(dict.fromkeys(f"{gpu.name}, {gpu.memory}" for gpu in gpus))
    seen = f"{len(gpus)} x {names}; driver {gpus[0].driver}" if gpus else "no driver answers"
    if fault := gpu_fault():
        return Finding("GPU", False, f"{seen}; but {fault.reason}", fault.cure, needed=True)
    if not torch.cuda.is_available():
        cure = "Install NVIDIA's driver. In Docker, pass --gpus all."
        return Finding("GPU", False, f"{seen}, so runs use the CPU", cure)

    def compute() -> str:
        torch.ones(1, device="cuda").add(1).item()
        return f"{seen}; torch uses {torch.cuda.device_count()}, with CUDA {torch.version.cuda}"

    return attempt("GPU", compute, "Install a build of torch that has this GPU.", needed=True)


def _surroundings(gpus: list[Gpu]) -> Iterator[Finding]:
    import torch
    from huggingface_hub import constants, get_token

    from finetune.artifacts.tracking import resolve_mode

    if not Path(cache_from_source(torch.__file__)).exists():
        cure = "Set PYTHONPYCACHEPREFIX to a folder of yours."
        cure = "Unset PYTHONDONTWRITEBYTECODE." if sys.dont_write_bytecode else cure
        yield Finding("bytecode", False, "torch has none, which slows every start", cure)
    yield _folder("model cache", Path(constants.HF_HUB_CACHE), "Set HF_HOME to another folder.")
    yield _folder("token cache", cache_folder(), f"Set {CACHE_VARIABLE} to another folder.")
    yield _folder("runs", Path("runs").absolute(), "Set output to another folder.")
    if len(gpus) > 1 and lacks_shared_memory():
        slow = "small, which slows GPUs that have no direct link"
        yield Finding(SHARED_MEMORY, False, slow, "Pass --shm-size 1g to docker run.")
    mode = resolve_mode("auto")
    cure = "" if mode == "online" else "For live curves, set WANDB_API_KEY and no WANDB_MODE."
    yield Finding("W&B", mode == "online", f"runs are {mode}", cure)
    cure = "" if get_token() else "For private models and --push, set HF_TOKEN."
    yield Finding("Hub token", not cure, "none is set" if cure else "one is set", cure)


def _folder(name: str, path: Path, cure: str) -> Finding:
    def write() -> str:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        tempfile.TemporaryFile(dir=existing).close()
        return f"{path}, {shutil.disk_usage(existing).free / 2**30:,.0f} GiB free"

    return attempt(name, write, cure, needed=True)


def render(report: dict[str, Any]) -> str:
    rows = []
    for found in report["findings"]:
        state = "ok" if found["works"] else "FAIL" if found["needed"] else "no"
        rows.append((found["name"], state, found["detail"]))
        rows += [("", "", f"-> {found['cure']}")] * bool(found["cure"])
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    verdict = "Ready to train." if report["ready"] else "NOT ready: mend the lines marked FAIL."
    return printable("\n".join([versions, table(rows), verdict]))
