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
from finetune.optim import allocate_state
from finetune.parity import check_parity
from finetune.reference import Reference

log = logging.getLogger(__name__)

CENTRING_TOKENS = 2048
# Spare room for the reference's small blocks: one a layer, and a layer's worth of temporaries.
SPARE_SMALL_MIB = 16


@dataclass(frozen=True)
class Prepared:
    engine: Engine
    reference: Reference | None  # None when parity is off
    choices: dict[str, Any]  # what each `auto` became


def prepare(
    config: Config, corpus: Corpus, stock: PreTrainedModel, accelerator: Accelerator
) -> Prepared:
    """Centre and tune `stock` in place, on the first plan that fits."""
    device = accelerator.device
    on_gpu = device.type == "cuda"
    precision = resolve_precision(config.train.precision, device)
    model: Family = accelerator.prepare_model(family_of(stock).eval())
    compiled = on_gpu and model.compiles if config.train.compile == "auto" else config.train.compile
    log.info(
        "device: %s, %s, %s",
        device_name(device),
        precision,
        "compiled" if compiled else "not compiled",
    )

    reference = Reference(stock) if config.parity.every else None
    sample = torch.tensor(_longest(corpus)[0].input_ids[:CENTRING_TOKENS], device=device)
    log.info("centring: %s", model.centre(sample.long().unsqueeze(0)))

    footprint = Footprint(
        stock.num_parameters(),
        model.layers,
        model.width,
        corpus.shape(1).length,
        precision != "fp32",
    )
    step_rows = min(config.train.batch_size, len(corpus.train))
    available = allocator.available_bytes(device) if on_gpu else None
    for plan in candidate_plans(config, step_rows, footprint, available):
        engine = Engine(
            model, corpus.shape(plan.micro_batch_size), DTYPES[precision], config.train, accelerator
        )
        try:
            backend = _tune(engine, plan, compiled, config, corpus)
            if on_gpu and config.memory.preallocate:
                _preallocate(engine, reference, corpus)
        except torch.OutOfMemoryError:
            log.warning("memory: %d rows at once do not fit", plan.micro_batch_size)
        else:
            choices = {"device": device_name(device), "precision": precision, "compiled": compiled}
            return Prepared(engine, reference, choices | {"attention": backend} | plan._asdict())
        del engine
        model.zero_grad()
        torch.compiler.reset()  # or each plan's graphs count towards the limit on recompiles
        allocator.release()
    raise RunError(
        f"out of memory on {device_name(device)}. Lower data.max_length or train.micro_batch_size, "
        "set memory.checkpointing=true or parity.every=0, or use a larger GPU."
    )


def _longest(corpus: Corpus) -> Row:
    """The longest training example, as a row."""
    return [max((e for row in corpus.train for e in row), key=lambda e: len(e.input_ids))]


def _tune(engine: Engine, plan: Plan, compiled: bool, config: Config, corpus: Corpus) -> str:
    model, shape = engine.model, engine.shape
    log.info(
        "micro-batch: %d x %d tokens, checkpointing %s",
        shape.rows,
        shape.length,
        "on" if plan.checkpointing else "off",
    )
    problem = Problem(
        shape, model.heads, model.head_size, engine.dtype, engine.device, model.attention_dropout
    )
    # The row with the most examples is the hardest test of a mask.
    rows = [max(corpus.train, key=len), *corpus.train[: shape.rows - 1]]
    name, backend = select_backend(config.attention.backend, problem, rows, model.refusals())
    log.info("fast path: %s", model.tune(name, backend, compiled))
    model.set_checkpointing(plan.checkpointing)
    model.train()
    if engine.device.type == "cuda":
        allocator.release()  # the trial's memory is no part of the run's
    return name


def rehearse(engine: Engine, reference: Reference | None, corpus: Corpus) -> None:
    """Do the worst case of all that a run does. Only an engine that has not stepped may.

    Batches have one shape, so any rows are the worst case of training and evaluation. That of
    the reference is the longest example, run when another has left its gradients.
    """
    allocate_state(engine.optimizer)
    with keep_random_state(engine.device):
        engine.backward(corpus.train[: 2 * engine.shape.rows])
    engine.zero_grad()
    if corpus.eval:
        engine.evaluate(corpus.eval[: 2 * engine.shape.rows])
    if reference:
        check_parity(engine, reference, [_longest(corpus)] * 2)


def _preallocate(engine: Engine, reference: Reference | None, corpus: Corpus) -> None:
    # The first rehearsal compiles, and the compiler's scratch memory should not stay reserved.
    rehearse(engine, None, corpus)
    engine.model.zero_grad()
    allocator.release()
    rehearse(engine, reference, corpus)
    allocator.reserve_spare(
        engine.device, engine.model.layers + SPARE_SMALL_MIB if reference else 2
    )
    log.info(
        "memory: %.2f GiB reserved for the whole run",
        torch.cuda.memory_reserved(engine.device) / allocator.GIB,
    )
