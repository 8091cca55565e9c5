"""Set up the teacher of a distillation run as a frozen copy on every rank."""

import logging
from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from finetune.config import Config
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group, ParallelStrategy
from finetune.memory.planner import Planner
from finetune.models import CausalLM, wrap_model
from finetune.models.hf_compat import aux_loss_coefficient, default_attention
from finetune.models.hf_model import HFCausalLM
from finetune.models.load import empty_model
from finetune.models.storage import (
    cast_weights,
    defer_quantization,
    half_dtype_or_fp32,
    load_deferred,
    planned_formats,
    quantization_of,
    set_planned_formats,
)
from finetune.models.teacher import (
    about_teacher,
    load_teacher,
    teacher_architecture,
    teacher_config,
)
from finetune.objectives import Distillation
from finetune.parity.distillation import stock_distillation_loss
from finetune.parity.reference import Reference
from finetune.training.inspection import (
    Findings,
    adopt_survey,
    inspect_model,
    warn_of_decoded_matrices,
)

log = logging.getLogger(__name__)


def prepare_teacher(
    planner: Planner, corpus: Corpus, group: Group, loaded: PreTrainedModel | None = None
) -> tuple[Distillation, Findings, Planner]:
    """Place the teacher, which then lacks only its kernels, and update the planner by its survey.

    `loaded` takes the place of the weights of `distill.teacher`.
    """
    config, teacher, estimator = planner.config, planner.dims.teacher, planner.estimator.teacher
    assert teacher and estimator
    model = wrap_model(_load_frozen(config, group, loaded), config.train.fast_path)
    model.allows_dropout = False
    settings = config, corpus, planner.shape, group.device, estimator.precision, "auto", "teacher"
    with about_teacher():
        findings = group.on_main(lambda: inspect_model(model.eval(), *settings))
    log.info("teacher: %s, %s", config.distill.teacher, estimator.describe_storage())
    log.info("teacher: centring: %s", findings.centring)
    log.info("teacher: block precision: %s, %s", *findings[2:])
    if config.distill.quantization == "fp8":
        warn_of_decoded_matrices(model.model, findings.block_precision, "distill.quantization")
    teacher = teacher._replace(dims=adopt_survey(model, findings, teacher.dims))
    planner = replace(planner, dims=planner.dims._replace(teacher=teacher))
    return _place(model, config, group), findings, planner


def stock_distillation(config: Config, group: Group) -> Distillation:
    """Return the objective of an ordinary trainer, whose teacher is uncentred and runs SDPA.

    Only its `reference_terms` work.
    """
    hf_model = _load_frozen(config, group)
    return _place(HFCausalLM(hf_model), config, group, default_attention(hf_model))


def _load_frozen(
    config: Config, group: Group, loaded: PreTrainedModel | None = None
) -> PreTrainedModel:
    """Return the teacher, quantized as `distill.quantization` says. Only rank 0 has its weights."""
    with group.sharing_errors():
        dtype = half_dtype_or_fp32(teacher_architecture(config).dtype)
        if group.is_main:
            loaded = loaded or load_teacher(config, defer=group.world_size > 1)
    architecture, formats = group.on_main(lambda: (loaded and loaded.config, _formats(loaded)))
    model = (loaded or empty_model(architecture)).eval().requires_grad_(False)
    cast_weights(model, dtype, text_only=False)
    if aux_loss_coefficient(model.config):  # Nothing balances a teacher's experts.
        model.config.get_text_config().output_router_logits = False
    if quantization_of(teacher_config(config), model.config) != "none":
        is_fp8 = config.distill.quantization == "fp8"
        set_planned_formats(model, dict.fromkeys(formats, "fp8") if is_fp8 else formats)
        defer_quantization(model, group.device, keep_originals=False)
        load_deferred(model)
    return model


def _formats(model: PreTrainedModel | None) -> dict[str, str]:
    assert model
    return planned_formats(model)


def _place(model: CausalLM, config: Config, group: Group, attention: str = "eager") -> Distillation:
    """Fuse the teacher and copy it to every rank. Its reference, if any, runs `attention`."""
    hf_model, strategy, temperature = (
        model.model,
        ParallelStrategy(group),
        config.distill.temperature,
    )
    reference = Reference(hf_model) if config.parity.every else None
    with about_teacher():
        model.fuse()
    strategy.place(model)
    if not reference:
        return Distillation(model.eval(), temperature, None)
    reference.share_weights(hf_model, strategy)
    if attention != "eager":
        reference.model.set_attn_implementation(attention)
    stock_loss = partial(stock_distillation_loss, reference.model, temperature)
    return Distillation(model.eval(), temperature, stock_loss)
