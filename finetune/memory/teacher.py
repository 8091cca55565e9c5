"""Estimate what the frozen teacher of a distillation run needs on each device, in bytes."""

from dataclasses import dataclass, fields
from typing import Self

from finetune.memory.settings import FP32, RunSettings
from finetune.models.storage import half_dtype_or_fp32
from finetune.models.teacher import teacher_config
from finetune.ops.kernels.cross_entropy import LogitTransform, copies_head
from finetune.ops.kernels.quantization import BYTES_PER_WEIGHT
from finetune.utils.device import DTYPE_NAMES, dtype_of


@dataclass(frozen=True)
class TeacherEstimator(RunSettings):
    """The run's settings with the teacher as the model. Every rank holds all of the teacher."""

    @classmethod
    def of(cls, run: RunSettings) -> Self | None:
        """Return the estimator of the run's teacher, or None if it has none."""
        if not (teacher := run.dims.teacher):
            return None
        settings = {field.name: getattr(run, field.name) for field in fields(RunSettings)}
        settings.update(
            config=teacher_config(run.config),
            dims=teacher.dims,
            matrix_dtype=half_dtype_or_fp32(teacher.checkpoint_dtype),
            checkpoint_dtype=teacher.checkpoint_dtype,
            precision="bf16" if run.precision == "fp8" else run.precision,
            attention_backends=teacher.attention_backends,
        )
        return cls(**settings)

    def describe_storage(self) -> str:
        dtype = DTYPE_NAMES[self.matrix_dtype]
        return f"{self.quantization} blocks" if self.quantized else f"{dtype} weights"

    @property
    def weight_bytes(self) -> float:
        dims, itemsize = self.dims, self.matrix_dtype.itemsize
        matrices = dims.storable_params + dims.tower_matrix_params
        size: float = FP32 * (dims.num_params - matrices) + itemsize * matrices
        if self.quantized:
            size -= (itemsize - BYTES_PER_WEIGHT[self.quantization]) * dims.quantizable_params
        return size

    @property
    def loading_bytes(self) -> int:
        """Return the host memory in which rank 0 loads the teacher for a GPU.

        Weights that keep the checkpoint's dtype are mapped from its files, and take none. Matrices
        that are quantized, or sent to other ranks, are read one at a time.
        """
        if not self.on_gpu or self.matrix_dtype == self.checkpoint_dtype:
            return 0
        is_deferred = self.quantized or self.world_size > 1
        return FP32 * (self.dims.num_params - self.dims.quantizable_params * is_deferred)

    def states_bytes(self, tokens: int) -> int:
        """Return what waits for the loss during the student's forward pass."""
        dims = self.dims
        features = dims.hidden_size if dims.chunked_loss else dims.vocab_size
        return self.element_size * tokens * features

    @property
    def head_copy_bytes(self) -> int:
        dims, dtype = self.dims, dtype_of(self.precision)
        transform = LogitTransform(softcap=dims.logit_softcap)
        is_copied = copies_head(dims.lm_head_params, self.matrix_dtype, False, dtype, transform)
        return self.element_size * dims.lm_head_params * (is_copied and dims.chunked_loss)

    def forward_peak(self, tokens: int) -> float:
        """Return the peak of a pass without gradients, in which one block at a time is alive."""
        dims, element, quadratic = self.dims, self.element_size, self.quadratic(tokens)
        # The embedding's output, a block's input and output, and its two branches and their norm.
        residual = (3 * FP32 + 3 * element) * dims.hidden_size
        per_inner = (2 + dims.gated_mlp) + (dims.gated_mlp and not self.compiled)
        attention = element * (3 * dims.q_size + 4 * dims.kv_size) + quadratic.temporary
        copies = element * dims.max_linear_params * (1 + dims.gated_mlp)  # stacked or decoded
        phases = [tokens * element * per_inner * dims.intermediate_size + copies]
        phases.append(int(tokens * attention))
        is_cast = self.quantized or self.matrix_dtype != dtype_of(self.precision)
        for experts in dims.experts:
            row = element * (2 * experts.hidden_size + experts.up_size + experts.inner_size)
            phases.append(tokens * experts.top_k * row + element * experts.up_params * is_cast)
        in_blocks = tokens * (residual + quadratic.shared) + max(phases)
        return max(in_blocks, 2 * self.states_bytes(tokens))
