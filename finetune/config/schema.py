"""Every config key, with its type and default. docs/config.md says what each means."""

import io
import math
import os
from decimal import Decimal
from functools import reduce
from operator import getitem
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

BackendName = Literal["cudnn", "flash4", "flash", "flex", "xformers", "blockwise", "sdpa", "eager"]
Auto = Literal["auto"]
Text = Annotated[str, Field(min_length=1)]
Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Format = Literal["auto", "text", "completion", "alpaca", "chat"]
ObjectiveName = Literal["sft", "dpo", "simpo", "orpo", "kto", "distill"]
PAIRED_OBJECTIVES = ("dpo", "simpo", "orpo")  # These score a chosen and a rejected answer together.
PREFERENCE_OBJECTIVES = (*PAIRED_OBJECTIVES, "kto")
METRICS = ("exact", "number", "json", "choice")
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)


def _require_known_user(path: str) -> str:
    if path.startswith("~") and os.path.expanduser(path) == path:  # noqa: PTH111
        raise ValueError("a path that exists: there is no such user after the ~")
    return path


PathText = Annotated[Text, AfterValidator(_require_known_user)]  # a path, or a name that may be one


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    name: PathText
    revision: Text | None = None
    adapter: PathText | None = None
    quantization: Literal["none", "nf4", "fp8"] = "none"


class Columns(Section):
    text: Text | None = None
    prompt: Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    completion: Text | None = None
    messages: Text | None = None
    reasoning: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    label: Text | None = None
    ignore: Annotated[tuple[Text, ...], ONE_OR_MORE] | None = None


class Source(Section):
    """An entry of `data.train` or `data.eval`. docs/data.md says which keys it inherits."""

    path: PathText
    weight: Annotated[float, Field(gt=0, le=1e15)] | None = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    format: Format | None = None
    columns: Columns | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _dump_without_defaults(self, dump: SerializerFunctionWrapHandler) -> Any:
        given = {name: value for name, value in dump(self).items() if value is not None}
        return given if len(given) > 1 else self.path


def _all_or_no_weights(sources: list[Source]) -> list[Source]:
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("a weight on every source, or on none")
    return sources


def _no_weights(sources: list[Source]) -> list[Source]:
    if any(source.weight for source in sources):
        raise ValueError("no weights, as every held-out token counts once")
    return sources


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise ValueError("an encoding such as cp1251 or shift_jis") from None
    return name


def template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """Refuse names that are not identifiers, or that are arguments of `apply_chat_template`."""
    reserved = {"messages", "tools", "add_generation_prompt", "continue_final_message"}
    reserved |= {"chat_template", "conversation", "conversations", "tokenize"}
    for name in variables:
        if not name.isidentifier() or name in reserved:
            raise ValueError(f"names of the template's own variables, which {name[:60]!r} is not")
    return variables


Sources = Annotated[list[Source], Field(min_length=1), ONE_OR_MORE]


class DataConfig(Section):
    train: Annotated[Sources, AfterValidator(_all_or_no_weights)]
    eval: Annotated[Sources, AfterValidator(_no_weights)] | None = None
    eval_fraction: Fraction = 0.05
    max_examples: Positive | None = None
    subset: Text | None = None
    split: Text | None = None
    eval_split: Text | None = None
    format: Format = "auto"
    columns: Columns = Columns()
    encoding: Annotated[Text, AfterValidator(_text_encoding)] | None = None
    on_error: Literal["stop", "skip"] = "stop"
    chat_template: PathText = "auto"
    template_kwargs: Annotated[dict[str, Any], AfterValidator(template_variables)] = {}
    reasoning: Literal["auto", "inline", "drop"] = "auto"
    special_tokens: Annotated[list[Text], ONE_OR_MORE] = []
    train_on: Literal["answers", "last_answer", "all"] = "answers"
    max_length: Annotated[int, Field(ge=4, le=2**24)] = 2048
    packing: bool = True
    share_prefixes: Auto | bool = "auto"
    overlong: Literal["auto", "drop", "error"] = "auto"


