"""Find damage in a saved model or adapter without loading it."""

import json
import shlex
from pathlib import Path

from safetensors import SafetensorError, safe_open

from finetune.artifacts.checkpoint.store import CheckpointStore, checksum
from finetune.artifacts.export.provenance import Provenance
from finetune.models.lora.peft_format import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from finetune.utils.errors import InputError

SHARD_INDEX = "model.safetensors.index.json"


def list_files(folder: Path) -> dict[str, str | None]:
    """Map each file's name to its checksum. Only weights have one, as users may edit the others."""
    return {
        path.name: checksum(path) if path.suffix == ".safetensors" else None
        for path in sorted(folder.iterdir())
        if path.is_file()
    }


def require_intact(folder: Path, provenance: Provenance) -> None:
    """Raise an InputError for a damaged model, with the command that exports its checkpoint."""
    if not (damage := find_damage(folder, provenance)):
        return
    store = CheckpointStore(folder.parent / "checkpoints")
    fix = "Copy it again, or export one of the run's checkpoints."
    if steps := store.steps():
        checkpoint = store.path(provenance.step if provenance.step in steps else steps[-1])
        fix = f"Use a checkpoint: finetune export {shlex.quote(str(checkpoint))} --to DIR"
    raise InputError(f"{folder} is damaged: {damage}. {fix}")


def find_damage(folder: Path, provenance: Provenance) -> str | None:
    """Return the first thing that is wrong with a model that finetune saved, or None."""
    is_adapter = provenance.kind == "adapter"
    weights = [ADAPTER_WEIGHTS if is_adapter else "model.safetensors"]
    configs = [ADAPTER_CONFIG if is_adapter else "config.json", "tokenizer_config.json"]
    optional = ("tokenizer.json", "generation_config.json", SHARD_INDEX)
    configs += [name for name in optional if (folder / name).exists()]
    for name in sorted({*configs, *provenance.files}):
        if not (folder / name).is_file():
            return f"{name} is missing"
    for name in configs:
        try:
            values = json.loads((folder / name).read_bytes())
            if name == SHARD_INDEX:
                weights = sorted(set(values["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{name} cannot be read"
    for name in weights:
        try:
            with safe_open(folder / name, "pt"):
                pass
        except FileNotFoundError:
            return f"{name} is missing"
        except SafetensorError:
            return f"{name} is cut short, or is no safetensors file"
    for name, expected in provenance.files.items():
        if expected and checksum(folder / name) != expected:
            return f"{name} fails its checksum"
    return None
