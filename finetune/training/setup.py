"""Everything between loading a model and step 1: precision, sharding, kernels and warm-up."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.config.plan import ExecutionPlan
from finetune.config.schema import LoraConfig
from finetune.data.batch import Row, first_rows
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group, ParallelStrategy
from finetune.memory import allocator
from finetune.memory.fit import choose_strategy, plan_run
from finetune.memory.planner import Planner
from finetune.models import CausalLM, wrap_model
from finetune.models.blocks import set_checkpointing
from finetune.models.generic import GenericCausalLM
from finetune.models.hf_compat import default_attention
from finetune.models.lora import add_adapters, trained_tokens
from finetune.models.lora.also_train import also_trained, keep_in_fp32
from finetune.models.multimodal import freeze_non_text
from finetune.models.precision import centre, choose_block_precision
from finetune.models.storage import cast_weights, quantization_of, quantize
from finetune.models.survey import Survey, survey
from finetune.models.upcast import streamed
from finetune.objectives import Objective, SupervisedObjective
from finetune.optim.adamw import allocate_state, make_adamw
from finetune.parity.check import ParityChecker
from finetune.parity.reference import Reference
from finetune.training.inputs import Prompts
from finetune.training.kernels import apply_kernels
from finetune.training.proof import ProofFailed, fallbacks, prove
from finetune.training.samples import SampleGenerator
from finetune.training.step import StepRunner
from finetune.utils.device import GIB, device_name, fork_rng
from finetune.utils.errors import InputError, RunError
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

CALIBRATION_TOKENS = 1024
# The reference needs about 1 MiB of small allocations a layer, and this much for temporaries.
SPARE_SMALL_MIB = 16


@dataclass(frozen=True)
class TrainingSetup:
    runner: StepRunner
    checker: ParityChecker | None  # None when parity is off
    sample_generator: SampleGenerator | None  # None without `eval.prompts`
    plan: ExecutionPlan


def prepare(
    config: Config,
    corpus: Corpus,
    hf_model: PreTrainedModel,
    group: Group,
    prompts: Prompts | None = None,
    preferred_backends: Sequence[str] = (),
) -> TrainingSetup:
    """Make `hf_model` ready to train, in place, with the fastest micro-batch plan that fits.

    Whatever is chosen by measuring is chosen on rank 0, for all ranks. A resumed run passes its
    `attention_backends`, which are then tried first.
    """
    device, planner = group.device, plan_memory(config, corpus, hf_model, group)
    objective, strategy = SupervisedObjective(), choose_strategy(planner, group)
    model = wrap_model(hf_model, config.train.fast_path).eval()
    quantize_base(hf_model, config, device, keep_originals=bool(config.parity.every))
    findings = group.on_main(lambda: _inspect(model, planner, strategy, corpus))
    if findings.survey and isinstance(model, GenericCausalLM):
        model.survey = findings.survey
        own_attention = default_attention(hf_model) if model.own_attention else None
        dims = planner.dims._replace(chunked_loss=model.chunked_loss, own_attention=own_attention)
        planner = replace(planner, dims=dims)
    if config.lora.rank:
        _log_extra_trainables(hf_model, config.lora)
    needs_reference = config.parity.every or prompts
    reference = place_model(model, planner, strategy, objective if needs_reference else None)
    sample_generator = SampleGenerator(reference, prompts) if reference and prompts else None
    placed = _Placed(
        model,
        objective,
        strategy,
        corpus,
        reference,
        sample_generator,
        findings,
        preferred_backends,
    )
    if isinstance(model, GenericCausalLM):
        return _fit_what_works(placed, planner)
    return _fit(placed, planner)


class _Findings(NamedTuple):
    """What a few passes of the stock model showed."""

    survey: Survey | None  # None for a model with a `ModelSpec`
    centring: str
    block_precision: str
    block_precision_reason: str


class _Placed(NamedTuple):
    """A model on its device, with all else that stays the same for each plan that is tried."""

    model: CausalLM
    objective: Objective
    strategy: ParallelStrategy
    corpus: Corpus
    reference: Reference | None
    sample_generator: SampleGenerator | None
    findings: _Findings
    preferred_backends: Sequence[str]


def _fit_what_works(placed: _Placed, planner: Planner) -> TrainingSetup:
    """Fit a model without a `ModelSpec`, and leave out whichever part fails its proof."""
    reason, ran = "", False
    for parts, attempt in chain([([], planner)], fallbacks(planner)):
        if parts:
            log.info("fast path: trying without %s", " and ".join(parts))
        try:
            return _fit(placed, attempt, dict.fromkeys(parts, reason), proves=True)
        except ProofFailed as failure:
            log.info("fast path: that fails: %s", failure)
            if not parts:
                reason, ran = str(failure), failure.ran
        _discard_plan(placed.model)
    if ran:  # Nothing cures it, so the check of step 1 reports it, as `parity.on_fail` says.
        return _fit(placed, planner)
    raise RunError(
        f"this {placed.model.model.config.model_type} model does not run on the fast path with "
        f"these settings ({reason}). Leave train.compile, train.precision and "
        "memory.checkpointing at auto, or set train.fast_path=false."
    ).shared()


def _fit(
    placed: _Placed, planner: Planner, failed: Mapping[str, str] | None = None, proves: bool = False
) -> TrainingSetup:
    """Apply the kernels and warm up, with the first of the planner's plans that really fits."""
    model, objective, strategy, corpus, reference, sample_generator, findings, _ = placed
    config, device, group = planner.config, strategy.device, strategy.group
    if planner.hardware.precision == "fp32":
        findings = findings._replace(block_precision="fp32")
    for candidate in planner.plans():
        shape, checker = corpus.shape(candidate.micro_batch_size), None
        runner = StepRunner(
            model, objective, make_adamw(model, config), strategy, shape, config.train.max_grad_norm
        )
        estimated_gib = planner.estimate(candidate).peak / GIB
        log.info(
            "micro-batch: %d x %d tokens, %d of %d blocks recomputed; %.2f GiB by estimate",
            *(shape.batch_size, shape.seq_len, candidate.checkpointing, model.num_layers),
            estimated_gib,
        )
        try:
            attention, kernels = apply_kernels(
                runner, planner, corpus, shape, findings.block_precision, placed.preferred_backends
            )
            set_checkpointing(model, candidate.checkpointing, config.memory.offloads("activations"))
            if reference and config.parity.every:
                checker = ParityChecker(runner, reference, planner.parity_seq_len)
            if proves:
                rows = first_rows(corpus.train, config.parity.tokens, group.world_size)
                prove(runner, checker, rows, config)
            if device.type == "cuda" and config.memory.preallocate:
                _preallocate(runner, checker, sample_generator, corpus)
            elif strategy.name != "single":
                # DDP rebuilds its buckets after the first backward pass, which moves the gradients
                # and reorders their sums. Parity checks and exact resumes need the final layout.
                warm_up(runner, None, corpus)
        except torch.OutOfMemoryError:
            log.warning("memory: that plan does not fit")
            if not strategy.can_retry:
                break
        else:
            left_out = {**(findings.survey.left_out if findings.survey else {}), **(failed or {})}
            for part, reason in left_out.items():
                log.warning("fast path: this model runs without %s: %s", part, reason)
            is_lora, names = bool(config.lora.rank), list(model.kernels.backend_names)
            plan = ExecutionPlan(
                device=group.on_main(lambda: device_name(device)),
                processes=group.world_size,
                strategy=strategy.name,
                precision=planner.hardware.precision,
                compiled=planner.compiled,
                storage=planner.estimator.describe_storage(),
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
                estimated_gib=estimated_gib,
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


def _discard_plan(model: CausalLM) -> None:
    model.zero_grad()
    torch.compiler.reset()  # Otherwise every plan's graphs count towards the recompile limit.
    allocator.release()


def plan_memory(config: Config, corpus: Corpus, hf_model: PreTrainedModel, group: Group) -> Planner:
    """Plan the memory of a loaded model, and enforce `memory.limit_gib` from here on."""
    published_dtype = group.on_main(lambda: hf_model.config.dtype)
    planner = plan_run(config, corpus, hf_model, published_dtype, group)
    if (limit := config.memory.limit_gib) and group.device.type == "cuda":
        allocator.enforce_limit(group.device, limit)
    elif limit:
        log.info("memory.limit_gib: on a CPU it steers the plan, and nothing enforces it")
    return planner


def quantize_base(
    hf_model: PreTrainedModel, config: Config, device: torch.device, keep_originals: bool
) -> None:
    """Apply `model.quantization`, except to the modules of `lora.also_train`, which become fp32."""
    keep_in_fp32(also_trained(hf_model, config.lora).values())
    if quantization_of(config, hf_model.config) != "none":
        quantize(hf_model, device, keep_originals)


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
    strategy.place(model)
    if reference:
        reference.share_weights(hf_model, strategy)
    return reference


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
        checker.check([_longest_example(corpus)])


def _inspect(
    model: CausalLM, planner: Planner, strategy: ParallelStrategy, corpus: Corpus
) -> _Findings:
    """Survey a model that runs its own blocks, and apply the precision policy."""
    device, precision = strategy.device, planner.hardware.precision
    compiled = "compiled" if planner.compiled else "not compiled"
    log.info("device: %s, %s, %s", device_name(device), precision, compiled)
    log.info("storage: %s", planner.estimator.describe_storage())
    input_ids = _longest_example(corpus)[0].input_ids[None, :CALIBRATION_TOKENS]
    sample = torch.tensor(input_ids, device=device).long()
    loaded_dtype = model.model.get_input_embeddings().weight.dtype
    if loaded_dtype == planner.estimator.matrix_dtype and not strategy.sharded:
        model.to(device)  # It goes there anyway, and then the passes below need not stream it.
    with streamed(model, device):
        found, shape = None, corpus.shape(1)
        if not model.fused:
            found = survey(model.model, device, planner.config.train.fast_path, shape.max_seqlen)
        if found and shape.packed and not found.packs:
            raise InputError(
                f"data.packing: a {model.model.config.model_type} model lets packed examples see "
                "each other. Set data.packing=false."
            )
        centring = centre(model, sample)
        log.info("centring: %s", centring)
        requested = planner.config.train.block_precision
        block_precision, reason = choose_block_precision(model, requested, precision, sample)
    log.info("block precision: %s, %s", block_precision, reason)
    return _Findings(found, centring, block_precision, reason)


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


def _preallocate(
    runner: StepRunner,
    checker: ParityChecker | None,
    sample_generator: SampleGenerator | None,
    corpus: Corpus,
) -> None:
    """Reserve the whole run's GPU memory now, so that no later step allocates from the driver."""
    # The first pass compiles. Its scratch memory is released, and so is the memory of any parity
    # check that ran out and had to shorten its examples.
    warm_up(runner, None, corpus, micro_batches=1)
    while True:
        max_seqlen = checker and checker.max_seqlen
        runner.model.zero_grad()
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


def _longest_example(corpus: Corpus) -> Row:
    examples = corpus.train.examples
    return [examples[int(examples.lengths.argmax())]]
