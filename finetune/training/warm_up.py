"""Try micro-batch plans on the placed model until one fits and works, and reserve its memory."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch

from finetune.config.plan import ExecutionPlan
from finetune.data.batch import Row, first_rows
from finetune.data.packing.corpus import Corpus
from finetune.distributed import ParallelStrategy
from finetune.memory import allocator
from finetune.memory.planner import Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.models import CausalLM
from finetune.models.blocks import set_checkpointing
from finetune.models.lora import trained_tokens
from finetune.models.survey import Survey
from finetune.objectives import Objective
from finetune.optim.adamw import allocate_state, make_adamw
from finetune.parity.check import ParityChecker
from finetune.parity.reference import Reference
from finetune.training.graph_trial import try_cuda_graphs
from finetune.training.kernels import apply_kernels
from finetune.training.proof import ProofFailed, fallbacks, prove
from finetune.training.samples import SampleGenerator
from finetune.training.step import StepRunner
from finetune.utils.device import GIB, device_name, fork_rng
from finetune.utils.errors import RunError

log = logging.getLogger(__name__)

# The reference needs about 1 MiB of small allocations a layer, and this much for temporaries.
SPARE_SMALL_MIB = 16


@dataclass(frozen=True)
class TrainingSetup:
    runner: StepRunner
    checker: ParityChecker | None  # None when parity is off
    sample_generator: SampleGenerator | None  # None without `eval.prompts`
    plan: ExecutionPlan


class Findings(NamedTuple):
    """The results of the survey and of the precision policy, which rank 0 shares with all ranks."""

    survey: Survey | None  # None for a model with a `ModelSpec`
    centring: str
    block_precision: str
    block_precision_reason: str


class PreviousChoices(NamedTuple):
    """What a resumed run had chosen by timing. It chooses the same, as each rounds differently."""

    attention_backends: Sequence[str] = ()
    cuda_graphs: bool | None = None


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
        _discard_plan(placed.model)
    if ran:  # Nothing cures it, so the check of step 1 reports it, as `parity.on_fail` says.
        return fit(placed, planner)
    raise RunError(
        f"this {placed.model.model.config.model_type} model does not run on the fast path with "
        f"these settings ({reason}). Leave train.compile, train.precision and "
        "memory.checkpointing at auto, or set train.fast_path=false."
    ).shared()


def fit(
    placed: PlacedModel,
    planner: Planner,
    failed: Mapping[str, str] | None = None,
    proves: bool = False,
) -> TrainingSetup:
    """Apply the kernels and warm up, with the first of the planner's plans that really fits."""
    model, objective, strategy, corpus, reference, sample_generator, findings, previous = placed
    config, device, group = planner.config, strategy.device, strategy.group
    if planner.hardware.precision == "fp32":
        findings = findings._replace(block_precision="fp32")
    for candidate in planner.plans():
        shape, checker = corpus.shape(candidate.micro_batch_size), None
        runner = StepRunner(
            model, objective, make_adamw(model, config), strategy, shape, config.train.max_grad_norm
        )
        log.info(
            "micro-batch: %d x %d tokens, %d of %d blocks recomputed; %.2f GiB by estimate",
            *(shape.batch_size, shape.seq_len, candidate.checkpointing, model.num_layers),
            planner.estimate(candidate).peak / GIB,
        )
        try:
            attention, kernels = apply_kernels(
                runner,
                planner,
                corpus,
                shape,
                findings.block_precision,
                previous.attention_backends,
            )
            set_checkpointing(model, candidate.checkpointing, config.memory.offloads("activations"))
            if reference and config.parity.every:
                checker = ParityChecker(runner, reference, planner.parity_seq_len)
            if proves:
                rows = first_rows(corpus.train, config.parity.tokens, group.world_size)
                prove(runner, checker, rows, config)
            graphs_reason = _capture_and_reserve(runner, checker, placed, planner, candidate)
        except torch.OutOfMemoryError:
            log.warning("memory: that plan does not fit")
            if not strategy.can_retry:
                break
        else:
            left_out = {**(findings.survey.left_out if findings.survey else {}), **(failed or {})}
            for part, reason in left_out.items():
                log.warning("fast path: this model runs without %s: %s", part, reason)
            has_graphs = bool(runner.graphs)
            if device.type == "cuda":
                log.info("CUDA graphs: %s, as %s", "on" if has_graphs else "off", graphs_reason)
            quantization = planner.estimator.quantization
            is_lora, names = bool(config.lora.rank), list(model.kernels.backend_names)
            plan = ExecutionPlan(
                device=group.on_main(lambda: device_name(device)),
                processes=group.world_size,
                strategy=strategy.name,
                precision=planner.hardware.precision,
                compiled=planner.compiled,
                storage=planner.estimator.describe_storage(),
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
                attention_backends=names if len(names) > 1 else None,
                kernels=kernels,
                cuda_graphs=has_graphs,
                cuda_graphs_reason=graphs_reason,
                estimated_gib=planner.estimate(candidate, has_graphs).peak / GIB,
                micro_batch_size=candidate.micro_batch_size,
                checkpointing=candidate.checkpointing,
            )
            return TrainingSetup(runner, checker, sample_generator, plan)
        del runner, checker
        _discard_plan(model)
    raise RunError(
        f"out of memory on {device_name(device)}, although the estimate fitted. `finetune plan` "
        "with a lower memory.limit_gib names settings that take less."
    )


