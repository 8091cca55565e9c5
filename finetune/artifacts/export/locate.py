"""Find the model or the adapter that a name stands for: a folder, a run or a Hub repository."""

import os
import shlex
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

from finetune.artifacts.export.companions import no_progress_bars
from finetune.artifacts.export.integrity import require_intact
from finetune.artifacts.export.load import holds_model
from finetune.artifacts.export.provenance import FILE, read_provenance
from finetune.data.io.sources import is_hub_name
from finetune.models.lora.peft_format import ADAPTER_CONFIG
from finetune.utils.errors import InputError, first_line
from finetune.utils.files import expand_path

# An adapter's repository may also hold a trainer's checkpoints and logs, or a merged model.
_NOT_DOWNLOADED = [
    *("*checkpoint*/*", "runs/*", "*.bin", "*.pt", "*.pth", "*.gguf"),
    *("model*.safetensors", "*/*.safetensors"),
]


def result_of(name: str, key: str) -> str:
    """Return the `model/` of a run's folder, and any other name as it is. Errors cite `key`."""
    folder = expand_path(name, key)
    if not os.path.isdir(folder):  # noqa: PTH112  (Path.is_dir raises for too long a name)
        return name
    # A run's folder may hold a config.json of the user's, but a model's has weights too.
    if holds_model(folder) and (any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))):
        return name
    if holds_model(folder / "model") or (folder / "model" / FILE).exists():
        if provenance := read_provenance(folder / "model"):
            require_intact(folder / "model", provenance)
        return str(Path(name, "model"))
    export = f"Run `finetune export {shlex.quote(name)} --to DIR`, and give DIR."
    if (folder / "checkpoint.json").exists():
        raise InputError(f"{key}: {name} is a checkpoint. {export}")
    if any(folder.glob("checkpoints/step-*")):
        raise InputError(f"{key}: the run in {name} has only checkpoints so far. {export}")
    if (folder / "run.json").exists():
        raise InputError(f"{key}: the run in {name} has no model. Finish that run first.")
    return name


def is_adapter(name: str, revision: str | None = None) -> bool:
    """Return True for an adapter's folder or Hub name, and False for a name that is not found."""
    if not is_hub_name(name):
        return os.path.isfile(Path(name, ADAPTER_CONFIG).expanduser())  # noqa: PTH113
    try:
        if (cached := try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision)) is not None:
            return isinstance(cached, str)  # The cache also knows of files that do not exist.
        with no_progress_bars():
            return bool(hf_hub_download(name, ADAPTER_CONFIG, revision=revision))
    except Exception:  # Loading the name as a model reports what is wrong with it.
        return False


def adapter_folder(name: str) -> Path:
    """Return the folder of an adapter, which is downloaded if `name` is a Hub name."""
    if not is_hub_name(name):
        return Path(name).expanduser()
    try:
        with no_progress_bars():
            return Path(snapshot_download(name, ignore_patterns=_NOT_DOWNLOADED))
    except Exception as error:  # The Hub and its HTTP client share no base class.
        raise InputError(
            f"cannot download the adapter {name!r} ({first_line(error)})\nA private adapter needs "
            "HF_TOKEN, and a first download needs the network."
        ) from None
