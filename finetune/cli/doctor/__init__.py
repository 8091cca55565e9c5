"""`finetune doctor`: report what works on this machine, and how to fix what does not.

A broken torch is one of the things to report, so only `probes` imports it, and is imported late.
"""

import importlib
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from finetune.utils.errors import first_line
from finetune.utils.gpus import list_gpus
from finetune.utils.text import printable, table

REQUIRED_PACKAGES = ("torch", "transformers", "accelerate", "wandb")
OPTIONAL_PACKAGES = (
    "datasets",
    "peft",
    "triton",
    "xformers",
    "bitsandbytes",
    "torchao",
    "fla-core",
    "flash-attn-4",
)


class Finding(NamedTuple):
    name: str
    works: bool
    detail: str
    fix: str = ""
    needed: bool = False  # a run with the default settings needs this to work

    def as_dict(self) -> dict[str, Any]:
        """Return the finding under its --json keys, where the fix is called "cure"."""
        return dict(zip(("name", "works", "detail", "cure", "needed"), self, strict=True))


def attempt(name: str, check: Callable[[], str], fix: str, needed: bool = False) -> Finding:
    """Run `check`, which returns the finding's detail. Any exception makes the finding fail."""
    try:
        return Finding(name, True, check(), needed=needed)
    except Exception as error:
        return Finding(name, False, first_line(error), fix, needed)


def doctor() -> dict[str, Any]:
    """Run every check. `ready` is True if a run with the default settings can use this machine."""
    gpus, versions = list_gpus(), {"python": platform.python_version()}
    packages = (*REQUIRED_PACKAGES, *OPTIONAL_PACKAGES)
    versions |= {name: version for name in packages if (version := _version(name))}
    findings = [finding for finding in map(_check_import, REQUIRED_PACKAGES) if not finding.works]
    if not findings:
        from finetune.cli.doctor.probes import probe_environment, probe_gpu, probe_kernels

        findings = [*_check_versions(), probe_gpu(gpus), *probe_kernels(), *probe_environment(gpus)]
    return {
        "ready": all(finding.works for finding in findings if finding.needed),
        "gpus": [gpu._asdict() for gpu in gpus],
        "versions": versions,
        "findings": [finding.as_dict() for finding in findings],
    }


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _check_import(name: str) -> Finding:
    fix = f"Run: pip install --force-reinstall {name}"
    return attempt(name, lambda: importlib.import_module(name).__name__, fix, needed=True)


def _check_versions() -> Iterator[Finding]:
    """Yield a finding for each dependency that is missing, or outside its declared range."""
    declared = metadata.requires("finetune") if _version("finetune") else None
    for requirement in map(Requirement, declared or ()):
        version, allowed = _version(name := requirement.name), requirement.specifier
        if not requirement.marker and not (version and allowed.contains(version, prereleases=True)):
            detail = f"{version or 'none'} is installed, and {allowed} is needed"
            yield Finding(name, False, detail, f"Run: pip install '{requirement}'", needed=True)


def render(report: dict[str, Any]) -> str:
    rows = []
    for finding in report["findings"]:
        state = "ok" if finding["works"] else "FAIL" if finding["needed"] else "no"
        rows.append((finding["name"], state, finding["detail"]))
        rows += [("", "", f"-> {finding['cure']}")] * bool(finding["cure"])
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    verdict = "Ready to train." if report["ready"] else "NOT ready: fix the lines marked FAIL."
    return printable("\n".join([versions, table(rows), verdict]))
