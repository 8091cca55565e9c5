"""Resolve `data.share_prefixes`: share where that is exact and, by estimate, faster."""

from dataclasses import replace

import torch

from finetune.data.packing.corpus import Corpus
from finetune.data.prefixes import Merging, SampledSteps, largest_group
from finetune.memory.planner import Planner
from finetune.ops.attention import BACKENDS
from finetune.utils.device import dtype_of
from finetune.utils.errors import InputError

# Under `auto`, sharing must save this share of the tokens, and be this much faster by estimate.
MIN_SAVED_FRACTION, MIN_SPEED_UP = 0.1, 1.05
BLOCK_SPARSE = ("flex", "flash4")


def choose_sharing(planner: Planner, corpus: Corpus, had_sharing: bool | None = None) -> Planner:
    """Return the planner with or without prefix trees, and with the reason for that.

    `had_sharing` is what a resumed run had chosen. It chooses the same, as each rounds differently.
    """
    config, requested = planner.config, planner.config.data.share_prefixes

    def without(reason: str) -> Planner:
        return replace(planner, trees=None, sharing_reason=reason)

    if not requested:
        return without("data.share_prefixes is false")
    if obstacle := _why_not_exact(planner) or _why_no_backend(planner):
        if requested is True:
            raise InputError(
                f"data.share_prefixes: they cannot be shared, as {obstacle}. Use auto."
            ).shared()
        return without(obstacle)
    if requested == "auto" and had_sharing is False:
        return without("it was before the checkpoint")

    merging = Merging.of(config.train.objective)
    largest = (largest_group(rows, merging) for rows in (corpus.train, corpus.eval))
    steps = SampledSteps(corpus.train, config.train, max(planner.shape.max_seqlen, *largest))
    saving = f"{steps.saved_fraction:.0%} of a step's tokens repeat a prefix"
    is_settled = requested is True or had_sharing
    if not is_settled and steps.saved_fraction < MIN_SAVED_FRACTION:
        return without(f"only {saving}")
    shared = replace(planner, trees=steps, sharing_reason=saving)
    if requested is True or (had_sharing and shared.fits):
        return shared
    if planner.hardware.on_gpu and (reason := _why_not_block_sparse(planner)):
        return without(f"{reason}, although {saving}")
    if not shared.fits:
        return without(f"the trees do not fit in memory, although {saving}")
    plain = without(f"it would be no faster, although {saving}")
    if not plain.fits:
        return shared
    speed_up = plain.step_seconds(plain.best) / shared.step_seconds(shared.best)
    return shared if speed_up >= MIN_SPEED_UP else plain


def _why_not_exact(planner: Planner) -> str | None:
    dims = planner.dims
    if dims.has_dropout:
        return "dropout differs from example to example"
    if not dims.fast:
        return "train.fast_path is false"
    models = {"the model": dims} | ({"the teacher": dims.teacher.dims} if dims.teacher else {})
    for name, each in models.items():
        if each.own_attention:
            return f"{name} runs its own attention"
        if not each.runs_trees:
            return f"{name} has linear attention, or other layers that carry a state along the row"
        if planner.shape.max_seqlen > (each.short_rope_limit or planner.shape.max_seqlen):
            return "LongRoPE gives a prefix other frequencies in a long example than in a short one"
    return None


def _named_backends(planner: Planner) -> list[str]:
    requested = planner.config.attention.backend
    if requested == "auto":
        return list(BACKENDS)
    return [requested] if isinstance(requested, str) else list(requested)


def _why_no_backend(planner: Planner) -> str | None:
    names = _named_backends(planner)
    if any(BACKENDS[name].support.trees for name in names):
        return None
    return f"attention.backend {' or '.join(names)} has no mask for them"


def _why_not_block_sparse(planner: Planner) -> str | None:
    """Return why a GPU would not run a backend that skips a tree's masked blocks."""
    name = "flex" if planner.config.attention.backend == "auto" else _named_backends(planner)[0]
    if name not in BLOCK_SPARSE:
        return f"attention is {name} and not {' or '.join(BLOCK_SPARSE)}"
    hardware, teacher = planner.hardware, planner.dims.teacher
    shape = planner.shape.as_tree(planner.shape.seq_len)
    for layer in {
        *planner.dims.attention_layers,
        *(teacher.dims.attention_layers if teacher else ()),
    }:
        spec = layer.spec(shape, dtype_of(hardware.precision), torch.device("cuda"))
        if refusal := BACKENDS[name].support.refusal_on(spec, hardware.capability):
            return f"{name} attention {refusal}"
    return None
