"""The folders under `checkpoints/`: commit them, verify them, and remove old ones."""

import hashlib
import json
import logging
import math
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import xxhash

from finetune.artifacts.checkpoint.tensors import KINDS, file_name
from finetune.artifacts.history import History, best_step
from finetune.config.plan import ExecutionPlan
from finetune.optim.loss_scale import LossScale
from finetune.utils import durable
from finetune.utils.errors import InputError
from finetune.utils.text import to_json, to_jsonl

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MANIFEST, STATE, METRICS = "checkpoint.json", "state.json", "metrics.jsonl"
COMPANIONS = "tokenizer"  # the folder of the files that an export needs beside the weights
REFERENCE = "reference.safetensors"  # DPO's and KTO's log-probabilities of the untrained model
CHECKSUM_THREADS = 8
_NAME = re.compile(r"step-([1-9][0-9]*)")
_TENSORS = re.compile(rf"({'|'.join(KINDS)})-[0-9]+\.safetensors")


@dataclass(frozen=True)
class TrainState:
    """The content of state.json. The learning rate, batches and RNG state follow from the step."""

    config: dict[str, Any]
    identity: dict[str, Any]
    choices: ExecutionPlan
    wandb_id: str | None
    loss_scale: LossScale
    history: History
    # Format 1 lacks the fields below.
    origin: dict[str, Any] | None = None  # the `Provenance` before step 1
    new_tokens: list[int] = field(default_factory=list)  # the ids that were added
    pinned_step: int | None = None  # the best step when `checkpoint.keep_best` was last on


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    num_shards: int  # the world size that wrote it
    state: TrainState
    version: int = FORMAT_VERSION


class DamagedCheckpoint(Exception):
    """A checkpoint is not as it was written."""


def step_of(path: Path) -> int | None:
    """Return the step in a name like `step-12`, or None for any other name."""
    return int(name[1]) if (name := _NAME.fullmatch(path.name)) else None


class CheckpointStore:
    """A run's `checkpoints/` folder. Files that a user has added are never removed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.companions: Mapping[str, bytes] = {}  # files that each new checkpoint gets
        self.reference: Callable[[], bytes] | None = None  # gives the content of REFERENCE

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, intact or damaged, oldest first."""
        return sorted(step for step in self._named_steps() if _is_checkpoint(self.path(step)))

    def foreign_steps(self) -> list[int]:
        """Return the steps whose names are taken by something that is no checkpoint."""
        return sorted(set(self._named_steps()) - set(self.steps()))

    def _named_steps(self) -> list[int]:
        return list(filter(None, map(step_of, self.folder.glob("step-*"))))

    def leftovers(self) -> list[Path]:
        """Return the folders that a killed process was writing or removing."""
        old = (
            path
            for path in self.folder.glob(f"step-*{durable.OLD_PARTIAL_SUFFIX}")
            if step_of(path.with_suffix("")) and path.is_dir() and not path.is_symlink()
        )
        ours = [path for path in old if set(path.rglob("*")) <= _own_paths(path)]
        return [*ours, *self.folder.glob(f"step-*{durable.PARTIAL_SUFFIX}")]

    def newest_intact(self) -> Checkpoint | None:
        """Open the newest checkpoint that is intact, and warn of each damaged one after it."""
        for step in reversed(self.steps()):
            try:
                return open_checkpoint(self.path(step), step)
            except DamagedCheckpoint as damage:
                log.warning("%s is damaged, and is passed over: %s", self.path(step), damage)
        return None

    def clear_after(self, step: int) -> None:
        """Delete leftovers, and rename the checkpoints after `step`, which are damaged ones."""
        for later in (self.path(saved) for saved in self.steps() if saved > step):
            later.rename(durable.unused_path(later.with_suffix(".damaged")))
        for unfinished in self.leftovers():
            shutil.rmtree(unfinished)

    def commit(self, state: TrainState, num_shards: int, digests: dict[str, str]) -> None:
        """Add the state and the manifest to the written shards, and rename their folder."""
        path = self.path(state.history.step)
        folder = durable.partial_path(path)
        history = {key: value for key, value in vars(state.history).items() if key != "records"}
        values = vars(state) | {"history": history, "loss_scale": vars(state.loss_scale)}
        values["choices"] = state.choices.to_json()
        (folder / STATE).write_text(to_json(values, indent=2) + "\n")
        (folder / METRICS).write_text(to_jsonl(state.history.records))
        files = {f"{COMPANIONS}/{name}": content for name, content in self.companions.items()}
        files |= {REFERENCE: self.reference()} if self.reference else {}
        durable.write_files(files, folder)
        digests = digests | {name: checksum(folder / name) for name in (STATE, METRICS, *files)}
        manifest = {"version": FORMAT_VERSION, "parts": num_shards, "xxh3_128": digests}
        (folder / MANIFEST).write_text(to_json(manifest, indent=2) + "\n")
        durable.commit(path)
        durable.sync(self.folder.parent)

    def prune(self, keep: int, losses: Mapping[int, float], pinned: int | None = None) -> None:
        """Remove all but the `keep` newest, the best by the held-out `losses`, and `pinned`."""
        steps = self.steps()
        protected = best_step(losses, steps), pinned
        for step in steps[:-keep]:
            if step not in protected:
                _remove(self.path(step))


