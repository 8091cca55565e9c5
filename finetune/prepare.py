"""All that happens between loading a model and step 1."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from finetune.attention import Problem
from finetune.attention.select import select_backend
from finetune.batch import Row
from finetune.config import Config
from finetune.data.corpus import Corpus
from finetune.device import DTYPES, device_name, keep_random_state, resolve_precision
from finetune.engine import Engine
from finetune.errors import RunError
from finetune.memory import allocator
from finetune.memory.plan import Footprint, Plan, candidate_plans
from finetune.model import Family, family_of
from finetune.model.cure import block_dtypes, centre, choose_block_precision
from finetune.model.family import Recipe
from finetune.optim import allocate_state
from finetune.parity.check import Checker
from finetune.parity.reference import Reference

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 1024
# Spare room for the reference's small blocks: one a layer, and a layer's worth of temporaries.
SPARE_SMALL_MIB = 16


@dataclass(frozen=True)
class Prepared:
    engine: Engine
    checker: Checker | None  # None when parity is off
    choices: dict[str, Any]  # what each `auto` became, and why


def prepare(
    config: Config, corpus: Corpus, stock: PreTrainedModel, accelerator: Accelerator
) -> Prepared:
    """Centre and tune `stock` in place, on the first plan that fits."""
    device = accelerator.device
    on_gpu = device.type == "cuda"
    model: Family = accelerator.prepare_model(family_of(stock, config.train.fast_path).eval())
    reference = Reference(stock) if config.parity.every else None
    choices = _choose_numerics(config, corpus, model, device)

    footprint = Footprint(
        stock.num_parameters(),
        model.layers,
        model.width,
        corpus.shape(1).length,
        choices["precision"] != "fp32",
    )
    step_rows = min(config.train.batch_size, len(corpus.train))
    available = allocator.available_bytes(device) if on_gpu else None
    for plan in candidate_plans(config, step_rows, footprint, available):
        engine, checker = Engine(model, config.train, accelerator), None
        try:
            tuning = _tune(engine, plan, choices, config, corpus)
            checker = Checker(engine, reference) if reference else None
            if on_gpu and config.memory.preallocate:
                _preallocate(engine, checker, corpus)
        except torch.OutOfMemoryError:
            log.warning("memory: %d rows at once do not fit", plan.micro_batch_size)
        else:
            return Prepared(engine, checker, choices | tuning | plan._asdict())
        del engine, checker
        model.zero_grad()
        torch.compiler.reset()  # or each plan's graphs count towards the limit on recompiles
        allocator.release()
    raise RunError(
        f"out of memory on {device_name(device)}. Lower data.max_length or train.micro_batch_size, "
        "set memory.checkpointing=true, or use a larger GPU."
    )


def _longest(corpus: Corpus) -> Row:
    """The longest training example, as a row."""
    examples = corpus.train.examples
    return [examples[int(examples.lengths.argmax())]]


def _choose_numerics(
    config: Config, corpus: Corpus, model: Family, device: torch.device
) -> dict[str, Any]:
    precision = resolve_precision(config.train.precision, device)
    compiled = config.train.compile
    if compiled == "auto":
        compiled = device.type == "cuda" and model.fused
    name = device_name(device)
    log.info("device: %s, %s, %s", name, precision, "compiled" if compiled else "not compiled")
    sample = torch.tensor(_longest(corpus)[0].input_ids[None, :SAMPLE_TOKENS], device=device).long()
    centring = centre(model, sample)
    log.info("centring: %s", centring)
    chosen, why = choose_block_precision(model, config.train.block_precision, precision, sample)
    log.info("block precision: %s, %s", chosen, why)
    return {
        "device": name,
        "precision": precision,
        "compiled": compiled,
        "centring": centring,
        "block_precision": chosen,
        "block_precision_reason": why,
    }


def _tune(
    engine: Engine, plan: Plan, choices: dict[str, Any], config: Config, corpus: Corpus
) -> dict[str, Any]:
    model, shape = engine.model, corpus.shape(plan.micro_batch_size)
    log.info(
        "micro-batch: %d x %d tokens, checkpointing %s",
        shape.rows,
        shape.length,
        "on" if plan.checkpointing else "off",
    )
    dtype, mlp_dtype = block_dtypes(choices["block_precision"])
    problem = Problem(
        shape, model.heads, model.head_size, dtype, engine.device, model.attention_dropout
    )
    # The row with the most examples is the hardest test of a mask.
    rows = [corpus.train[int(corpus.train.sizes.argmax())], *corpus.train[: shape.rows - 1]]
    chosen = select_backend(config.attention.backend, problem, rows, model.refusals())
    recipe = Recipe(
        chosen.name, chosen.backend, mlp_dtype, DTYPES[choices["precision"]], choices["compiled"]
    )
    kernels = model.tune(recipe)
    log.info("kernels: %s", kernels)
    model.set_checkpointing(plan.checkpointing)
    model.train()
    if engine.device.type == "cuda":
        allocator.release()  # the trial's memory is no part of the run's
    return {
        "attention": chosen.name,
        "attention_reason": chosen.reason,
        "attention_trials": chosen.trials,
        "kernels": kernels,
    }


def rehearse(engine: Engine, checker: Checker | None, corpus: Corpus) -> None:
    """Do the worst case of all that a run does. Only an engine that has not stepped may.

    Batches have one shape, so any rows are the worst case of training and evaluation. That of
    the reference is the longest example.
    """
    allocate_state(engine.optimizer)
    with keep_random_state(engine.device):
        engine.backward(corpus.train[: 2 * engine.shape.rows])
    engine.zero_grad()
    if corpus.eval:
        engine.evaluate(corpus.eval[: 2 * engine.shape.rows])
    if checker:
        checker.check([_longest(corpus)])


def _preallocate(engine: Engine, checker: Checker | None, corpus: Corpus) -> None:
    # The first rehearsal compiles, and finds how many tokens a check has room for. Neither the
    # compiler's scratch memory nor that of a failed attempt should stay reserved.
    rehearse(engine, checker, corpus)
    engine.model.zero_grad()
    allocator.release()
    rehearse(engine, checker, corpus)
    allocator.reserve_spare(engine.device, engine.model.layers + SPARE_SMALL_MIB if checker else 2)
    log.info(
        "memory: %.2f GiB reserved for the whole run",
        torch.cuda.memory_reserved(engine.device) / allocator.GIB,
    )
