"""Protect a user's files: recognise what finetune wrote, and keep `output` apart from inputs."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from finetune.config import Config
from finetune.utils.errors import InputError
from finetune.utils.files import expand_path

HEAD_BYTES = 2**16
# These patterns match the start of each file, as every version of finetune has written it.
_SIGNATURES = {
    "run.json": rb'\{\n  "version": \d+,\n  "status": ',
    "config.yaml": rb"version: \d+\nmodel:\n.*\n  allow_changes: .*\noutput: ",
    "metrics.jsonl": rb'\{"step": \d+[,}]|\0|\Z',  # a crash can leave it empty or zeroed
    "samples.jsonl": rb'\{"step": \d+, "prompt": ',
    "report.html": rb"<!doctype html>\n.*<title>(Run|Comparison) .*\n\.verdict \{",
    "overlay.html": rb'<!doctype html>\n.*\n<meta name="generator" content="finetune report">',
    "sweep.json": rb'\{\n  "version": \d+,\n  "wandb_group": ',
    "compare.json": rb'\{\n  "version": \d+,\n  "group": ',
    "bench.json": rb'\{\n  "version": \d+,\n  "model": .*\n  "lora_rank": ',
    "bench.svg": rb"<\?xml .*<svg .* tokens a step, ",
    ".stopping": rb"\Z",
}
# A data glob must match none of these: there is one file of each kind that a run writes.
RUN_FILES = (
    *("config.yaml", "run.json", "metrics.jsonl", "samples.jsonl", "report.html"),
    *("model/config.json", "model/README.md", "model/merges.txt"),
    *("checkpoints/step-1/state.json", "checkpoints/step-1/metrics.jsonl"),
    *("checkpoints/step-1/tokenizer/tokenizer.json", "wandb/run/files/requirements.txt"),
)


def is_foreign(path: Path, name: str | None = None) -> bool:
    """Return True if `path` exists and is not finetune's file `name` (by default `path.name`)."""
    if not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        head = file.read(-1 if path.suffix in (".svg", ".yaml") else HEAD_BYTES)
    return not re.match(_SIGNATURES[name or path.name], head, re.DOTALL)


def require_separate_output(config: Config, written: Sequence[str] = RUN_FILES) -> None:
    """Raise an InputError if `output` is inside a model or data folder, or would write into one.

    `written` are the files that the command writes under `output`; no data glob may match one.
    A run that already exists may resume inside its base model's folder.
    """
    unresolved = expand_path(config.output, "output").absolute()
    output = _realpath(unresolved)
    _require_outside_starting_run(config, unresolved)
    has_run = os.path.lexists(output / "run.json")
    top_level = {PurePath(file).parts[0] for file in written}
    inputs = [("model.name", config.model.name)]
    inputs += [("distill.teacher", config.distill.teacher)] if config.distill.teacher else []
    inputs += [("data.train", source.path) for source in config.data.train]
    inputs += [("data.eval", source.path) for source in config.data.eval or ()]
    for key, name in inputs:
        path, is_data = _realpath(expand_path(name, key)), key.startswith("data.")
        folder = f"{path}, the folder of {key}"
        problem = None
        if not os.path.lexists(path):
            if is_data and any(_matches_glob((output / f).parts, path.parts) for f in written):
                problem = f"would get files that match {name}, the glob of {key}"
        elif not path.is_dir():
            continue
        elif path == output:
            problem = f"is the folder of {key}"
        elif path in output.parents and (is_data or not has_run):
            problem = f"lies inside {folder}"
        elif output in path.parents and path.relative_to(output).parts[0] in top_level:
            problem = f"holds {folder}"
        if problem:
            raise InputError(f"output: {unresolved} {problem}. Pass output=ANOTHER_FOLDER.")


def _require_outside_starting_run(config: Config, output: Path) -> None:
    """Refuse an `output` in the adapter that is trained further, or in the run that it is from."""
    key = "model.adapter" if config.model.adapter else "model.name"
    path = _realpath(expand_path(config.model.adapter or config.model.name, key))
    if os.path.lexists(path / "adapter_config.json"):
        path = path.parent if os.path.lexists(path.parent / "run.json") else path
    elif not os.path.lexists(path / "run.json") or os.path.lexists(path / "config.json"):
        return
    if _realpath(output).is_relative_to(path):
        raise InputError(
            f"output: {output} would write into {path}, which this run starts from. Pass "
            "output=ANOTHER_FOLDER."
        )


def _realpath(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a symlink loop


def _matches_glob(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match a path that need not exist as a recursive `glob.glob` would, skipping hidden names."""
    if not parts or not pattern:
        return not parts and not pattern
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        rest = pattern[1:] or ["*"]
        return _matches_glob(parts, rest) or (visible and _matches_glob(parts[1:], pattern))
    same = parts[0] == pattern[0] or (visible and fnmatchcase(parts[0], pattern[0]))
    return same and _matches_glob(parts[1:], pattern[1:])
