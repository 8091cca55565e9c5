"""Everything between loading a model and its warm-up: quantizing, precision and sharding."""

import logging
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.config.schema import LoraConfig
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group, ParallelStrategy
from finetune.memory import allocator
from finetune.memory.fit import choose_strategy, plan_run
from finetune.memory.planner import Planner
from finetune.memory.sharing import choose_sharing
from finetune.models import CausalLM, wrap_model
from finetune.models.dropout import has_dropout
from finetune.models.generic import GenericCausalLM
from finetune.models.host_embedding import offload_embeddings
from finetune.models.lora import add_adapters, trained_tokens
from finetune.models.lora.also_train import also_trained, keep_in_fp32
from finetune.models.multimodal import freeze_non_text
from finetune.models.precision import FP16_ATTENTION
from finetune.models.storage import (
    cast_weights,
    defer_quantization,
    deferred,
    load_deferred,
    planned_formats,
    quantization_of,
    set_planned_formats,
)
from finetune.objectives import Objective, make_objective
from finetune.parity.reference import Reference
from finetune.training.fitting import (
    PlacedModel,
    PreviousChoices,
    TrainingSetup,
    fit,
    fit_what_works,
)
from finetune.training.inputs import Prompts
from finetune.training.inspection import (
    Findings,
    adopt_survey,
    inspect_model,
    warn_of_decoded_matrices,
)
from finetune.training.samples import SampleGenerator
from finetune.training.task import Task
from finetune.training.teacher import prepare_teacher
from finetune.utils.device import device_name
from finetune.utils.text import join_names

log = logging.getLogger(__name__)


def prepare(
    config: Config,
    corpus: Corpus,
    hf_model: PreTrainedModel,
    group: Group,
    prompts: Prompts | None = None,
    previous: PreviousChoices | None = None,
    teacher: PreTrainedModel | None = None,
    task: Task | None = None,
) -> TrainingSetup:
    """Make `hf_model` ready to train, in place, with the fastest micro-batch plan that fits.

    Whatever is chosen by measuring is chosen on rank 0, for all ranks. A resumed run passes its
    `previous` choices. A `teacher` takes the place of the weights of `distill.teacher`.
    """
    device, previous = group.device, previous or PreviousChoices()
    planner = plan_memory(config, corpus, hf_model, group, previous.share_prefixes)
    strategy = choose_strategy(planner, group)
    model = wrap_model(hf_model, config.train.fast_path).eval()
    is_quantized = quantization_of(config, hf_model.config) != "none"
    # Only rank 0 can read the originals, and it cannot run a sharded model alone.
    quantize_base(hf_model, config, device, bool(config.parity.every) and not strategy.sharded)
    if is_quantized and not strategy.sharded:
        load_deferred(hf_model)
    elif config.model.quantization != "none" and config.parity.every:
        log.info("parity: under fsdp, checks do not measure what quantization adds to the loss")
    findings = group.on_main(lambda: _inspect(model, planner, strategy, corpus, previous))
    planner = replace(planner, dims=adopt_survey(model, findings, planner.dims))
    objective: Objective
    if config.distill.teacher:
        objective, teacher_findings, planner = prepare_teacher(planner, corpus, group, teacher)
    else:
        objective, teacher_findings = make_objective(config, planner.shape.max_seqlen), None
    if objective.scores_examples and (has_dropout(hf_model) or config.lora.dropout):
        model.allows_dropout = False
        level = logging.WARNING if config.lora.dropout else logging.INFO
        log.log(level, "dropout: off, as %s compares log-probabilities", config.train.objective)
    models = [model, objective.teacher] if objective.teacher else [model]
    if planner.trees and not all(each.runs_trees for each in models):
        planner = choose_sharing(planner, corpus)
    if config.lora.rank:
        _log_extra_trainables(hf_model, config.lora)
    needs_reference = config.parity.every or prompts or task
    reference = place_model(model, planner, strategy, objective if needs_reference else None)
    sample_generator = None
    if reference and (prompts or task):
        sample_generator = SampleGenerator(reference, planner, prompts, task)
    placed = PlacedModel(
        model,
        objective,
        strategy,
        corpus,
        reference,
        sample_generator,
        findings,
        previous,
        teacher_findings,
    )
    if any(isinstance(each, GenericCausalLM) for each in models):
        return fit_what_works(placed, planner)
    return fit(placed, planner)


