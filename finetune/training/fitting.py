"""Try micro-batch plans on the placed model until one fits and works."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from finetune.config import with_values
from finetune.config.plan import ExecutionPlan
from finetune.data.batch import first_rows
from finetune.data.packing.corpus import Corpus
from finetune.distributed import ParallelStrategy
from finetune.distributed.strategy import SharedOutOfMemory
from finetune.memory import allocator
from finetune.memory.fit import describe_gain, more_memory, require_fit
from finetune.memory.planner import MAX_PARITY_SHARE, Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.models import CausalLM
from finetune.models.blocks import blocks_of, set_checkpointing
from finetune.models.host_embedding import offload_embeddings
from finetune.models.lora import trained_tokens
from finetune.models.offload import ActivationOffloader
from finetune.objectives import Objective
from finetune.optim.adamw import make_adamw
from finetune.parity.check import ParityChecker
from finetune.parity.reference import Reference
from finetune.training.inspection import Findings
from finetune.training.kernels import apply_kernels, apply_teacher_kernels
from finetune.training.proof import ProofFailed, fallbacks, prove
from finetune.training.samples import SampleGenerator
from finetune.training.step import StepRunner
from finetune.training.warm_up import capture_and_reserve, warm_up
from finetune.utils.device import GIB, device_name
from finetune.utils.errors import RunError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSetup:
    runner: StepRunner
    checker: ParityChecker | None  # None when parity is off
    sample_generator: SampleGenerator | None  # None without `eval.prompts` and `eval.metric`
    plan: ExecutionPlan


class PreviousChoices(NamedTuple):
    """What a resumed run had chosen by measuring. It keeps that, as each rounds differently."""

    attention_backends: Sequence[str] = ()
    cuda_graphs: bool | None = None
    share_prefixes: bool | None = None
    teacher_backends: Sequence[str] = ()
    block_precision: str | None = None


class PlacedModel(NamedTuple):
    """A model on its device, with all else that stays the same for each plan that is tried."""

    model: CausalLM
    objective: Objective
    strategy: ParallelStrategy
    corpus: Corpus
    reference: Reference | None
    sample_generator: SampleGenerator | None
    findings: Findings
    previous: PreviousChoices
    teacher_findings: Findings | None = None


def fit_what_works(placed: PlacedModel, planner: Planner) -> TrainingSetup:
    """Fit a model without a `ModelSpec`, and leave out whichever part fails its proof."""
    reason, ran = "", False
    for parts, attempt in chain([([], planner)], fallbacks(planner)):
        if parts:
            log.info("fast path: trying without %s", " and ".join(parts))
        try:
            return fit(placed, attempt, dict.fromkeys(parts, reason), proves=True)
        except ProofFailed as failure:
            log.info("fast path: that fails: %s", failure)
            if not parts:
                reason, ran = str(failure), failure.ran
        _discard_plan(placed)
    if ran:  # Nothing cures it, so the check of step 1 reports it, as `parity.on_fail` says.
        return fit(placed, planner)
    teacher = placed.objective.teacher
    its_teacher = f", or its {teacher.model.config.model_type} teacher," if teacher else ""
    raise RunError(
        f"this {placed.model.model.config.model_type} model{its_teacher} does not run on the fast "
        f"path with these settings ({reason}). Leave train.compile, train.precision and "
        "memory.checkpointing at auto, or set train.fast_path=false."
    ).shared()


def fit(
    placed: PlacedModel,
    planner: Planner,
    failed: Mapping[str, str] | None = None,
    proves: bool = False,
) -> TrainingSetup:
    """Apply the kernels and warm up, with the first of the planner's plans that really fits."""
    for candidate in planner.plans():
        try:
            return _try_plan(placed, planner, candidate, failed or {}, proves)
        except _LargerAttention as chosen:
            planner, names = chosen.args
            log.info("memory: planning again, as %s attention needs more", "/".join(names))
            require_fit(planner)
            break
        except torch.OutOfMemoryError as error:
            log.warning("memory: that plan does not fit")
            if not (placed.strategy.can_retry or isinstance(error, SharedOutOfMemory)):
                raise _out_of_memory(placed) from None
        _discard_plan(placed)
    else:
        raise _out_of_memory(placed)
    _discard_plan(placed)
    return fit(placed, planner, failed, proves)


