"""The files that accompany a model's weights: tokenizer, chat template, end tokens, processor.

A run collects them before step 1 and keeps them in memory. So its checkpoints and its result get
the same bytes, whatever becomes of the base model's folder or of the template file meanwhile.
"""

import copy
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from transformers import CONFIG_MAPPING, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as library_logging

from finetune.data.tokenizer import leading_ids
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


Values = dict[str, Any]

_ROPE_KEY = re.compile(r"(^|_)(rope|rotary)_(?!parameters$)")
# What old configs call the RoPE base frequency of each layer type.
_THETA_KEYS = {
    "full_attention": ("rope_theta", "global_rope_theta"),
    "sliding_attention": ("rope_local_base_freq", "local_rope_theta"),
}


def make_portable(path: Path, dtype: str, base_config: Values) -> None:
    """Rewrite the config.json at `path`.

    `dtype` is torch's name for the one that a reader should load the model in. `base_config` is
    the base model's config.json, or empty.
    """
    path.write_text(_dump(_portable_config(json.loads(path.read_bytes()), dtype, base_config)))


def _portable_config(config: Values, dtype: str, base: Values) -> Values:
    """Readers that predate `rope_parameters` would take their defaults in silence.

    They get the base model's own keys where it has them, and otherwise a translation.
    """
    nested = {
        key: _portable_config(value, dtype, base.get(key) or {})
        for key, value in config.items()
        if isinstance(value, dict) and value.get("model_type")
    }
    legacy: Values = {}
    if rope := config.get("rope_parameters"):
        legacy = _flat_rope(config, rope) if "rope_theta" in rope else _per_layer_rope(config, rope)
        legacy |= {k: v for k, v in base.items() if _ROPE_KEY.search(k) and k not in config}
    return config | nested | legacy | dict.fromkeys(("dtype", "torch_dtype"), dtype)


def _flat_rope(config: Values, rope: Values) -> Values:
    is_neox = config["model_type"].startswith("gpt_neox")
    keys = {"rotary_emb_base" if is_neox else "rope_theta": rope["rope_theta"]}
    if "partial_rotary_factor" in rope:
        keys["rotary_pct" if is_neox else "partial_rotary_factor"] = rope["partial_rotary_factor"]
    return keys | _rope_scaling(rope)


def _per_layer_rope(config: Values, rope: Values) -> Values:
    """Translate RoPE settings that differ by layer type, into the keys that the model once had.

    Those are the keys that its config class still converts, and so does not keep as attributes.
    """
    thetas = {
        key: rope[layer_type]["rope_theta"]
        for layer_type, keys in _THETA_KEYS.items()
        for key in keys
        if "rope_theta" in (rope.get(layer_type) or {})
    }
    try:
        kind = CONFIG_MAPPING[config["model_type"]]
        parsed = kind.from_dict(copy.deepcopy(config | thetas))
        keys = {key: theta for key, theta in thetas.items() if not hasattr(parsed, key)}
        keys |= _rope_scaling(rope.get("full_attention") or {})
        is_harmless = kind.from_dict(copy.deepcopy(config | keys)).rope_parameters == rope
    except Exception:  # a model that is newer than these keys may reject them in any way
        return {}
    return keys if is_harmless else {}


def _rope_scaling(rope: Values) -> Values:
    scaling = {k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor")}
    is_plain = all(value == "default" for value in scaling.values())
    return {} if is_plain else {"rope_scaling": scaling}


def portable_tokenizer_config(config: Values, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the text of a tokenizer_config.json that both versions read alike.

    Version 5 renamed a class and a list, and still reads the old names. It also leaves out
    `add_bos_token`, without which the Llama and Gemma classes of version 4 always add a BOS.
    """
    config = {k: v for k, v in config.items() if k not in ("is_local", "local_files_only")}
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if tokenizer("a")["input_ids"] == tokenizer("a", add_special_tokens=False)["input_ids"]:
        config["add_bos_token"] = False
    elif leading_ids(tokenizer) == [tokenizer.bos_token_id]:
        config["add_bos_token"] = True
        config["add_eos_token"] = tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id
    return _dump(config)


def _dump(values: Values) -> str:
    return json.dumps(values, indent=2, sort_keys=True) + "\n"