def plan_memory(
    config: Config,
    corpus: Corpus,
    hf_model: PreTrainedModel,
    group: Group,
    had_sharing: bool | None = None,
) -> Planner:
    """Plan the memory of a loaded model, and enforce `memory.limit_gib` from here on."""
    published_dtype = group.on_main(lambda: hf_model.config.dtype)
    planner = plan_run(config, corpus, hf_model, published_dtype, group, had_sharing)
    if (limit := config.memory.limit_gib) and group.device.type == "cuda":
        allocator.enforce_limit(group.device, limit)
    elif limit:
        log.info("memory.limit_gib: on a CPU it steers the plan, and nothing enforces it")
    return planner


def quantize_base(
    hf_model: PreTrainedModel, config: Config, device: torch.device, keep_originals: bool
) -> None:
    """Apply `model.quantization`, except to the modules of `lora.also_train`, which become fp32.

    The matrices are quantized by `load_deferred`, or else when the strategy places them.
    """
    keep_in_fp32(also_trained(hf_model, config.lora).values())
    if config.model.quantization == "fp8":
        set_planned_formats(hf_model, dict.fromkeys(planned_formats(hf_model), "fp8"))
    if quantization_of(config, hf_model.config) != "none":
        defer_quantization(hf_model, device, keep_originals)


def place_model(
    model: CausalLM, planner: Planner, strategy: ParallelStrategy, objective: Objective | None
) -> Reference | None:
    """Cast the weights, add the adapters, fuse the blocks, and move or shard the model.

    Given an `objective`, also return a reference for it: a copy of the model from just before it is
    fused, which shares its weights.
    """
    config, hf_model = planner.config, model.model
    cast_weights(hf_model, planner.estimator.matrix_dtype)
    freeze_non_text(hf_model)
    if config.lora.rank:
        add_adapters(hf_model, config.lora, config.train.seed)
    reference = Reference(hf_model, objective) if objective else None
    model.fuse()
    if "embedding" in planner.best.offload and strategy.name == "single":
        offload_embeddings(hf_model, strategy.device)  # It need never be on the GPU.
    strategy.place(model)
    if reference:
        reference.share_weights(hf_model, strategy)
    return reference


def _inspect(
    model: CausalLM,
    planner: Planner,
    strategy: ParallelStrategy,
    corpus: Corpus,
    previous: PreviousChoices,
) -> Findings:
    """Survey a model that runs its own blocks, and apply the precision policy."""
    device, precision = strategy.device, planner.hardware.precision
    compiled = "compiled" if planner.compiled else "not compiled"
    log.info("device: %s, %s, %s", device_name(device), precision, compiled)
    log.info("storage: %s", planner.estimator.describe_storage())
    loaded_dtype = model.model.get_input_embeddings().weight.dtype
    is_whole = not (strategy.sharded or any(map(deferred, model.modules())))
    stays_on_device = is_whole and "embedding" not in planner.best.offload
    if loaded_dtype == planner.estimator.matrix_dtype and stays_on_device:
        model.to(device)  # It goes there anyway, and then the passes below need not stream it.
    config = planner.config
    findings = inspect_model(
        model, config, corpus, planner.shape, device, precision, config.train.block_precision
    )
    # A resumed run keeps its MLPs in bf16 if it began under a version with a looser bound for them.
    auto_takes_fp16 = config.train.block_precision == "auto" and findings.block_precision == "fp16"
    if auto_takes_fp16 and previous.block_precision == FP16_ATTENTION:
        reason = "as when the run began. A new run would get fp16"
        findings = findings._replace(block_precision=FP16_ATTENTION, block_precision_reason=reason)
    log.info("centring: %s", findings.centring)
    log.info("block precision: %s, %s", findings.block_precision, findings.block_precision_reason)
    if config.model.quantization == "fp8":
        warn_of_decoded_matrices(model.model, findings.block_precision, "model.quantization")
    return findings


def _log_extra_trainables(hf_model: PreTrainedModel, lora: LoraConfig) -> None:
    if in_full := also_trained(hf_model, lora):
        log.info("lora.also_train: training %s in full", join_names(in_full))
    reasons = {"untrained": "the base model never learned", "new": "are new"}
    for reason, which in reasons.items():
        if tokens := [t["token"] for t in trained_tokens(hf_model) if t["reason"] == reason]:
            log.info(
                "lora: training the embedding and LM-head rows of tokens that %s: %s",
                which,
                join_names(tokens),
            )
