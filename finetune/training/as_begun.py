"""Resume a run as it began, where this version would set up a new run of that config otherwise.

Earlier versions left some models unpacked, loaded only the text part of some multimodal models,
trained the towers of others, and stored fewer matrices in bf16 or 4 bits. A checkpoint shows all of
that by its identity and its tensors, and so do the checkpoints that are written after the resume.
"""

import copy
import logging
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.artifacts.checkpoint.store import Checkpoint
from finetune.artifacts.checkpoint.tensors import saved_dtypes
from finetune.config import Config, with_values
from finetune.data.packing.corpus import build_corpus
from finetune.models.hf_compat import Conv1D, aux_loss_coefficient
from finetune.models.load import empty_model
from finetune.models.lora.also_train import matches
from finetune.models.lora.selection import all_expert_matrices
from finetune.models.multimodal import is_multimodal, non_text_paths, text_modules, text_only
from finetune.models.storage import TRAINED_IN_FULL, storable, weight_slots
from finetune.training.format_1 import is_format_1, legacy_rows
from finetune.training.identity import Identity
from finetune.training.inputs import Inputs
from finetune.utils.text import join_names

log = logging.getLogger(__name__)


class StoredRun(NamedTuple):
    config: Config
    identity: Identity


def inputs_as_begun(inputs: Inputs, run: StoredRun | None) -> Inputs:
    """Return the inputs that continue `run`. Any other difference is for the resume to refuse."""
    if not run:
        return inputs
    with inputs.group.sharing_errors():
        inputs = _with_experts_as_begun(_as_text_only(_as_unpacked(inputs, run), run), run)
        if is_multimodal(inputs.architecture):
            config = without_towers(inputs.config, empty_model(inputs.architecture), run.config)
            inputs = inputs._replace(config=config)
    return inputs


def _with_experts_as_begun(inputs: Inputs, run: StoredRun) -> Inputs:
    if inputs.config.model.quantization == "none" or run.identity.get("quantizes_experts"):
        return inputs
    if not all_expert_matrices(empty_model(inputs.architecture)):
        return inputs
    log.info("resume: the experts stay unquantized, as when the run began")
    return inputs._replace(quantizes_experts=False)


def _as_text_only(inputs: Inputs, run: StoredRun) -> Inputs:
    whole, text = inputs.architecture, copy.deepcopy(inputs.architecture.get_text_config())
    if whole.model_type == (began_as := run.identity["architecture"].get("model_type")):
        return inputs
    if began_as != text.model_type or not text_only(empty_model(whole)):
        return inputs
    text.dtype = whole.dtype
    log.info("resume: the run began on the text model alone, so its result has no towers")
    return inputs._replace(architecture=text)


def _as_unpacked(inputs: Inputs, run: StoredRun) -> Inputs:
    rows, data = run.identity["rows"], inputs.data
    if rows == inputs.corpus.digest or not (run.config.data.packing and inputs.config.data.packing):
        return inputs
    config = with_values(inputs.config, {"data.packing": False})
    unpacked = inputs._replace(config=config, corpus=build_corpus(data.train, data.eval, config))
    if unpacked.corpus.digest != rows:
        earlier = legacy_rows(unpacked) if is_format_1(run.identity) else None
        if not earlier or earlier.corpus.digest != rows:
            return inputs
    log.info("resume: each row holds one example, as when the run began. A new run would pack them")
    return unpacked


def without_towers(config: Config, model: PreTrainedModel, begun: Config) -> Config:
    """Drop the LoRA names that fit only towers or projectors, if the run `begun` had them."""
    text, paths = text_modules(model), dict(model.named_modules())

    def kept(names: list[str]) -> list[str]:
        unknown = (name for name in names if not any(matches(path, name) for path in text))
        dropped = [name for name in unknown if any(matches(path, name) for path in paths)]
        return [name for name in names if name not in dropped]

    if config.lora != begun.lora.model_copy(update={"dropout": config.lora.dropout}):
        return config
    targets = config.lora.targets and (kept(config.lora.targets) or config.lora.targets)
    values = {"lora.targets": targets, "lora.also_train": kept(config.lora.also_train)}
    return with_values(config, values)


def unavoidable_changes(inputs: Inputs, old: Identity) -> list[str]:
    """Describe where a run of an earlier version cannot go on as it began."""
    if "aux_loss_coefficient" in old:
        return []
    changes, config, architecture = [], inputs.config, inputs.architecture
    if aux_loss_coefficient(architecture):
        changes.append(
            "this version adds the routers' load-balancing loss, which the model's config asks "
            "for and the run left out"
        )
    is_rounded = config.train.weight_dtype == "bf16" and architecture.dtype != torch.bfloat16
    if config.lora.rank and is_rounded:
        model = empty_model(architecture)
        matrices, kinds = storable(model), (nn.Linear, Conv1D, nn.Embedding)
        if any(w in matrices and type(m) not in kinds for m, _, w in weight_slots(model)):
            changes.append(
                "this version also rounds frozen experts and scaled embeddings to bf16, which the "
                "run kept in fp32"
            )
    return changes


def tower_tensors(checkpoint: Checkpoint, model: PreTrainedModel) -> list[str]:
    """Return the names of the checkpoint's weights and adapters in towers and projectors."""
    prefixes = tuple(f"{path}." for path in non_text_paths(model))
    return [name for name in saved_dtypes(checkpoint.path) if f"{name}.".startswith(prefixes)]


def model_as_begun(checkpoint: Checkpoint, model: PreTrainedModel, config: Config) -> None:
    """Make `model` ready for the checkpoint's weights, and record what becomes of its towers.

    Text gave the towers no gradient, so freezing them changes no step of the text model.
    """
    _keep_fp32_weights(checkpoint, model, config)
    if not (names := tower_tensors(checkpoint, model)):
        return
    change = "the adapters on the towers, which text never trained, are left out from here on"
    if not all(".lora_" in name for name in names):
        change = (
            "the towers and projectors, which only weight decay could change, are frozen at the "
            "base model's values from here on"
        )
    checkpoint.state.history.resumes[-1] += f"; {change}"
    log.warning("resume: %s", change)


def _keep_fp32_weights(checkpoint: Checkpoint, model: PreTrainedModel, config: Config) -> None:
    """Keep in fp32 the matrices that the run trained so, although it stores others in bf16."""
    if not config.trains_in_bf16:
        return
    dtypes, matrices = saved_dtypes(checkpoint.path), storable(model)
    named = {name: w for name, w in model.named_parameters() if dtypes.get(name) == "F32"}
    names = [name for name, weight in named.items() if weight in matrices]
    weights = {named[name] for name in names}
    for module, _, weight in weight_slots(model):
        if weight in weights:
            setattr(module, TRAINED_IN_FULL, True)
    if names:
        log.info("resume: keeping %s in fp32, as when the run began", join_names(names, 2))