class TrainConfig(Section):
    objective: ObjectiveName = "sft"
    steps: Positive | None = None
    epochs: Annotated[float, Field(gt=0)] = 1
    max_minutes: Annotated[float, Field(gt=0)] | None = None
    batch_size: Positive = 8
    micro_batch_size: Auto | Positive = "auto"
    lr: Annotated[float, Field(ge=0)] = 2e-5
    warmup_steps: Count = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    weight_decay: Annotated[float, Field(ge=0)] = 0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Annotated[float, Field(gt=0)] = 1e-8
    max_grad_norm: Annotated[float, Field(ge=0)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    shuffle: bool = True
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    block_precision: Literal["auto", "bf16", "fp16-attention", "fp16", "fp8"] = "auto"
    weight_dtype: Literal["auto", "fp32", "bf16"] = "auto"
    optimizer_state: Literal["auto", "fp32", "bf16", "8bit"] = "auto"
    compile: Auto | bool = "auto"
    cuda_graphs: Auto | bool = "auto"
    fast_path: bool = True

    def num_warmup_steps(self, steps: int) -> int:
        """Return the length of the warm-up in a run of `steps` steps. A ratio is rounded up."""
        if self.warmup_ratio is None:
            return self.warmup_steps
        return math.ceil(Decimal(str(self.warmup_ratio)) * steps)  # In floats, 0.07 * 100 > 7.


class PreferenceConfig(Section):
    beta: Auto | Annotated[float, Field(gt=0, le=1e6)] = "auto"
    margin: Auto | Annotated[float, Field(ge=0, le=1e6)] = "auto"
    desirable_weight: Annotated[float, Field(gt=0, le=1e6)] = 1
    undesirable_weight: Annotated[float, Field(gt=0, le=1e6)] = 1


class DistillConfig(Section):
    teacher: PathText | None = None
    quantization: Literal["none", "nf4", "fp8"] = "none"
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=0, le=2**16)] = 0
    alpha: Annotated[int, Field(ge=1, le=2**20)] | None = None
    dropout: Fraction = 0
    targets: Annotated[list[Text], Field(min_length=1), ONE_OR_MORE] | None = None
    also_train: Annotated[list[Text], ONE_OR_MORE] = []


class AttentionConfig(Section):
    backend: Literal["auto", BackendName] | Annotated[list[BackendName], Field(min_length=1)] = (
        "auto"
    )


def _digits_as_number(value: Any) -> Any:
    """Turn digits into an int, as pydantic would read "1" as True."""
    is_number = isinstance(value, str) and value.isdecimal() and len(value) < 10
    return int(value) if is_number else value


class MemoryConfig(Section):
    preallocate: bool = True
    limit_gib: Annotated[float, Field(gt=0, le=2**20)] | None = None
    checkpointing: Annotated[Auto | bool | Count, BeforeValidator(_digits_as_number)] = "auto"
    offload: Literal["auto", "none", "optimizer", "activations", "all"] = "auto"

    def offloads(self, part: Literal["optimizer", "activations"]) -> bool:
        """Return True if the config demands it. What `auto` offloads is in the run's plan."""
        return self.offload in (part, "all")


class ParityLimits(NamedTuple):
    """The tolerances of a parity check."""

    max_loss_delta: float = 0.01
    min_grad_cosine: float = 0.99
    max_grad_norm_error: float = 0.1
    max_layer_error: float = 0.5


FP8_LIMITS = ParityLimits(0.05, 0.9, 0.1, 0.9)  # see fp8 in docs/measurements.md


class ParityConfig(Section):
    every: Auto | Count = "auto"
    tokens: Positive = 2048
    max_loss_delta: Auto | Annotated[float, Field(ge=0)] = "auto"
    min_grad_cosine: Auto | Annotated[float, Field(ge=0, le=1)] = "auto"
    max_grad_norm_error: Auto | Annotated[float, Field(ge=0)] = "auto"
    max_layer_error: Auto | Annotated[float, Field(ge=0)] = "auto"
    on_fail: Literal["warn", "stop"] = "warn"


