"""Find the part of the fast path that breaks parity, by swapping parts for plain ones."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch

from finetune.config.schema import ParityLimits
from finetune.data.batch import Row
from finetune.data.examples import Rows
from finetune.data.packing.corpus import Corpus
from finetune.models import CausalLM
from finetune.models.blocks import checkpointed_blocks, set_checkpointing
from finetune.models.causal_lm import KernelConfig
from finetune.ops.attention import BACKENDS
from finetune.parity.metrics import ParityResult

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
    trials: list[tuple[list[str], ParityResult]]  # the parts swapped, and the result


def find_culprits(
    model: CausalLM,
    rows: Sequence[Row],
    measure: Callable[[Sequence[Row]], ParityResult],
    limits: ParityLimits,
    offload: bool,
) -> Finding:
    """`measure` compares `model`, as it is tuned then, with the reference. Spoils the tuning."""
    kernels = model.kernels
    checkpointed = checkpointed_blocks(model)
    trials = []

    def passes(parts: list[str]) -> bool:
        log.info("parity: trying %s", ", ".join(SWAPS[part] for part in parts))
        changed, laid_out = _swap(kernels, rows, parts)
        model.apply_kernels(changed)
        # Plain attention would otherwise keep every layer's scores.
        blocks = model.num_layers if changed.attention == "eager" else checkpointed
        set_checkpointing(model, blocks, offload)
        with torch.compiler.set_stance("force_eager") if kernels.compiled else nullcontext():
            trials.append((parts, measure(laid_out)))
        return not trials[-1][1].faults(limits)

    # A fault that outlives the compiler is hunted without it, which spares compiling each trial.
    if kernels.compiled and passes(["compile"]):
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


def _parts_in_use(model: CausalLM) -> list[str]:
    kernels = model.kernels
    in_use = {
        "packing": kernels.shape.packed,
        "rotary": model.fused,
        "loss": model.fused,
        "attention": kernels.attention != "eager",
        "precision": kernels.dtype != torch.float32,
    }
    return [part for part in SWAPS if in_use.get(part)]


def _swap(
    kernels: KernelConfig, rows: Sequence[Row], parts: Collection[str]
) -> tuple[KernelConfig, Sequence[Row]]:
    spec = kernels.backend.spec
    if "packing" in parts:
        rows = [[example] for row in rows for example in row]
        unpacked = Corpus(Rows.of(rows), Rows.of([]), spec.shape.seq_len)
        spec = replace(spec, shape=unpacked.shape(spec.shape.batch_size))
    if "precision" in parts:
        spec = replace(spec, dtype=torch.float32)
    name = kernels.attention
    if "attention" in parts or BACKENDS[name].support.refusal(spec):
        name = "eager"
    changed = KernelConfig(
        name,
        BACKENDS[name](spec),
        torch.float32 if "precision" in parts else kernels.mlp_dtype,
        torch.float32 if "precision" in parts else kernels.dtype,
        compiled=False,
        sharded=kernels.sharded,
        in_place=kernels.in_place,
        fp8=kernels.fp8,
        reference_rope="rotary" in parts,
        reference_loss="loss" in parts,
    )
    return changed, rows
