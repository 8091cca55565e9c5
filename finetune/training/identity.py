"""What a run's model and data are, by content, and how they differ from an earlier run's."""

import json
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np
import xxhash
from transformers import PreTrainedModel

from finetune.artifacts.export.provenance import Base, Provenance, describe_provenance
from finetune.artifacts.history import History
from finetune.config import Config
from finetune.config.plan import ExecutionPlan
from finetune.config.schema import dotted_keys
from finetune.models.load import digest_weights
from finetune.models.storage import loading_dtype
from finetune.training.inputs import Inputs
from finetune.utils.device import DTYPE_NAMES
from finetune.utils.text import join_names, to_json

Identity = dict[str, Any]

# Entries of config.json that say nothing of what the model computes.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
_DATA_KEYS = [key for key in dotted_keys() if key.startswith("data.")]


def identify(inputs: Inputs, base: PreTrainedModel) -> Identity:
    """`base` is the model as published. Paths play no part: they change with the machine."""
    stores = (inputs.data.eval or inputs.data.train).stores
    identity = {
        "architecture": architecture_of(base),
        "weights": digest_weights(base),
        "rows": inputs.corpus.digest,
        "pins": inputs.data.pins.model_dump(mode="json"),
        # These only serve to say which source it is that has changed.
        "sources": [
            {"examples": account["examples"], "tokens": _digest(store)}
            for account, store in zip(inputs.data.sources, stores, strict=True)
        ],
    }
    return json.loads(to_json(identity))


def architecture_of(base: PreTrainedModel) -> dict[str, Any]:
    entries = {k: v for k, v in base.config.to_dict().items() if k not in _INCIDENTAL}
    return json.loads(to_json(entries))


def architecture_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Describe the entries of config.json that differ. Versions differ in which they fill in."""
    return [_change(key, old[key], new[key]) for key in old if new.get(key, old[key]) != old[key]]


def provenance_of(
    config: Config, inputs: Inputs, identity: Identity, plan: ExecutionPlan
) -> Provenance:
    """Describe a run before its first step. `config` has the whole path of a local model."""
    dtype = DTYPE_NAMES[loading_dtype(config, inputs.architecture.dtype)]
    base = {"name": config.model.name, "dtype": dtype, "digest": identity["weights"]}
    provenance = describe_provenance(
        config, Base.model_validate(base), inputs.data, plan, History()
    )
    rows = inputs.corpus.train
    could_pack = len(rows) > 1 and np.sort(rows.lengths)[:2].sum() <= config.data.max_length
    if could_pack and rows.sizes.max() == 1:  # the run turned it off, or it was never on
        provenance.settings["data.packing"] = False
    return provenance


def differences(then: Identity, now: Identity, earlier: Config, config: Config) -> list[str]:
    """`earlier` is the config that `then` was made with."""
    entries = architecture_changes(then["architecture"], now["architecture"])
    if entries or then["weights"] != now["weights"]:
        what = (
            f"its config.json differs ({join_names(entries, 3)})"
            if entries
            else "its weights differ"
        )
        return [*changes(earlier, config, ["model.name"]), f"the model has changed: {what}"]
    if then["rows"] == now["rows"]:
        return []
    sources = [*config.data.train, *(config.data.eval or [])]
    changed = [
        f"{source.path} gives other tokens, in {after['examples']:,} examples "
        f"({before['examples']:,} before)"
        for source, before, after in zip(sources, then["sources"], now["sources"], strict=False)
        if before != after
    ]
    found = "; ".join([*changes(earlier, config, _DATA_KEYS), *changed])
    return [f"the data has changed: {found or 'this version lays its rows out differently'}"]


def changes(earlier: Config, config: Config, keys: Iterable[str]) -> list[str]:
    def value(settings: Config, key: str) -> Any:
        found = attrgetter(key)(settings)
        is_sources = key in ("data.train", "data.eval") and found
        return [source.model_dump() for source in found] if is_sources else found

    pairs = {key: (value(earlier, key), value(config, key)) for key in keys}
    return [_change(key, old, new) for key, (old, new) in pairs.items() if old != new]


def _change(name: str, old: Any, new: Any) -> str:
    return f"{name} was {to_json(old)} and is now {to_json(new)}"


def _digest(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)