def split_user_metric(name: str) -> tuple[str, str] | None:
    """Return the two parts of `FILE.py:function`, or None if `name` has another form."""
    file, _, function = name.rpartition(":")
    return (file, function) if file.endswith(".py") and function.isidentifier() else None


def _metric_name(name: str) -> str:
    if name not in METRICS and not split_user_metric(name):
        raise ValueError(f"{', '.join(METRICS)} or FILE.py:function")
    return name


class EvalConfig(Section):
    every: Count = 100
    metric: Annotated[Text, AfterValidator(_metric_name)] | None = None
    max_examples: Positive = 256
    patience: Positive | None = None
    prompts: Annotated[list[Text], Field(max_length=100), ONE_OR_MORE] = []
    max_new_tokens: Positive = 128


class CheckpointConfig(Section):
    every: Auto | Count = "auto"
    keep: Count = 2
    keep_best: bool = False
    allow_changes: bool = False


class DistributedConfig(Section):
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"


class WandbConfig(Section):
    project: Text = "finetune"
    group: Text | None = None
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"


class Config(Section):
    version: Annotated[int, Field(ge=1, le=1)] = 1
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    preference: PreferenceConfig = PreferenceConfig()
    distill: DistillConfig = DistillConfig()
    lora: LoraConfig = LoraConfig()
    attention: AttentionConfig = AttentionConfig()
    memory: MemoryConfig = MemoryConfig()
    parity: ParityConfig = ParityConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    distributed: DistributedConfig = DistributedConfig()
    wandb: WandbConfig = WandbConfig()
    output: PathText = "runs/default"

    @property
    def trains_in_bf16(self) -> bool:
        """Return True if the trained weights are stored in bf16. LoRA adapters are always fp32."""
        return self.train.weight_dtype == "bf16" and not self.lora.rank

    @property
    def beta(self) -> float:
        """Return `preference.beta` with `auto` resolved. SimPO's applies to a mean, not a sum."""
        default = 2.0 if self.train.objective == "simpo" else 0.1
        return default if self.preference.beta == "auto" else self.preference.beta

    @property
    def margin(self) -> float:
        """Return SimPO's target margin: `preference.margin` with `auto` resolved."""
        return 0.5 if self.preference.margin == "auto" else self.preference.margin

    @property
    def group_size(self) -> int:
        """Return how many consecutive examples are scored together, and so are never parted."""
        return 2 if self.train.objective in PAIRED_OBJECTIVES else 1

    @property
    def keeps_best(self) -> bool:
        """True with `checkpoint.keep_best`, and for a run that may end by `eval.patience`."""
        return self.checkpoint.keep_best or bool(self.eval.patience and self.checkpoint.keep)

    @property
    def limits(self) -> ParityLimits:
        """Return the parity tolerances, with `auto` resolved for the run's precision."""
        in_fp8 = "fp8" in (self.train.precision, self.model.quantization)
        default = FP8_LIMITS if in_fp8 else ParityLimits()
        given = {name: getattr(self.parity, name) for name in default._fields}
        return default._replace(**{name: limit for name, limit in given.items() if limit != "auto"})

    @property
    def moments(self) -> str:
        """Return the format of AdamW's moments: `train.optimizer_state` with `auto` resolved."""
        wanted = self.train.optimizer_state
        return wanted if wanted != "auto" else "bf16" if self.trains_in_bf16 else "fp32"


def dotted_keys(section: type[BaseModel] = Config, prefix: str = "") -> list[str]:
    """Return every key that takes a value, such as `train.lr`."""
    keys = []
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            keys += dotted_keys(kind, f"{prefix}{name}.")
        else:
            keys.append(prefix + name)
    return keys


def dotted_values(config: Config) -> dict[str, Any]:
    """Return each dotted key with its value in JSON's types."""
    tree = config.model_dump(mode="json")
    return {key: reduce(getitem, key.split("."), tree) for key in dotted_keys()}
