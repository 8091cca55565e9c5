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
from finetune.distributed import Group, Placement
from finetune.memory import allocator
from finetune.memory.estimate import Plan
from finetune.memory.fit import choose_placement, plan_run
from finetune.memory.planner import Planner
from finetune.models import Family, family_of
from finetune.models.causal_lm import Recipe
from finetune.models.lora import adapter_choices, add_adapters, trained_tokens
from finetune.models.lora.also_train import also_trained, keep_in_fp32
from finetune.models.precision import block_dtypes, centre, choose_block_precision
from finetune.models.recompute import set_checkpointing
from finetune.models.storage import quantize, store, streamed
from finetune.ops.attention import BACKENDS, Problem
from finetune.ops.attention.autotune import Selection, select_backend, select_fastest
from finetune.optim.adamw import allocate_state
from finetune.parity.check import Checker
from finetune.parity.reference import Reference
from finetune.training.inputs import Prompts
from finetune.training.samples import Prompter
from finetune.training.step import Engine
from finetune.utils.device import device_name, dtype_of, keep_random_state
from finetune.utils.errors import RunError
from finetune.utils.text import listing

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 1024
# Spare room for the reference's small blocks: one a layer, and a layer's worth of temporaries.
SPARE_SMALL_MIB = 16


@dataclass(frozen=True)
class Prepared:
    engine: Engine
    checker: Checker | None  # None when parity is off
    prompter: Prompter | None  # None without `eval.prompts`
    choices: dict[str, Any]  # what each `auto` became, and why


def prepare(
    config: Config,
    corpus: Corpus,
    stock: PreTrainedModel,
    group: Group,
    prompts: Prompts | None = None,
) -> Prepared:
    """Centre, place and tune `stock` in place, on the first plan that fits.

    What is chosen by measuring is chosen by the main process, for all.
    """
    device, planner = group.device, plan_placed(config, corpus, stock, group)
    placement = choose_placement(planner, group)
    model = family_of(stock, config.train.fast_path).eval()
    set_formats(stock, config, device, keep_originals=bool(config.parity.every))
    choices = group.on_main(lambda: _choose_numerics(planner, corpus, model, placement))
    if config.lora.rank:
        choices |= adapter_choices(stock)
        _log_beside_adapters(stock, config)
    reference = equip(model, planner, placement, bool(config.parity.every or prompts))
    prompter = Prompter(reference, prompts) if reference and prompts else None

    for plan in planner.plans():
        engine, checker = Engine(model, config, placement), None
        try:
            tuning = _tune(engine, plan, choices, planner, corpus)
            if reference and config.parity.every:
                checker = Checker(engine, reference, planner.checked_length)
            if device.type == "cuda" and config.memory.preallocate:
                _preallocate(engine, checker, prompter, corpus)
            elif placement.name != Placement.name:
                # After a first pass, DDP moves the gradients and orders its sums anew. A check
                # must find them in place, and a resumed run must sum alike.
                rehearse(engine, None, corpus)
        except torch.OutOfMemoryError:
            log.warning("memory: that plan does not fit")
            if not placement.can_retry:
                break
        else:
            return Prepared(engine, checker, prompter, choices | tuning | plan._asdict())
        del engine, checker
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


def equip(model: Family, planner: Planner, placement: Placement, checked: bool) -> Reference | None:
    """Give the weights their formats, their adapters and their places. Returns the reference."""
    config, stock = planner.config, model.model
    store(stock, planner.footprint.matrices)
    if config.lora.rank:
        add_adapters(stock, config.lora, config.train.seed)
    reference = Reference(stock) if checked else None
    model.fuse()
    placement.place(model)
    if reference:
        reference.follow(stock, placement)
    return reference


def _longest(corpus: Corpus) -> Row:
    """The longest training example, as a row."""
    examples = corpus.train.examples
    return [examples[int(examples.lengths.argmax())]]


def _choose_numerics(
    planner: Planner, corpus: Corpus, model: Family, placement: Placement
) -> dict[str, Any]:
    config, device, processes = planner.config, placement.device, placement.group.size
    precision, compiled = planner.hardware.precision, planner.compiled
    name = device_name(device)
    log.info("device: %s, %s, %s", name, precision, "compiled" if compiled else "not compiled")
    sample = torch.tensor(_longest(corpus)[0].input_ids[None, :SAMPLE_TOKENS], device=device).long()
    storage = planner.footprint.describe_storage()
    log.info("storage: %s", storage)
    stays = model.model.get_input_embeddings().weight.dtype == planner.footprint.matrices
    if stays and not placement.sharded:
        model.to(device)  # where it goes anyway, so that no pass below has to fetch it
    with streamed(model, device):
        centring = centre(model, sample)
        log.info("centring: %s", centring)
        chosen, why = choose_block_precision(model, config.train.block_precision, precision, sample)
    log.info("block precision: %s, %s", chosen, why)
    return {
        "device": name,
        "processes": processes,
        "strategy": placement.name,
        "precision": precision,
        "compiled": compiled,
        "storage": storage,
        "centring": centring,
        "block_precision": chosen,
        "block_precision_reason": why,
    }


