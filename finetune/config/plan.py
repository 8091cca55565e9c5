"""The execution plan: what set-up chose for a run, including every key that was `auto`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan:
    """The plan is stored and reported as `choices`, so its field names are JSON keys.

    A field that is None is left out of the JSON. It does not apply to the run, or the checkpoint
    that the plan was read from is older than the field.
    """

    device: str  # the GPU's name, or "CPU"
    processes: int
    strategy: str  # "single", "ddp" or "fsdp"
    precision: str
    compiled: bool
    storage: str | None = None  # describes the dtypes of the weights and the optimizer state
    quantization: str | None = None  # the format of the frozen matrices, if they are quantized
    centring: str  # describes the offsets that were subtracted from the weights
    block_precision: str
    block_precision_reason: str
    token_rows: list[Any] | None = None  # LoRA: the `TrainedToken`s whose rows are trained
    embedding_rows: int | None = None  # LoRA: the size of the embedding, with any new tokens
    fast_path: bool | None = None  # True if the run has our attention backends and chunked loss
    left_out: dict[str, str] | None = None  # the parts of the fast path that failed, and why
    attention: str  # the backend of the most common kind of layer, which the next two are about
    attention_reason: str
    attention_trials: list[dict[str, Any]]  # each backend's time, error and failure
    attention_backends: list[str] | None = None  # one for each kind, if the model has several
    kernels: str
    share_prefixes: bool | None = None
    share_prefixes_reason: str | None = None
    tree_tokens: int | None = None  # the size of a micro-batch, if prefixes are shared
    cuda_graphs: bool | None = None
    cuda_graphs_reason: str | None = None
    estimated_gib: float | None = None
    micro_batch_size: int
    checkpointing: int  # the number of blocks with activation checkpointing
    tiles: int | None = None  # how many parts those blocks cut a micro-batch into for their MLP
    offload: list[str] | None = None  # what is kept in host memory
    checked_length: int | None = None  # how many tokens of an example a parity check compares
    teacher: dict[str, Any] | None = None  # distillation: its storage, precision and kernels

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})