class _LargerAttention(Exception):
    """The chosen backends need more memory than planned. `args` are a planner and their names."""


def _out_of_memory(placed: PlacedModel) -> RunError:
    return RunError(
        f"out of memory on {device_name(placed.strategy.device)}, although the estimate fitted. "
        "`finetune plan` with a lower memory.limit_gib names settings that take less."
    )


def _try_plan(
    placed: PlacedModel,
    planner: Planner,
    plan: MicroBatchPlan,
    failed: Mapping[str, str],
    proves: bool,
) -> TrainingSetup:
    model, objective, strategy, corpus, reference, sample_generator, findings, previous, _ = placed
    findings = findings.for_precision(planner.hardware.precision)
    config, device, group = planner.config, strategy.device, strategy.group
    _log_plan(planner, plan)
    offloader = _start_offloading(placed, planner, plan)
    moments = {"memory.offload": "optimizer" if "optimizer" in plan.offload else "none"}
    optimizer, shape = (
        make_adamw(model, with_values(config, moments)),
        planner.estimator.micro_batch_shape(plan.micro_batch_size),
    )
    runner = StepRunner(model, objective, optimizer, strategy, shape, config.train.max_grad_norm)
    attention, kernels = apply_kernels(
        runner, planner, corpus, shape, findings.block_precision, previous.attention_backends
    )
    names = model.kernels.backend_names
    chosen = replace(planner, attention_backends=names)
    chosen, teacher = _start_teacher(placed, runner, chosen)
    if chosen.estimate(plan).activations > planner.estimate(plan).activations:
        raise _LargerAttention(chosen, [*names, *teacher.get("attention_backends", ())])
    set_checkpointing(model, plan.checkpointing, offloader, plan.tiles)
    checker = None
    if reference and config.parity.every:
        lengths = planner.parity_seq_len(plan), planner.parity_tokens
        checker = ParityChecker(runner, reference, *lengths, config.limits.max_loss_delta)
    if proves:
        rows = first_rows(corpus.train, config.parity.tokens, group.world_size)
        prove(runner, checker, rows, config)
    if strategy.name != "single":
        strategy.try_on_all_ranks(partial(warm_up, runner, None, corpus))
    graphs_reason = capture_and_reserve(
        runner, checker, sample_generator, corpus, planner, plan, previous.cuda_graphs
    )

    left_out = {**(findings.survey.left_out if findings.survey else {}), **failed}
    for part, reason in left_out.items():
        log.warning("fast path: this model runs without %s: %s", part, reason)
    has_graphs, checked_length = bool(runner.graphs), checker.max_seqlen if checker else None
    if device.type == "cuda":
        log.info("CUDA graphs: %s, as %s", "on" if has_graphs else "off", graphs_reason)
    estimated = float(chosen.estimate(plan, has_graphs, checked_length).peak)
    if sample_generator:
        estimated += sample_generator.plan_memory(planner, plan, has_graphs)
    quantization, is_lora = planner.estimator.quantization, bool(config.lora.rank)
    choices = ExecutionPlan(
        device=group.on_main(lambda: device_name(device)),
        processes=group.world_size,
        strategy=strategy.name,
        precision=planner.hardware.precision,
        compiled=planner.compiled,
        storage=planner.estimator.describe_storage(plan.offload),
        quantization=None if quantization == "none" else quantization,
        centring=findings.centring,
        block_precision=findings.block_precision,
        block_precision_reason=findings.block_precision_reason,
        token_rows=trained_tokens(model.model) if is_lora else None,
        embedding_rows=len(model.model.get_input_embeddings().weight) if is_lora else None,
        fast_path=model.fast,
        left_out=left_out or None,
        attention=attention.name,
        attention_reason=attention.reason,
        attention_trials=attention.trials,
        attention_backends=list(names) if len(names) > 1 else None,
        kernels=kernels,
        share_prefixes=shape.shared,
        share_prefixes_reason=planner.sharing_reason,
        tree_tokens=shape.seq_len if shape.shared else None,
        cuda_graphs=has_graphs,
        cuda_graphs_reason=graphs_reason,
        estimated_gib=estimated / GIB,
        micro_batch_size=plan.micro_batch_size,
        checkpointing=plan.checkpointing,
        tiles=plan.tiles if plan.tiles > 1 else None,
        offload=list(plan.offload) or None,
        checked_length=checked_length,
        teacher=teacher or None,
    )
    return TrainingSetup(runner, checker, sample_generator, choices)