def _tune(
    engine: Engine, plan: Plan, choices: dict[str, Any], planner: Planner, corpus: Corpus
) -> dict[str, Any]:
    config, model, shape = planner.config, engine.model, corpus.shape(plan.micro_batch_size)
    estimated_gib = planner.estimate(plan).peak / allocator.GIB
    log.info(
        "micro-batch: %d x %d tokens, %d of %d blocks recomputed; %.2f GiB by estimate",
        shape.rows,
        shape.length,
        plan.checkpointing,
        model.layers,
        estimated_gib,
    )
    dtype, mlp_dtype = block_dtypes(choices["block_precision"])
    problem = Problem(
        shape,
        model.heads,
        model.head_size,
        dtype,
        engine.device,
        model.attention_dropout,
        model.heads // model.key_heads,
    )
    # The row with the most examples is the hardest test of a mask.
    rows = [corpus.train[int(corpus.train.sizes.argmax())], *corpus.train[: shape.rows - 1]]
    chosen = _select_backend(config, problem, rows, model, engine.group)
    recipe = Recipe(
        chosen.name,
        chosen.backend,
        mlp_dtype,
        dtype_of(choices["precision"]),
        choices["compiled"],
        engine.placement.sharded,
        in_place=engine.placement.name == Placement.name,  # the others exchange through hooks
        fp8=choices["precision"] == "fp8",
    )
    kernels = model.tune(recipe)
    log.info("kernels: %s", kernels)
    set_checkpointing(model, plan.checkpointing, config.memory.offloads("activations"))
    model.train()
    if engine.device.type == "cuda":
        allocator.release()  # the trial's memory is no part of the run's
    return {
        "attention": chosen.name,
        "attention_reason": chosen.reason,
        "attention_trials": chosen.trials,
        "kernels": kernels,
        "estimated_gib": estimated_gib,
    }


def _select_backend(
    config: Config, problem: Problem, rows: list[Row], model: Family, group: Group
) -> Selection:
    """The other processes check the main one's choice on their own devices."""
    wanted: str | Sequence[str] = config.attention.backend
    if wanted == "auto" and group.device.type == "cpu":
        wanted = list(BACKENDS)  # a choice by the clock would keep runs from repeating exactly
    trial = problem, rows, model.refusals(), model.windows(problem.shape)
    with group.together():
        first = None
        if group.is_main:
            first = select_fastest(*trial) if wanted == "auto" else select_backend(wanted, *trial)
    name = group.gather(first.name if first else "")[0]
    with group.together():
        return first or select_backend(name, *trial)


def rehearse(engine: Engine, checker: Checker | None, corpus: Corpus, batches: int = 2) -> None:
    """Do the worst case of all that a run does. Only an engine that has not stepped may.

    Batches have one shape, so any rows are the worst case of training and evaluation. That of
    the reference is the longest example.
    """
    allocate_state(engine.optimizer)
    rows = batches * engine.shape.rows * engine.group.size
    with keep_random_state(engine.device):
        engine.backward(corpus.train[:rows])
    engine.zero_grad()
    if corpus.eval:
        engine.evaluate(corpus.eval[:rows])
    if checker:
        checker.check([_longest(corpus)])


def _preallocate(
    engine: Engine, checker: Checker | None, prompter: Prompter | None, corpus: Corpus
) -> None:
    # Neither the compiler's scratch memory should stay reserved, nor that of a check which found
    # that it had no room for its tokens.
    rehearse(engine, None, corpus, batches=1)
    while True:
        longest = checker and checker.longest
        engine.model.zero_grad()
        allocator.release()
        rehearse(engine, checker, corpus)
        if not checker or checker.longest == longest:
            break
    if prompter:
        prompter.rehearse()
    allocator.reserve_spare(engine.device, engine.model.layers + SPARE_SMALL_MIB if checker else 2)
    log.info(
        "memory: %.2f GiB reserved for the whole run",
        torch.cuda.memory_reserved(engine.device) / allocator.GIB,
    )
