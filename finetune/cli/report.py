"""`finetune report`: overlay runs on one page. This imports no torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from finetune.artifacts.ownership import RUN_FILES
from finetune.artifacts.report.overlay import (
    compare_runs,
    render_runs,
    require_overlay_or_nothing,
    write_overlay,
)
from finetune.artifacts.report.results import differing_settings, read_result
from finetune.utils.errors import InputError


def report(sources: Sequence[Path], to: Path) -> dict[str, Any]:
    """Write the page. Each source is a run, or a folder of runs such as a sweep's."""
    to = to.absolute()
    found = [Path(os.path.realpath(run)) for source in sources for run in _find_runs(source)]
    folders = list(dict.fromkeys(found))
    root = os.path.commonpath([folder.parent for folder in folders])
    results = [run for f in folders if (run := read_result(f, str(f.relative_to(root))))]
    _require_free(to)
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--to: cannot make {to.parent} ({error.strerror}).") from None
    write_overlay(to, f"Runs in {Path(root).name or root}", results)
    return compare_runs(results, differing_settings(results)) | {"report": str(to)}


def _find_runs(source: Path) -> list[Path]:
    if not os.path.isdir(source):  # noqa: PTH112  (False for too long a name)
        raise InputError(f"{source} is not a folder. Give a run's output folder, or a sweep's.")
    if (source / "run.json").exists():
        return [source]
    if not (records := sorted(source.glob("*/run.json"))):
        raise InputError(
            f"{source} holds no run.json, and no folder with one. Give a run's output folder, or "
            "a sweep's."
        )
    return [record.parent for record in records]


def _require_free(to: Path) -> None:
    fix = "Name another file."
    require_overlay_or_nothing(to, "--to", fix)
    if (to.parent / "run.json").exists() and to.name in {Path(f).parts[0] for f in RUN_FILES}:
        raise InputError(f"--to: the run in {to.parent} writes {to.name} itself. {fix}")


def render(report: dict[str, Any]) -> str:
    return render_runs(report, [("report", report["report"])])
