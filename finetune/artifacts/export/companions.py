"""The files that accompany a model's weights: tokenizer, chat template, end tokens, processor.

A run collects them before step 1 and keeps them in memory. So its checkpoints and its result get
the same bytes, whatever becomes of the base model's folder or of the template file meanwhile.
"""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as library_logging

from finetune.artifacts.export.portable import portable_tokenizer_config
from finetune.utils.errors import InputError, first_line

log = logging.getLogger(__name__)

Files = dict[str, bytes]  # by their paths inside a model's folder

GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
# The base model's config.json. It is not exported, but has the RoPE keys that old readers need.
BASE_CONFIG = "base_config.json"
# Files of the base model that other programs read, and that transformers 5 does not write.
CARRIED_OVER = (
    *("*processor_config.json", PROCESSOR_TEMPLATE),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "vocab.json", "vocab.txt", "merges.txt"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
)


def collect_companions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, source: str | None, is_chat: bool
) -> Files:
    """Serialize the tokenizer and the generation config, and add the other files of `source`.

    `source` is a folder or a Hub name. `is_chat` says that the tokenizer's template was trained.
    """
    revision = getattr(model.config, "_commit_hash", None)
    files = carried_over(source, is_chat, revision) if source else {}
    try:
        with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
            tokenizer.save_pretrained(scratch)
            # Its save_pretrained refuses settings that many published models have, such as a
            # temperature without do_sample.
            model.generation_config.to_json_file(Path(scratch, GENERATION_CONFIG))
            files |= read_files(Path(scratch))
        config = json.loads(files[TOKENIZER_CONFIG])
        files[TOKENIZER_CONFIG] = portable_tokenizer_config(config, tokenizer).encode()
    except OSError:
        raise
    except Exception as error:  # transformers and tokenizers share no base class
        raise InputError(
            f"model.name: its tokenizer or generation config cannot be saved ({first_line(error)})"
            f"\nCorrect {TOKENIZER_CONFIG} or {GENERATION_CONFIG} in a copy of the model."
        ) from None
    return files


def carried_over(source: str, is_chat: bool, revision: str | None = None) -> Files:
    """Return the files that a result takes over from the model `source`, and its config."""
    if not (folder := _locate(source, revision)):
        return {}
    files = _read(folder, (path for pattern in CARRIED_OVER for path in folder.glob(pattern)))
    if is_chat:  # or a processor would prefer it to the trained one, in chat_template.jinja
        files.pop(PROCESSOR_TEMPLATE, None)
    if (folder / "config.json").is_file():
        files[BASE_CONFIG] = (folder / "config.json").read_bytes()
    return files


def read_files(folder: Path) -> Files:
    return _read(folder, folder.rglob("*"))


def _read(folder: Path, paths: Iterable[Path]) -> Files:
    files = (path for path in sorted(paths) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bars of transformers and the Hub, which would break into the run's own."""
    were_shown = library_logging.is_progress_bar_enabled()
    if were_shown:
        library_logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            library_logging.enable_progress_bar()


def _locate(name: str, revision: str | None) -> Path | None:
    """Return a local folder with the model's small files, or None if they cannot be had."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    patterns = [*CARRIED_OVER, "config.json"]
    try:
        with no_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub and its HTTP client share no base class
        reason = "it is no longer there" if folder.is_absolute() else first_line(error)
    log.warning(
        "cannot list the files of %s (%s). If it has processor files or a tokenizer.model, the "
        "result may lack them",
        name,
        reason,
    )
    with suppress(ValueError):  # a path is no Hub name
        if isinstance(cached := try_to_load_from_cache(name, "config.json", None, revision), str):
            return Path(cached).parent
    return None
