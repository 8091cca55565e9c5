"""All that happens between loading a model and step 1."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.data.batch import Row
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group, ParallelStrategy
from finetune.memory import allocator
from finetune.memory.estimate import MicroBatchPlan
from finetune.memory.fit import choose_strategy, plan_run
from finetune.memory.planner import Planner
from finetune.models import CausalLM, wrap_model
from finetune.models.blocks import set_checkpointing
from finetune.models.causal_lm import KernelConfig
from finetune.models.lora import adapter_choices, add_adapters, trained_tokens
from finetune.models.lora.also_train import also_trained, keep_in_fp32
from finetune.models.precision import block_dtypes, centre, choose_block_precision
from finetune.models.storage import quantize, store, streamed
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Selection, select_backend, select_fastest
from finetune.optim.adamw import allocate_state
from finetune.parity.check import ParityChecker
from finetune.parity.reference import Reference
from finetune.training.inputs import Prompts
from finetune.training.samples import SampleGenerator
from finetune.training.step import StepRunner
from finetune.utils.device import device_name, dtype_of, keep_random_state
from finetune.utils.errors import RunError
from finetune.utils.text import listing

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 1024
# Spare room for the reference's small blocks: one a layer, and a layer's worth of temporaries.
SPARE_SMALL_MIB = 16


@dataclass(frozen=True)
class TrainingSetup:
    runner: StepRunner
    checker: ParityChecker | None  # None when parity is off
    sample_generator: SampleGenerator | None  # None without `eval.prompts`
    choices: dict[str, Any]  # what each `auto` became, and why


def prepare(
    config: Config,
    corpus: Corpus,
    stock: PreTrainedModel,
    group: Group,
    prompts: Prompts | None = None,
) -> TrainingSetup:
    """Centre, place and tune `stock` in place, on the first plan that fits.

    What is chosen by measuring is chosen by the main process, for all.
    """
    device, planner = group.device, plan_placed(config, corpus, stock, group)
    strategy = choose_strategy(planner, group)
    model = wrap_model(stock, config.train.fast_path).eval()
    set_formats(stock, config, device, keep_originals=bool(config.parity.every))
    choices = group.on_main(lambda: _choose_numerics(planner, corpus, model, strategy))
    if config.lora.rank:
        choices |= adapter_choices(stock)
        _log_beside_adapters(stock, config)
    reference = equip(model, planner, strategy, bool(config.parity.every or prompts))
    sample_generator = SampleGenerator(reference, prompts) if reference and prompts else None

    for plan in planner.plans():
        runner, checker = StepRunner(model, config, strategy), None
        try:
            tuning = _apply_kernels(runner, plan, choices, planner, corpus)
            if reference and config.parity.every:
                checker = ParityChecker(runner, reference, planner.checked_length)
            if device.type == "cuda" and config.memory.preallocate:
                _preallocate(runner, checker, sample_generator, corpus)
            elif strategy.name != ParallelStrategy.name:
                # After a first pass, DDP moves the gradients and orders its sums anew. A check
                # must find them in place, and a resumed run must sum alike.
                warm_up(runner, None, corpus)
        except torch.OutOfMemoryError:
            log.warning("memory: that plan does not fit")
            if not strategy.can_retry:
                break
        else:
            return TrainingSetup(
                runner, checker, sample_generator, choices | tuning | plan._asdict()
            )
        del runner, checker
        model.zero_grad()
        torch.compiler.reset()  # or each plan's graphs count towards the limit on recompiles
        allocator.release()
    raise RunError(
        f"out of memory on {device_name(device)}, although the estimate fitted. `finetune plan` "
        "with a lower memory.limit_gib names settings that take less."
    )


def plan_placed(config: Config, corpus: Corpus, stock: PreTrainedModel, group: Group) -> Planner:
    """The plan for a model that has been loaded. From now on, `memory.limit_gib` holds."""
    planner = plan_run(config, corpus, stock, group.on_main(lambda: stock.config.dtype), group)
    if (limit := config.memory.limit_gib) and group.device.type == "cuda":
        allocator.enforce_limit(group.device, limit)
    elif limit:
        log.info("memory.limit_gib: on a CPU it steers the plan, and nothing enforces it")
    return planner


def set_formats(
    stock: PreTrainedModel, config: Config, device: torch.device, keep_originals: bool
) -> None:
    """Widen the modules of `lora.also_train` to fp32, and quantize the others if that is asked."""
    keep_in_fp32(also_trained(stock, config.lora).values())
    if config.model.quantization != "none":
        quantize(stock, device, keep_originals)


def _log_beside_adapters(stock: PreTrainedModel, config: Config) -> None:
    if in_full := also_trained(stock, config.lora):
        log.info("lora.also_train: training %s in full", listing(in_full))
    reasons = {"untrained": "the base model never learned", "new": "are new"}
    for reason, which in reasons.items():
        if tokens := [t["token"] for t in trained_tokens(stock) if t["reason"] == reason]:
            log.info(
                "lora: training the embedding and LM-head rows of tokens that %s: %s",
                which,
                listing(tokens),
            )


def equip(
    model: CausalLM, planner: Planner, strategy: ParallelStrategy, checked: bool
) -> Reference | None:
    """Give the weights their formats, their adapters and their places. Returns the reference."""
    config, stock = planner.config, model.model
    store(stock, planner.footprint.matrices)
    if config.lora.rank:
        add_adapters(stock, config.lora, config.train.seed)
    reference = Reference(stock) if checked else None
    model.fuse()
    strategy.place(model)
    if reference:
        reference.follow(stock, strategy)
    return reference


def _longest(corpus: Corpus) -> Row:
    """The longest training example, as a row."""
    examples = corpus.train.examples
    return [examples[int(examples.lengths.argmax())]]


def _choose_numerics(
    planner: Planner, corpus: Corpus, model: CausalLM, strategy: ParallelStrategy
) -> dict[str, Any]:
    config, device, processes = planner.config, strategy.device, strategy.group.world_size
    precision, compiled = planner.hardware.precision, planner.compiled
    name = device_name(device)
    log.info("device: %s, %s, %s", name, precision, "compiled" if compiled else "not compiled")
    sample = torch.tensor(_longest(corpus)[0].input_ids[None, :SAMPLE_TOKENS], device=device).long()
    storage = planner.footprint.describe_storage()
    log.info("storage: %s", storage)
    stays = model.model.get_input_embeddings().weight.dtype == planner.footprint.matrices
    if stays and not strategy.sharded:
        model.to(device)  # where it goes anyway, so that no pass below has to fetch it
    with streamed(model, device):
        centring = centre(model, sample)
        log.info("centring: %s", centring)
        chosen, why = choose_block_precision(model, config.train.block_precision, precision, sample)
    log.info("block precision: %s, %s", chosen, why)
    return {
        "device": name,
        "processes": processes,
        "strategy": strategy.name,
        "precision": precision,
        "compiled": compiled,
        "storage": storage,
        "centring": centring,
        "block_precision": chosen,
        "block_precision_reason": why,
    }


def _apply_kernels(
    runner: StepRunner,
    plan: MicroBatchPlan,
    choices: dict[str, Any],
    planner: Planner,
    corpus: Corpus,
) -> dict[str, Any]:
    config, model, shape = planner.config, runner.model, corpus.shape(plan.micro_batch_size)
    estimated_gib = planner.estimate(plan).peak / allocator.GIB
    log.info(
        "micro-batch: %d x %d tokens, %d of %d blocks recomputed; %.2f GiB by estimate",
        shape.batch_size,
        shape.seq_len,
        plan.checkpointing,
        model.num_layers,
        estimated_gib,
    )
    dtype, mlp_dtype = block_dtypes(choices["block_precision"])
    spec = AttentionSpec(
        shape,
        model.num_heads,
        model.head_dim,
        dtype,
        runner.device,
        model.attention_dropout,
        model.num_heads // model.num_kv_heads,
    )
    # The row with the most examples is the hardest test of a mask.
    rows = [corpus.train[int(corpus.train.sizes.argmax())], *corpus.train[: shape.batch_size - 1]]
    chosen = _select_backend(config, spec, rows, model, runner.group)
    kernels = KernelConfig(
        chosen.name,
        chosen.backend,
        mlp_dtype,
        dtype_of(choices["precision"]),
        choices["compiled"],
        runner.strategy.sharded,
        in_place=runner.strategy.name == ParallelStrategy.name,  # the others exchange through hooks
        fp8=choices["precision"] == "fp8",
    )
    applied = model.apply_kernels(kernels)
    log.info("kernels: %s", applied)
    set_checkpointing(model, plan.checkpointing, config.memory.offloads("activations"))
    model.train()
    if runner.device.type == "cuda":
        allocator.release()  # the trial's memory is no part of the run's
    return {
        "attention": chosen.name,
        "attention_reason": chosen.reason,
        "attention_trials": chosen.trials,
        "kernels": applied,
        "estimated_gib": estimated_gib,
    }


def _select_backend(
    config: Config, spec: AttentionSpec, rows: list[Row], model: CausalLM, group: Group
) -> Selection:
    """The other processes check the main one's choice on their own devices."""
    wanted: str | Sequence[str] = config.attention.backend
    if wanted == "auto" and group.device.type == "cpu":
        wanted = list(BACKENDS)  # a choice by the clock would keep runs from repeating exactly
    trial = spec, rows, model.refusals(), model.windows(spec.shape)
    with group.together():
        first = None
        if group.is_main:
            first = select_fastest(*trial) if wanted == "auto" else select_backend(wanted, *trial)
    name = group.all_gather(first.name if first else "")[0]
    with group.together():
        return first or select_backend(name, *trial)


