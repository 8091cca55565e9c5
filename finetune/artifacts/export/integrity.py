"""Find damage in a saved model or adapter without loading it."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from finetune.artifacts.checkpoint.store import CheckpointStore, checksum
from finetune.artifacts.export.provenance import Provenance
from finetune.models.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from finetune.utils.errors import InputError

INDEX = "model.safetensors.index.json"


def list_files(folder: Path) -> dict[str, str | None]:
    """Return the name of each file, with a checksum for the weights. Users may edit the others."""
    return {
        path.name: checksum(path) if path.suffix == ".safetensors" else None
        for path in sorted(folder.iterdir())
        if path.is_file()
    }


def find_damage(folder: Path, provenance: Provenance) -> str | None:
    """Return what is wrong with a result that finetune wrote, or None if it is whole."""
    return next(_faults(folder, provenance), None)


def require_whole(folder: Path, provenance: Provenance) -> None:
    """Raise an InputError for a damaged result, with the command that exports its checkpoint."""
    if not (damage := find_damage(folder, provenance)):
        return
    store = CheckpointStore(folder.parent / "checkpoints")
    cure = "Copy it again, or export one of the run's checkpoints."
    if steps := store.steps():
        checkpoint = store.path(provenance.step if provenance.step in steps else steps[-1])
        cure = f"Use a checkpoint: finetune export {shlex.quote(str(checkpoint))} --to DIR"
    raise InputError(f"{folder} is damaged: {damage}. {cure}")


def _faults(folder: Path, provenance: Provenance) -> Iterator[str]:
    is_adapter = provenance.kind == "adapter"
    weights = [ADAPTER_WEIGHTS if is_adapter else "model.safetensors"]
    configs = [ADAPTER_CONFIG if is_adapter else "config.json", "tokenizer_config.json"]
    optional = ("tokenizer.json", "generation_config.json", INDEX)
    configs += [name for name in optional if (folder / name).exists()]
    for name in sorted({*configs, *provenance.files}):
        if not (folder / name).is_file():
            yield f"{name} is missing"
    for name in configs:
        try:
            values = json.loads((folder / name).read_bytes())
            if name == INDEX:
                weights = sorted(set(values["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            yield f"{name} cannot be read"
    for name in weights:
        try:
            with safe_open(folder / name, "pt"):
                pass
        except FileNotFoundError:
            yield f"{name} is missing"
        except SafetensorError:
            yield f"{name} is cut short, or is no safetensors file"
    for name, expected in provenance.files.items():
        if expected and checksum(folder / name) != expected:
            yield f"{name} fails its checksum"
