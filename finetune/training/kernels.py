"""Select an attention backend for each kind of layer, and apply all kernels to the model."""

import logging
from collections.abc import Sequence

from finetune.data.batch import BatchShape, Row, Tree
from finetune.data.micro_batches import rounds
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group
from finetune.memory import allocator
from finetune.memory.planner import Planner
from finetune.models.causal_lm import KernelConfig
from finetune.models.precision import block_dtypes
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Selection, select_backend, select_fastest
from finetune.training.step import StepRunner
from finetune.utils.device import dtype_of

log = logging.getLogger(__name__)


def apply_kernels(
    runner: StepRunner,
    planner: Planner,
    corpus: Corpus,
    shape: BatchShape,
    block_precision: str,
    preferred_backends: Sequence[str],
) -> tuple[Selection, str]:
    """Return the selection for the most common kind of layer, and a description of all kernels."""
    model, strategy, precision = runner.model, runner.strategy, planner.hardware.precision
    attention_dtype, mlp_dtype = block_dtypes(block_precision)
    # The row with the most examples is the hardest test of a mask.
    fullest = corpus.train[int(corpus.train.sizes.argmax())]
    rows: Sequence[Row | Tree] = [fullest, *corpus.train[: shape.batch_size - 1]]
    if shape.shared:
        [rows], _ = next(
            rounds(corpus.train[: planner.batch_size], shape, runner.objective.merging)
        )
    selections, refusals = [], model.unsupported_backends()
    for index, spec in enumerate(model.attention_specs(shape, attention_dtype, runner.device)):
        requested: str | Sequence[str] = planner.config.attention.backend
        if preferred_backends and not isinstance(requested, str):
            requested = list(dict.fromkeys([*preferred_backends[index : index + 1], *requested]))
        selections.append(_select_attention(requested, spec, rows, refusals, runner.group))
    description = model.apply_kernels(
        KernelConfig(
            tuple(selection.name for selection in selections),
            tuple(selection.backend for selection in selections),
            mlp_dtype,
            dtype_of(precision),
            planner.compiled,
            strategy.sharded,
            in_place=strategy.name == "single",  # DDP and FSDP reduce the gradients in hooks.
            fp8=precision == "fp8",
        )
    )
    log.info("kernels: %s", description)
    model.train()
    if runner.device.type == "cuda":
        allocator.release()  # The run should not keep what autotuning allocated.
    return selections[0], description


def _select_attention(
    requested: str | Sequence[str],
    spec: AttentionSpec,
    rows: Sequence[Row | Tree],
    refusals: dict[str, str],
    group: Group,
) -> Selection:
    """Select a backend on rank 0, and have the other ranks verify it on their own devices."""
    if requested == "auto" and group.device.type == "cpu":
        requested = list(BACKENDS)  # Choosing by time would keep CPU runs from repeating exactly.
    selection = None
    with group.sharing_errors():
        if group.is_main and requested == "auto":
            selection = select_fastest(spec, rows, refusals)
        elif group.is_main:
            selection = select_backend(requested, spec, rows, refusals)
    name = group.all_gather(selection.name if selection else "")[0]
    with group.sharing_errors():
        return selection or select_backend(name, spec, rows, refusals)