def warm_up(
    runner: StepRunner, checker: ParityChecker | None, corpus: Corpus, batches: int = 2
) -> None:
    """Do the worst case of all that a run does. Only an engine that has not stepped may.

    Batches have one shape, so any rows are the worst case of training and evaluation. That of
    the reference is the longest example.
    """
    allocate_state(runner.optimizer)
    rows = batches * runner.shape.batch_size * runner.group.world_size
    with keep_random_state(runner.device):
        runner.backward(corpus.train[:rows])
    runner.zero_grad()
    if corpus.eval:
        runner.evaluate(corpus.eval[:rows])
    if checker:
        checker.check([_longest(corpus)])


def _preallocate(
    runner: StepRunner,
    checker: ParityChecker | None,
    sample_generator: SampleGenerator | None,
    corpus: Corpus,
) -> None:
    # Neither the compiler's scratch memory should stay reserved, nor that of a check which found
    # that it had no room for its tokens.
    warm_up(runner, None, corpus, batches=1)
    while True:
        longest = checker and checker.longest
        runner.model.zero_grad()
        allocator.release()
        warm_up(runner, checker, corpus)
        if not checker or checker.longest == longest:
            break
    if sample_generator:
        sample_generator.warm_up()
    allocator.reserve_spare(
        runner.device, runner.model.num_layers + SPARE_SMALL_MIB if checker else 2
    )
    log.info(
        "memory: %.2f GiB reserved for the whole run",
        torch.cuda.memory_reserved(runner.device) / allocator.GIB,
    )
