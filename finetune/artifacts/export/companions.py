"""The files that accompany a model's weights: tokenizer, chat template, configs and processor.

A run collects them before step 1 and keeps them in memory, so its checkpoints and final model get
the same bytes even if the base model or template file changes. Configs suit transformers 4 and 5.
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
from transformers.utils import logging as hf_logging

from finetune.data.tokenizer import leading_special_ids
from finetune.models.hf_compat import hub_commit
from finetune.utils.errors import InputError, first_line

log = logging.getLogger(__name__)

Files = dict[str, bytes]  # maps a path inside a model's folder to its content
ConfigDict = dict[str, Any]

GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
# The base model's config.json is kept under this name for its legacy RoPE keys. It is not exported.
BASE_CONFIG = "base_config.json"
# Other programs read these files of the base model, and transformers 5 does not write them.
COPIED_PATTERNS = (
    *("*processor_config.json", PROCESSOR_TEMPLATE),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "vocab.json", "vocab.txt", "merges.txt"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
)
_LEGACY_ROPE_KEY = re.compile(r"(^|_)(rope|rotary)_(?!parameters$)")
# These are transformers 4's names for the RoPE base frequency of each layer type.
_THETA_KEYS = {
    "full_attention": ("rope_theta", "global_rope_theta"),
    "sliding_attention": ("rope_local_base_freq", "local_rope_theta"),
}


def collect_companions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, source: str | None, is_chat: bool
) -> Files:
    """Serialize the tokenizer and the generation config, and add the other files of `source`.

    `source` is a folder or a Hub name. `is_chat` says that the tokenizer's template was trained.
    """
    files = base_model_files(source, is_chat, hub_commit(model)) if source else {}
    try:
        with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
            tokenizer.save_pretrained(scratch)
            # GenerationConfig.save_pretrained refuses settings that many published models have,
            # such as a temperature without do_sample.
            model.generation_config.to_json_file(Path(scratch, GENERATION_CONFIG))
            files |= read_files(Path(scratch))
        config = json.loads(files[TOKENIZER_CONFIG])
        files[TOKENIZER_CONFIG] = _portable_tokenizer_config(config, tokenizer).encode()
    except OSError:
        raise
    except Exception as error:  # transformers and tokenizers share no base class
        raise InputError(
            f"model.name: its tokenizer or generation config cannot be saved ({first_line(error)})"
            f"\nCorrect {TOKENIZER_CONFIG} or {GENERATION_CONFIG} in a copy of the model."
        ) from None
    return files


def base_model_files(source: str, is_chat: bool, revision: str | None = None) -> Files:
    """Return the files to copy from the model `source`, with its config.json as `BASE_CONFIG`."""
    if not (folder := _local_folder(source, revision)):
        return {}
    files = read_files(folder, COPIED_PATTERNS)
    if is_chat:  # or a processor would prefer it to the trained one, in chat_template.jinja
        files.pop(PROCESSOR_TEMPLATE, None)
    if (folder / "config.json").is_file():
        files[BASE_CONFIG] = (folder / "config.json").read_bytes()
    return files


def read_files(folder: Path, patterns: Iterable[str] = ("**/*",)) -> Files:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the progress bars of transformers and the Hub, which would garble the training bar."""
    were_shown = hf_logging.is_progress_bar_enabled()
    if were_shown:
        hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            hf_logging.enable_progress_bar()


def _local_folder(name: str, revision: str | None) -> Path | None:
    """Return a local folder with the model's small files, or None if they are unavailable."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    patterns = [*COPIED_PATTERNS, "config.json"]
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


def make_portable(path: Path, dtype: str, base_config: ConfigDict) -> None:
    """Rewrite the config.json at `path` so that transformers 4 and 5 load the same model.

    `dtype` is a torch name such as "float32". `base_config` is the base model's config, or empty.
    """
    path.write_text(_dump(_portable_config(json.loads(path.read_bytes()), dtype, base_config)))


def _portable_config(config: ConfigDict, dtype: str, base: ConfigDict) -> ConfigDict:
    """Add the legacy RoPE keys, or readers that predate `rope_parameters` silently use defaults.

    The keys are copied from the base model's config where it has them, and otherwise translated.
    """
    nested = {
        key: _portable_config(value, dtype, base.get(key) or {})
        for key, value in config.items()
        if isinstance(value, dict) and value.get("model_type")
    }
    legacy: ConfigDict = {}
    if rope := config.get("rope_parameters"):
        legacy = _flat_rope(config, rope) if "rope_theta" in rope else _per_layer_rope(config, rope)
        legacy |= {k: v for k, v in base.items() if _LEGACY_ROPE_KEY.search(k) and k not in config}
    return config | nested | legacy | dict.fromkeys(("dtype", "torch_dtype"), dtype)


def _flat_rope(config: ConfigDict, rope: ConfigDict) -> ConfigDict:
    is_neox = config["model_type"].startswith("gpt_neox")
    keys = {"rotary_emb_base" if is_neox else "rope_theta": rope["rope_theta"]}
    if "partial_rotary_factor" in rope:
        keys["rotary_pct" if is_neox else "partial_rotary_factor"] = rope["partial_rotary_factor"]
    return keys | _rope_scaling(rope)


def _per_layer_rope(config: ConfigDict, rope: ConfigDict) -> ConfigDict:
    """Translate RoPE settings that differ by layer type into the model's legacy keys.

    A legacy key is one that the config class converts on loading, and so keeps no attribute for.
    """
    thetas = {
        key: rope[layer_type]["rope_theta"]
        for layer_type, keys in _THETA_KEYS.items()
        for key in keys
        if "rope_theta" in (rope.get(layer_type) or {})
    }
    try:
        config_class = CONFIG_MAPPING[config["model_type"]]
        parsed = config_class.from_dict(copy.deepcopy(config | thetas))
        keys = {key: theta for key, theta in thetas.items() if not hasattr(parsed, key)}
        keys |= _rope_scaling(rope.get("full_attention") or {})
        round_trips = config_class.from_dict(copy.deepcopy(config | keys)).rope_parameters == rope
    except Exception:  # a model that is newer than these keys may reject them in any way
        return {}
    return keys if round_trips else {}


def _rope_scaling(rope: ConfigDict) -> ConfigDict:
    scaling = {k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor")}
    is_plain = all(value == "default" for value in scaling.values())
    return {} if is_plain else {"rope_scaling": scaling}


def _portable_tokenizer_config(config: ConfigDict, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the text of a tokenizer_config.json that transformers 4 and 5 read alike.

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
    elif leading_special_ids(tokenizer) == [tokenizer.bos_token_id]:
        config["add_bos_token"] = True
        config["add_eos_token"] = tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id
    return _dump(config)


def _dump(values: ConfigDict) -> str:
    return json.dumps(values, indent=2, sort_keys=True) + "\n"
