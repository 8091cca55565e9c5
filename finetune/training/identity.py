"""Fingerprint a run's model and data, and describe how they differ from an earlier run's."""

import datetime
import json
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel
from xxhash import xxh3_128_hexdigest

from finetune.artifacts.export.provenance import Base, Provenance, describe_provenance
from finetune.artifacts.history import History
from finetune.config import Config
from finetune.config.plan import ExecutionPlan
from finetune.config.schema import dotted_keys
from finetune.data.pins import Pins
from finetune.models.hf_compat import aux_loss_coefficient
from finetune.models.load import digest_weights
from finetune.models.storage import loading_dtype
from finetune.models.teacher import load_teacher
from finetune.training.inputs import Inputs
from finetune.utils.device import DTYPE_NAMES
from finetune.utils.text import join_names, to_json

Identity = dict[str, Any]

# These entries of config.json do not affect what the model computes.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
_DATA_KEYS = [key for key in dotted_keys() if key.startswith("data.")]


def identify(inputs: Inputs, base: PreTrainedModel) -> Identity:
    """Fingerprint the data and the unmodified `base` by content, as paths vary by machine."""
    stores: Sequence[Any] = (inputs.data.eval or inputs.data.train).stores
    identity = {
        "architecture": architecture_of(base),
        "weights": digest_weights(base),
        "rows": inputs.corpus.digest,
        "pins": inputs.data.pins.model_dump(mode="json"),
        # Earlier versions stored neither of these, and did neither.
        "quantizes_experts": inputs.quantizes_experts,
        "aux_loss_coefficient": aux_loss_coefficient(base.config),
        # The sources only serve to name, in an error, the one that has changed.
        "sources": [
            {"examples": source["examples"], "tokens": xxh3_128_hexdigest(store)}
            for source, store in zip(inputs.data.sources, stores, strict=True)
        ],
    }
    if inputs.adapter:
        identity["adapter"] = inputs.adapter.digest
    if inputs.config.distill.teacher:
        teacher = load_teacher(inputs.config, defer=inputs.group.world_size > 1)
        identity["teacher"] = {
            "architecture": architecture_of(teacher),
            "weights": digest_weights(teacher),
        }
    return json.loads(to_json(identity))


def architecture_of(base: PreTrainedModel) -> dict[str, Any]:
    entries = {k: v for k, v in base.config.to_dict().items() if k not in _INCIDENTAL}
    return json.loads(to_json(entries))


def pins_of(identity: Identity, run: Path) -> Pins:
    """Return a run's pins. Format 1 has none: its template saw the date of its config.yaml."""
    if "pins" in identity:
        return Pins.model_validate(identity["pins"])
    if not (config := run / "config.yaml").is_file():
        return Pins()
    return Pins(template_date=datetime.date.fromtimestamp(config.stat().st_mtime))


def initial_provenance(
    config: Config, inputs: Inputs, identity: Identity, plan: ExecutionPlan
) -> Provenance:
    """Describe a run before its first step. `config` has the absolute path of a local model."""
    dtype = DTYPE_NAMES[loading_dtype(config, inputs.architecture.dtype)]
    base = {"name": config.model.name, "dtype": dtype, "digest": identity["weights"]}
    base["revision"] = Pins.model_validate(identity.get("pins", {})).commit_of(config.model)
    base["quantization"] = config.model.quantization
    base["quantizes_experts"] = identity.get("quantizes_experts", False)
    provenance = describe_provenance(
        config, Base.model_validate(base), inputs.data, plan, History()
    )
    provenance.began_from = inputs.adapter.describe() if inputs.adapter else None
    rows = inputs.corpus.train
    could_pack = len(rows) > 1 and np.sort(rows.lengths)[:2].sum() <= config.data.max_length
    if could_pack and rows.sizes.max() == 1:  # Packing was off, whatever the config says.
        provenance.settings["data.packing"] = False
    return provenance


def identity_changes(old: Identity, new: Identity, old_config: Config, config: Config) -> list[str]:
    """Describe the first that differs of the model, the starting adapter and the data."""
    entries = describe_changes(old["architecture"], new["architecture"])
    if entries or old["weights"] != new["weights"]:
        what = "its weights differ"
        if entries:
            what = f"its config.json differs ({join_names(entries, 3)})"
        renamed = config_changes(old_config, config, ["model.name", "model.revision"])
        return [*renamed, f"the model has changed: {what}"]
    if old.get("adapter") != new.get("adapter"):
        renamed = config_changes(old_config, config, ["model.adapter"])
        return [*renamed, "the adapter that it starts from has changed"]
    if teacher := old.get("teacher"):
        entries = describe_changes(teacher["architecture"], new["teacher"]["architecture"])
        if entries or teacher["weights"] != new["teacher"]["weights"]:
            renamed = config_changes(old_config, config, ["distill.teacher"])
            return [*renamed, "the teacher has changed"]
    if old["rows"] == new["rows"]:
        return []
    sources = [*config.data.train, *(config.data.eval or [])]
    changes = config_changes(old_config, config, _DATA_KEYS) + [
        f"{source.path} gives other tokens, in {after['examples']:,} examples "
        f"({before['examples']:,} before)"
        for source, before, after in zip(sources, old["sources"], new["sources"], strict=False)
        if before != after
    ]
    reason = "; ".join(changes) or "this version lays its rows out differently"
    return [f"the data has changed: {reason}"]


def describe_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Describe the values that differ. A key that one side lacks is no change.

    Versions of transformers differ in which entries of config.json they fill in.
    """
    return [
        f"{key} was {to_json(old[key])} and is now {to_json(new[key])}"
        for key in old
        if key in new and new[key] != old[key]
    ]


def config_changes(old: Config, new: Config, keys: Sequence[str]) -> list[str]:
    def value(config: Config, key: str) -> Any:
        setting = attrgetter(key)(config)
        is_sources = key in ("data.train", "data.eval") and setting
        return [source.model_dump() for source in setting] if is_sources else setting

    return describe_changes(*({key: value(config, key) for key in keys} for config in (old, new)))
