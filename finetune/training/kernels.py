"""Select an attention backend for each kind of layer, and apply all kernels to the model."""

import logging
from collections.abc import Sequence

import torch

from finetune.data.batch import BatchShape, Row, Tree
from finetune.data.micro_batches import rounds
from finetune.data.packing.corpus import Corpus
from finetune.distributed import Group
from finetune.memory import allocator
from finetune.memory.planner import Planner
from finetune.models.causal_lm import CausalLM, KernelConfig
from finetune.models.precision import block_dtypes
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Selection, select_backend, select_fastest
from finetune.training.inspection import Findings
from finetune.training.step import StepRunner
from finetune.utils.device import dtype_of
from finetune.utils.errors import InputError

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
    selections = _select_backends(
        model, runner, planner, corpus, shape, attention_dtype, preferred_backends
    )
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


def apply_teacher_kernels(
    runner: StepRunner,
    planner: Planner,
    corpus: Corpus,
    findings: Findings,
    preferred_backends: Sequence[str],
) -> str:
    """Give the teacher its own kernels for the student's micro-batch, and describe them."""
    teacher = runner.objective.teacher
    assert teacher
    attention_dtype, mlp_dtype = block_dtypes(findings.block_precision)
    try:
        selections = _select_backends(
            teacher, runner, planner, corpus, runner.shape, attention_dtype, preferred_backends
        )
    except InputError as error:
        error.args = (f"distill.teacher: {error}",)
        raise
    description = teacher.apply_kernels(
        KernelConfig(
            tuple(selection.name for selection in selections),
            tuple(selection.backend for selection in selections),
            mlp_dtype,
            runner.model.kernels.dtype,
            planner.compiled,
        )
    )
    log.info("teacher: kernels: %s", description)
    if runner.device.type == "cuda":
        allocator.release()
    return description


def _select_backends(
    model: CausalLM,
    runner: StepRunner,
    planner: Planner,
    corpus: Corpus,
    shape: BatchShape,
    dtype: torch.dtype,
    preferred_backends: Sequence[str],
) -> list[Selection]:
    """Select a backend for each of the `attention_specs` of the student or of its teacher."""
    # The row with the most examples is the hardest test of a mask.
    fullest = corpus.train[int(corpus.train.sizes.argmax())]
    others = corpus.train[: (planner.batch_size if shape.shared else shape.batch_size) - 1]
    [rows], _ = next(rounds([fullest, *others], shape, runner.objective.merging))
    selections, refusals = [], model.unsupported_backends()
    for index, spec in enumerate(model.attention_specs(shape, dtype, runner.device)):
        requested: str | Sequence[str] = planner.config.attention.backend
        if preferred_backends and not isinstance(requested, str):
            requested = list(dict.fromkeys([*preferred_backends[index : index + 1], *requested]))
        selections.append(_select_attention(requested, spec, rows, refusals, runner.group))
    return selections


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
