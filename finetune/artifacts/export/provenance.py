"""finetune.json: how the model in its folder was made, and how to prompt it."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, Literal, Self

from pydantic import BaseModel

from finetune.artifacts.history import History
from finetune.artifacts.report.summary import find_regression, summarize
from finetune.config import Config
from finetune.config.plan import ExecutionPlan
from finetune.config.schema import PREFERENCE_OBJECTIVES, dotted_values
from finetune.data.chat.prompt import PromptFormat
from finetune.data.io.sources import is_hub_name
from finetune.data.load import LoadedData
from finetune.utils.errors import InputError
from finetune.utils.files import read_text

FILE = "finetune.json"
FORMAT_VERSION = 2
# The settings with these prefixes are recorded, except for those that change only the speed.
_RECORDED = (
    *("train.", "lora.", "model.quantization"),
    *("data.max_length", "data.packing", "data.train_on", "data.reasoning"),
    "data.max_examples",
)
_NOT_RECORDED = tuple(
    f"train.{name}" for name in ("max_minutes", "micro_batch_size", "compile", "cuda_graphs")
)


class Base(BaseModel):
    name: str  # a Hub name, or a folder's absolute path
    dtype: Literal["fp32", "bf16", "fp16"]  # the dtype that it was loaded in
    digest: str
    # The run's `model.quantization` decides how the base is loaded. Older runs lack this field.
    quantization: Literal["none", "nf4", "fp8"] = "none"
    quantizes_experts: bool = False  # whether `model.quantization` covered the experts, if any
    revision: str | None = None  # the commit of a Hub model, which older runs did not record


class DataSource(BaseModel):
    name: str  # a Hub name, or a file name without its folder
    on_hub: bool
    held_out: bool
    examples: int
    tokens: int


class BeganFrom(BaseModel):
    """The adapter that a run trained further. Only one that finetune trained has all fields."""

    name: str  # a Hub name, or a folder's name without its path
    digest: str  # the XXH3 checksum of its weights
    step: int | None = None
    objective: str | None = None
    data: list[DataSource] = []
    began_from: "BeganFrom | None" = None


class ParityChecks(BaseModel):
    checks: int
    failed: int
    worst_loss_delta: float | None
    worst_grad_cosine: float | None


class Provenance(BaseModel):
    version: int = FORMAT_VERSION
    kind: Literal["model", "adapter", "merged model"]
    dtype: str | None = None  # set if the model was converted after training
    base: Base
    prompt_format: PromptFormat
    step: int
    data: list[DataSource]
    settings: dict[str, Any]
    eval_loss: dict[int, float | None]  # by step, up to this one
    parity: ParityChecks | None
    # Format 1 lacks the fields below.
    template_date: datetime.date | None = None  # set if the chat template prints the date
    system_prompt: str | None = None  # set if all training examples had the same one
    warning: str | None = None  # set if training made the model worse
    files: dict[str, str | None] = {}  # the folder's files, with XXH3 checksums for the weights
    began_from: BeganFrom | None = None  # set if the run trained an adapter further

    def at(self, history: History) -> Self:
        """Return a copy with the step and the metrics of `history`."""
        regression = find_regression(history)
        metrics = {
            "step": history.step,
            "eval_loss": history.eval_losses(),
            "parity": summarize(history).get("parity"),
            "warning": regression.finding if regression else None,
        }
        return self.model_validate(self.model_dump() | metrics)

    def agrees_with(self, losses: Mapping[int, float]) -> bool:
        """Return True if `losses` has each of this model's held-out losses, at the same step.

        This is False for a model from a history that was rolled back and trained again.
        """
        evaluated = {step: loss for step, loss in self.eval_loss.items() if loss is not None}
        return evaluated.items() <= losses.items()

    @property
    def objective(self) -> str:
        return self.settings.get("train.objective", "sft")

    @property
    def trained_in_nf4(self) -> bool:
        return self.settings.get("model.quantization") == "nf4"


def describe_provenance(
    config: Config, base: Base, data: LoadedData, plan: ExecutionPlan, history: History
) -> Provenance:
    recorded: tuple[str, ...] = _RECORDED
    if config.train.objective in PREFERENCE_OBJECTIVES:
        recorded += ("preference.",)
    elif config.train.objective == "distill":
        recorded += ("distill.",)
    settings = {
        key: value
        for key, value in dotted_values(config).items()
        if key.startswith(recorded) and key not in _NOT_RECORDED
        if config.lora.rank or not key.startswith("lora.")
    }
    settings |= {"train.precision": plan.precision, "train.block_precision": plan.block_precision}
    if teacher := settings.get("distill.teacher"):
        settings["distill.teacher"] = public_name(teacher)
    sources = [
        DataSource(
            name=public_name(source["path"]),
            on_hub=is_hub_name(source["path"]),
            held_out=source["key"] == "data.eval",
            examples=source["examples"],
            tokens=source["tokens"],
        )
        for source in data.sources
    ]
    return Provenance(
        kind="adapter" if config.lora.rank else "model",
        base=base,
        prompt_format=data.prompt_format,
        step=0,
        data=sources,
        settings=settings,
        eval_loss={},
        parity=None,
        template_date=data.pins.template_date,
        system_prompt=data.system_prompt,
    ).at(history)


def public_name(path: str) -> str:
    """Return a Hub name as it is, and the name of a local file or folder without its path."""
    if is_hub_name(path):
        return path
    return PurePath(path).name.encode(errors="replace").decode() or path


def read_provenance(folder: Path) -> Provenance | None:
    """Read a folder's finetune.json. Return None if it has none."""
    if not (path := folder / FILE).exists():
        return None
    try:
        values = json.loads(read_text(path))
        if values["version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer version of finetune. Upgrade it.")
        return Provenance.model_validate(values)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{path} is damaged. Export one of the run's checkpoints, which writes it anew."
        ) from None