def _is_checkpoint(path: Path) -> bool:
    """Return True for a folder with a checkpoint's manifest or tensors, or with nothing at all."""
    if not path.is_dir():
        return False
    names = [file.name for file in path.iterdir()]
    return not names or any(map(_TENSORS.fullmatch, names)) or bool(_manifest_files(path))


def _manifest_files(folder: Path) -> list[str]:
    """Return the files that a checkpoint's manifest names, or none if it cannot be read."""
    try:
        return list(json.loads((folder / MANIFEST).read_bytes())["xxh3_128"].keys())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _own_paths(folder: Path) -> set[Path]:
    """Return the files and subfolders in a checkpoint that finetune wrote."""
    files = {folder / name for name in (MANIFEST, STATE, METRICS, *_manifest_files(folder))}
    files |= {path for path in folder.iterdir() if _TENSORS.fullmatch(path.name)}
    return set(folder.rglob("*")) & {path for file in files for path in (file, *file.parents)}


def _remove(folder: Path) -> None:
    """Remove a checkpoint, except for files that a user has added. A symlink is left alone."""
    if folder.is_symlink():
        return
    own = _own_paths(folder)
    if own == set(folder.rglob("*")):
        durable.remove_folder(folder)
        return
    for path in sorted(own, key=lambda path: (path.name != MANIFEST, path), reverse=True):
        if not path.is_dir():
            path.unlink()
        elif not any(path.iterdir()):
            path.rmdir()
    log.warning("checkpoint: %s is removed, but for the files that you put there", folder)


def open_checkpoint(path: Path, step: int) -> Checkpoint:
    """Verify every file's checksum and read the state. Nothing is unpickled."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] > FORMAT_VERSION:
            raise InputError(
                f"output: {path} has format {manifest['version']}, which is newer than this "
                f"version of finetune reads ({FORMAT_VERSION}). Upgrade finetune."
            )
        num_shards, digests = manifest["parts"], manifest["xxh3_128"]
        companions = [name for name in digests if name.startswith(f"{COMPANIONS}/")]
        companions += [REFERENCE] * (REFERENCE in digests)
        if num_shards * len(KINDS) + 2 + len(companions) != len(digests):
            raise ValueError
        shards = [file_name(kind, rank) for kind in KINDS for rank in range(num_shards)]
        names = [STATE, METRICS, *shards, *companions]
        with ThreadPoolExecutor(CHECKSUM_THREADS) as pool:
            actual = pool.map(checksum, (path / name for name in names))
            for name, digest in zip(names, actual, strict=True):
                if digest != digests[name]:
                    raise DamagedCheckpoint(f"{name} fails its checksum")
        state = _read_state(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        # Any other error, such as a lack of permission, says nothing of the content.
        raise DamagedCheckpoint(f"{Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedCheckpoint(f"{MANIFEST} cannot be read") from None
    if state.history.step != step:
        raise DamagedCheckpoint(f"it holds step {state.history.step}")
    return Checkpoint(path, num_shards, state, manifest["version"])


def require_checkpoint(path: Path, step: int) -> Checkpoint:
    """Open a checkpoint that the user named, for which damage is an InputError."""
    try:
        return open_checkpoint(path, step)
    except DamagedCheckpoint as damage:
        raise InputError(f"{path} is damaged: {damage}. Give another.") from None


def _read_state(path: Path) -> TrainState:
    values = json.loads((path / STATE).read_bytes())
    records = [
        {key: math.nan if value is None else value for key, value in json.loads(line).items()}
        for line in (path / METRICS).read_bytes().splitlines()
    ]
    values["choices"] = ExecutionPlan.from_json(values["choices"])
    values["loss_scale"] = LossScale(**values["loss_scale"])
    values["history"] = History(records, **values["history"])
    return TrainState(**{f.name: values[f.name] for f in fields(TrainState) if f.name in values})


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