def _start_teacher(
    placed: PlacedModel, runner: StepRunner, planner: Planner
) -> tuple[Planner, dict[str, Any]]:
    """Apply a teacher's kernels. Return a planner that knows them, and `ExecutionPlan.teacher`."""
    model, dims, estimator = placed.objective.teacher, planner.dims, planner.estimator.teacher
    if not (model and dims.teacher and estimator and placed.teacher_findings):
        return planner, {}
    findings = placed.teacher_findings.for_precision(estimator.precision)
    preferred = placed.previous.teacher_backends
    kernels = apply_teacher_kernels(runner, planner, placed.corpus, findings, preferred)
    left_out = findings.survey.left_out if findings.survey else {}
    for part, reason in left_out.items():
        log.warning("fast path: the teacher runs without %s: %s", part, reason)
    names = model.kernels.backend_names
    dims = dims._replace(teacher=dims.teacher._replace(attention_backends=names))
    return replace(planner, dims=dims), {
        "storage": estimator.describe_storage(),
        "centring": findings.centring,
        "block_precision": findings.block_precision,
        "block_precision_reason": findings.block_precision_reason,
        "attention_backends": list(names),
        "kernels": kernels,
        "left_out": dict(left_out),
    }


def _log_plan(planner: Planner, plan: MicroBatchPlan) -> None:
    shape, length = planner.shape, planner.parity_seq_len(plan)
    batch = planner.estimator.micro_batch_shape(plan.micro_batch_size)
    log.info("shared prefixes: %s, as %s", "on" if batch.shared else "off", planner.sharing_reason)
    log.info(
        "micro-batch: %d x %d tokens, %d of %d blocks recomputed%s; %.2f GiB by estimate",
        *(batch.batch_size, batch.seq_len, plan.checkpointing, planner.dims.num_layers),
        f" in {plan.tiles} tiles" * (plan.tiles > 1),
        planner.estimate(plan).peak / GIB,
    )
    if plan.offload:
        log.info(
            "memory.offload: %s, in %.2f GiB of host memory%s",
            *(", ".join(plan.offload), planner.estimator.offloaded_bytes(plan) / GIB),
            ", as nothing else fits" * (planner.config.memory.offload == "auto"),
        )
    if planner.hardware.on_gpu and plan == planner.best:
        log.info("memory: by estimate, %s", describe_gain(more_memory(planner)))
    if not planner.config.parity.every:
        return
    if length < min(shape.max_seqlen, planner.parity_tokens):
        log.warning(
            "parity: to fit in memory, checks use the last %d tokens of each example", length
        )
    elif planner.parity_tokens < shape.seq_len:
        log.warning(
            "parity: to take at most %.0f%% of this run's time, checks use %d tokens of a row. "
            "parity.tokens=%d checks whole rows",
            *(100 * MAX_PARITY_SHARE, planner.parity_tokens, shape.seq_len),
        )


def _start_offloading(
    placed: PlacedModel, planner: Planner, plan: MicroBatchPlan
) -> ActivationOffloader | None:
    """Offload the embedding and the reference's activations, if the plan does, and pin buffers."""
    device, reference = placed.strategy.device, placed.reference
    if "embedding" in plan.offload:
        offload_embeddings(placed.model.model, device, reference and reference.model)
    if "activations" not in plan.offload:
        return None
    offloader = ActivationOffloader(device, planner.estimator.offloaded_inputs(plan))
    if reference:
        set_checkpointing(reference.model, len(blocks_of(reference.model)), offloader)
    return offloader


def _discard_plan(placed: PlacedModel) -> None:
    placed.model.zero_grad()
    set_checkpointing(placed.model, 0)  # This and the next free an offloader's host memory.
    if reference := placed.reference:
        set_checkpointing(reference.model, len(blocks_of(reference.model)))
    torch.compiler.reset()  # Otherwise every plan's graphs count towards the recompile limit.
    allocator.release()
