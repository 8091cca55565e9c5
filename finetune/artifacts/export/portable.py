"""Amend the files that transformers 5 writes, so that transformers 4 reads them alike."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedTokenizerBase

from finetune.data.tokenizer import leading_ids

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