def _capture_and_reserve(
    runner: StepRunner,
    checker: ParityChecker | None,
    placed: PlacedModel,
    planner: Planner,
    plan: MicroBatchPlan,
) -> str:
    """Warm up, with CUDA graphs if the run is to have them, and return the reason for that."""
    config, corpus, had_graphs = planner.config, placed.corpus, placed.previous.cuda_graphs
    preallocates = runner.device.type == "cuda" and config.memory.preallocate
    required, reason = config.train.cuda_graphs is True, planner.why_no_graphs(plan)
    given_reason = "train.cuda_graphs is true" if required else "it was before the checkpoint"
    if had_graphs is False and not required:
        reason = reason or given_reason

    def reserve_memory() -> None:
        if preallocates:
            _preallocate(runner, checker, placed.sample_generator, corpus)
        elif runner.strategy.name != "single":
            # DDP rebuilds its buckets after the first backward pass, which moves the gradients
            # and reorders their sums. Parity checks and exact resumes need the final layout.
            warm_up(runner, None, corpus)

    if preallocates or not reason:
        warm_up(runner, None, corpus, micro_batches=1)  # This pass compiles.
    if not reason:
        # Two micro-batches show what a step gains by casting its weights only once, without graphs.
        rows = min(planner.batch_size, 2 * plan.micro_batch_size * runner.group.world_size)
        timed_rows = [] if required or had_graphs else corpus.train[:rows]
        reason = try_cuda_graphs(runner, checker, corpus, reserve_memory, timed_rows, required)
    if not runner.graphs:
        reserve_memory()
    return reason or given_reason


def _discard_plan(model: CausalLM) -> None:
    model.zero_grad()
    torch.compiler.reset()  # Otherwise every plan's graphs count towards the recompile limit.
    allocator.release()


def warm_up(
    runner: StepRunner, checker: ParityChecker | None, corpus: Corpus, micro_batches: int = 2
) -> None:
    """Run the most memory-hungry case of training, evaluation and the parity check, before step 1.

    All micro-batches have one shape, so any rows will do. The check needs the longest example.
    """
    allocate_state(runner.optimizer)
    rows = micro_batches * runner.shape.batch_size * runner.group.world_size
    with fork_rng(runner.device):
        runner.backward(corpus.train[:rows])
    runner.zero_grad()
    if corpus.eval:
        runner.evaluate(corpus.eval[:rows])
    if checker:
        checker.check([longest_example(corpus)])


def _preallocate(
    runner: StepRunner,
    checker: ParityChecker | None,
    sample_generator: SampleGenerator | None,
    corpus: Corpus,
) -> None:
    """Reserve the whole run's GPU memory now, so that no later step allocates from the driver."""
    # The compiler's scratch memory is released, and so is the memory of any parity check that ran
    # out and had to shorten its examples.
    while True:
        max_seqlen = checker and checker.max_seqlen
        runner.model.zero_grad(set_to_none=not runner.graphs)
        allocator.release()
        warm_up(runner, checker, corpus)
        if not checker or checker.max_seqlen == max_seqlen:
            break
    if sample_generator:
        sample_generator.warm_up()
    spare_mib = runner.model.num_layers + SPARE_SMALL_MIB if checker else 2
    allocator.reserve_spare(runner.device, spare_mib)
    reserved_gib = torch.cuda.memory_reserved(runner.device) / GIB
    log.info("memory: %.2f GiB reserved for the whole run", reserved_gib)


def longest_example(corpus: Corpus) -> Row:
    examples = corpus.train.examples
    return [examples[int(examples.lengths.argmax())]]
