"""Find the part of the fast path that breaks parity, by swapping parts for plain ones."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch

from finetune.config.schema import Limits
from finetune.data.batch import Row
from finetune.data.examples import Rows
from finetune.data.packing.corpus import Corpus
from finetune.models import Family
from finetune.models.causal_lm import Recipe
from finetune.models.recompute import checkpointed_blocks, set_checkpointing
from finetune.ops.attention import BACKENDS
from finetune.parity.metrics import Parity

log = logging.getLogger(__name__)

# What each part is swapped for. A fault may be cleared by several: a leak between examples goes
# with packing and with the backend, and fp32 may need another backend. So the narrowest swap
# comes first, and the first that clears the fault is the culprit.
SWAPS = {
    "compile": "not compiled",
    "packing": "one example a row",
    "rotary": "plain rotary",
    "loss": "whole logits",
    "attention": "plain attention",
    "precision": "fp32",
}


class Finding(NamedTuple):
    culprits: list[str]  # empty if the fault stays with every part swapped
    trials: list[tuple[list[str], Parity]]  # the parts swapped, and the result


def find_culprits(
    model: Family,
    rows: Sequence[Row],
    measure: Callable[[Sequence[Row]], Parity],
    limits: Limits,
    offload: bool,
) -> Finding:
    """`measure` compares `model`, as it is tuned then, with the reference. Spoils the tuning."""
    recipe = model.recipe
    checkpointed = checkpointed_blocks(model)
    trials = []

    def passes(parts: list[str]) -> bool:
        log.info("parity: trying %s", ", ".join(SWAPS[part] for part in parts))
        changed, laid_out = _swap(recipe, rows, parts)
        model.tune(changed)
        # Plain attention would otherwise keep every layer's scores.
        blocks = model.layers if changed.attention == "eager" else checkpointed
        set_checkpointing(model, blocks, offload)
        with torch.compiler.set_stance("force_eager") if recipe.compiled else nullcontext():
            trials.append((parts, measure(laid_out)))
        return not trials[-1][1].faults(limits)

    # A fault that outlives the compiler is hunted without it, which spares compiling each trial.
    if recipe.compiled and passes(["compile"]):
        return Finding(["compile"], trials)
    parts = _parts_in_use(model)
    for part in parts:
        if passes([part]):
            return Finding([part], trials)
    if len(parts) < 2 or not passes(parts):
        return Finding([], trials)
    # Several faults at once: put back each part that is not needed to pass.
    for part in reversed(parts):
        fewer = [other for other in parts if other != part]
        if len(fewer) > 1 and passes(fewer):
            parts = fewer
    return Finding(parts, trials)


def _parts_in_use(model: Family) -> list[str]:
    recipe = model.recipe
    in_use = {
        "packing": recipe.backend.problem.shape.packed,
        "rotary": model.fused,
        "loss": model.fused,
        "attention": recipe.attention != "eager",
        "precision": recipe.dtype != torch.float32,
    }
    return [part for part in SWAPS if in_use.get(part)]


def _swap(
    recipe: Recipe, rows: Sequence[Row], parts: Collection[str]
) -> tuple[Recipe, Sequence[Row]]:
    problem = recipe.backend.problem
    if "packing" in parts:
        rows = [[example] for row in rows for example in row]
        unpacked = Corpus(Rows.of(rows), Rows.of([]), problem.shape.length)
        problem = replace(problem, shape=unpacked.shape(problem.shape.rows))
    if "precision" in parts:
        problem = replace(problem, dtype=torch.float32)
    name = recipe.attention
    if "attention" in parts or BACKENDS[name].support.refusal(problem):
        name = "eager"
    changed = Recipe(
        name,
        BACKENDS[name](problem),
        torch.float32 if "precision" in parts else recipe.mlp_dtype,
        torch.float32 if "precision" in parts else recipe.dtype,
        compiled=False,
        sharded=recipe.sharded,
        in_place=recipe.in_place,
        fp8=recipe.fp8,
        stock_rotary="rotary" in parts,
        stock_loss="loss" in parts,
    )
    return changed, rows
