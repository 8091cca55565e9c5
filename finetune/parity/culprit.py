"""Find the part of the fast path that breaks parity, by swapping parts for plain PyTorch."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from finetune.config.schema import ParityLimits
from finetune.data.batch import TILE, BatchShape, Row, count_tokens, examples_of, groups_of
from finetune.models import CausalLM
from finetune.models.blocks import (
    Checkpointing,
    blocks_of,
    checkpointing_of,
    is_checkpointed,
    set_checkpointing,
)
from finetune.models.causal_lm import KernelConfig
from finetune.ops.attention import BACKENDS, AttentionBackend, AttentionSpec
from finetune.ops.attention.backends import is_last_resort
from finetune.ops.attention.pytorch import ChunkedEagerAttention
from finetune.parity.metrics import ParityResult

log = logging.getLogger(__name__)

# Each part of the fast path, and what it is swapped for. Several swaps may clear the same fault:
# attention that leaks between examples disappears both without packing and with another backend,
# and fp32 may need another backend. So the narrowest swaps come first, and the first to pass wins.
SWAPS = {
    "graphs": "no CUDA graphs",  # The caller of `find_culprits` tries this one.
    "compile": "not compiled",
    "sharing": "no shared prefixes",
    "packing": "one example a row",
    "rotary": "plain rotary",
    "loss": "whole logits",
    "attention": "plain attention",
    "precision": "fp32",
}


def find_culprits(
    model: CausalLM,
    rows: Sequence[Row],
    measure: Callable[[Sequence[Row]], ParityResult],
    limits: ParityLimits,
    can_retry: bool,
    group_size: int = 1,
    teacher: CausalLM | None = None,
) -> tuple[list[str], list[tuple[list[str], ParityResult]]]:
    """Return the parts that must be swapped for parity to hold, and each trial's swaps and result.

    No part is named if swapping them all does not help. `measure` compares `model` with the
    reference. The model is left with the kernels of the last trial. With `can_retry`, a trial that
    runs out of memory is left out. A `teacher` has the same parts swapped.
    """
    in_use = {*_parts_in_use(model), *(_parts_in_use(teacher) if teacher else ())}
    kernels, checkpointed = model.kernels, sum(map(is_checkpointed, blocks_of(model)))
    how = next(filter(None, map(checkpointing_of, blocks_of(model))), Checkpointing(None, 1))
    teacher_kernels = teacher.kernels if teacher else kernels
    trials = []

    def passes(parts: list[str]) -> bool:
        log.info("parity: trying %s", ", ".join(SWAPS[part] for part in parts))
        trial_kernels, trial_rows = _swap(kernels, rows, parts, group_size)
        model.apply_kernels(trial_kernels)
        if teacher:
            teacher.apply_kernels(_swap(teacher_kernels, rows, parts, group_size)[0])
        # Eager attention would otherwise keep every layer's scores.
        blocks = model.num_layers if "eager" in trial_kernels.backend_names else checkpointed
        set_checkpointing(model, blocks, how.offloader, how.tiles)
        try:
            with torch.compiler.set_stance("force_eager") if kernels.compiled else nullcontext():
                trials.append((parts, measure(trial_rows)))
        except torch.OutOfMemoryError:
            if not can_retry:
                raise
            log.warning("parity: that does not fit in memory. Lower data.max_length to try it")
            return False
        return not trials[-1][1].faults(limits)

    # Ruling out the compiler first lets all later trials run without compiling.
    if kernels.compiled and passes(["compile"]):
        return ["compile"], trials
    parts = [part for part in SWAPS if part in in_use]
    for part in parts:
        if passes([part]):
            return [part], trials
    if len(parts) < 2 or not passes(parts):
        return [], trials
    # There are several faults. Undo each swap that is not needed to pass.
    for part in reversed(parts):
        fewer = [other for other in parts if other != part]
        if len(fewer) > 1 and passes(fewer):
            parts = fewer
    return parts, trials


def _parts_in_use(model: CausalLM) -> list[str]:
    kernels = model.kernels
    in_use = {
        "sharing": kernels.shape.shared,
        "packing": kernels.shape.packed,
        "rotary": model.fused,
        "loss": model.chunked_loss,
        "attention": set(kernels.backend_names) != {"eager"},
        "precision": kernels.dtype != torch.float32,
    }
    return [part for part in SWAPS if in_use.get(part)]


def _backend(name: str, spec: AttentionSpec) -> AttentionBackend:
    is_too_large = name == "eager" and is_last_resort(name, spec)
    return ChunkedEagerAttention(spec) if is_too_large else BACKENDS[name](spec)


def _swap(
    kernels: KernelConfig, rows: Sequence[Row], parts: Collection[str], group_size: int
) -> tuple[KernelConfig, Sequence[Row]]:
    """Return uncompiled kernels, and the rows to run them on, with `parts` swapped out."""
    shape, dtype = kernels.shape, kernels.attention_dtype
    if "packing" in parts:
        rows = groups_of(examples_of(rows), group_size)
    if "packing" in parts or "sharing" in parts:
        # `max_seqlen` stays, as it decides on the windows.
        seq_len = max(shape.max_seqlen, *(count_tokens([row]) for row in rows))
        seq_len += -seq_len % TILE
        shape = BatchShape(shape.batch_size, seq_len, shape.max_seqlen, max(map(len, rows)))
    if "precision" in parts:
        dtype = torch.float32
        kernels = replace(kernels, mlp_dtype=dtype, dtype=dtype)
    specs = [replace(backend.spec, shape=shape, dtype=dtype) for backend in kernels.backends]
    names = tuple(
        "eager" if "attention" in parts or BACKENDS[name].support.refusal(spec) else name
        for name, spec in zip(kernels.backend_names, specs, strict=True)
    )
    backends = tuple(map(_backend, names, specs))
    kernels = replace(kernels, backend_names=names, backends=backends, compiled=False)
    return replace(kernels, reference_rope="rotary" in parts, reference_loss="loss" in parts), rows
