"""Resolve a `model.name` that is a run or an adapter, once, before a command uses the config.

Afterwards `model.name` and `model.revision` are a whole model, `model.adapter` is the adapter on it
if there is one, and the `lora` keys describe that adapter. So the config that a run stores resolves
to itself.
"""

import logging
import shlex

from finetune.artifacts.export.integrity import require_intact
from finetune.artifacts.export.load import rewording_base_errors
from finetune.artifacts.export.locate import is_adapter, result_of
from finetune.config import Config, with_values
from finetune.distributed import join_group
from finetune.models.load import empty_model, load_hf_config
from finetune.models.lora.adoption import adopt_settings, contradiction
from finetune.models.lora.peft_format import ADAPTER_CONFIG
from finetune.training.starting_adapter import StartingAdapter, open_adapter
from finetune.utils.errors import InputError
from finetune.utils.text import to_json

log = logging.getLogger(__name__)


def resolve_start(config: Config, base_model: str | None = None) -> Config:
    """Return the resolved config. `base_model` is from `--base-model`.

    `config` must be as it was loaded, since `with_values` makes every key count as set by the user.
    """
    if teacher := config.distill.teacher:  # A teacher may be a run too, but not an adapter.
        distill = config.distill.model_copy(
            update={"teacher": result_of(teacher, "distill.teacher")}
        )
        config = config.model_copy(update={"distill": distill})
    name = result_of(config.model.name, "model.name")
    moved_to = base_model and result_of(base_model, "--base-model")
    revision = config.model.revision
    if config.model.adapter:
        adapter = _open_named_adapter(config.model.adapter, name, revision)
        base = moved_to or name
    elif is_adapter(name, revision):
        if revision:
            download = shlex.join(["hf", "download", name, "--revision", revision])
            raise InputError(
                f"model.revision is for a whole model, and {name} is an adapter. Run `{download} "
                "--local-dir DIR`, and give DIR as model.name, without model.revision."
            )
        adapter = _open_intact(name)
        base = moved_to or _recorded_base(adapter)
    else:
        if base_model:
            log.info("--base-model: model.name is a whole model, so its base is not loaded")
        if name == config.model.name:
            return config
        log.info("model.name: training on from the run's model, %s", name)
        return with_values(config, {"model.name": name})

    revision = None if moved_to else revision or adapter.revision_of(base)
    with rewording_base_errors(base, moved_to):
        model = empty_model(load_hf_config(base, revision))
    recorded = adapter.provenance.settings if adapter.provenance else {}
    values = adopt_settings(model, adapter.saved, config.lora, recorded)
    if own := adapter.quantization:
        if "quantization" in config.model.model_fields_set and config.model.quantization != own:
            raise contradiction(adapter.saved, "model.quantization", config.model.quantization, own)
        values["model.quantization"] = own
    settings = ", ".join(f"{key}={to_json(value)}" for key, value in values.items())
    log.info("adapter: training %s further on %s, with its %s", adapter.name, base, settings)
    if not adapter.provenance:
        log.info("adapter: it has no record of its base's weights, so they cannot be compared")
    if (dropout := adapter.saved.options.lora_dropout) != config.lora.dropout:
        log.info("lora.dropout: %g, where the adapter had %g", config.lora.dropout, dropout)
    values |= {"model.name": base, "model.revision": revision, "model.adapter": adapter.name}
    return with_values(config, values)


def resolve_start_on_all_ranks(config: Config, base_model: str | None) -> Config:
    """Call `resolve_start`, and raise on every rank if it fails on any."""
    with (group := join_group()).reporting_lost_ranks(), group.sharing_errors():
        return resolve_start(config, base_model)


def _open_named_adapter(name: str, model_name: str, revision: str | None) -> StartingAdapter:
    if is_adapter(model_name, revision):
        raise InputError(
            f"model.adapter: model.name is an adapter already ({model_name}). Give only one."
        )
    if not is_adapter(result := result_of(name, "model.adapter")):
        raise InputError(
            f"model.adapter: found no LoRA adapter at {name}. Give a LoRA run, or an adapter's "
            "folder or Hub name. A whole model goes in model.name."
        )
    return _open_intact(result)


def _open_intact(name: str) -> StartingAdapter:
    adapter = open_adapter(name)
    if adapter.provenance:
        require_intact(adapter.saved.folder, adapter.provenance)
    return adapter


def _recorded_base(adapter: StartingAdapter) -> str:
    if adapter.provenance:
        return adapter.provenance.base.name
    options, path = adapter.saved.options, adapter.saved.folder / ADAPTER_CONFIG
    if not (base := (options.base_model_name_or_path or "").strip()):
        raise InputError(f"{path} names no base model. Pass --base-model PATH.")
    return base
