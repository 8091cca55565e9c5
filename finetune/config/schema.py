"""Every config key, with its type and default. docs/config.md says what each means."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

BackendName = Literal["cudnn", "flash", "flex", "xformers", "sdpa", "eager"]
Auto = Literal["auto"]
Text = Annotated[str, Field(min_length=1)]
Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Sources = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    name: Text


class Columns(Section):
    text: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None


class DataConfig(Section):
    train: Sources
    eval: Sources | None = None
    eval_fraction: Share = 0.05
    format: Literal["auto", "text", "completion"] = "auto"
    columns: Columns = Columns()
    max_length: Annotated[int, Field(ge=4)] = 2048
    packing: bool = True
    overlong: Literal["auto", "drop", "error"] = "auto"


class TrainConfig(Section):
    steps: Positive | None = None
    epochs: Annotated[float, Field(gt=0)] = 1
    batch_size: Positive = 8
    micro_batch_size: Auto | Positive = "auto"
    lr: Annotated[float, Field(ge=0)] = 2e-5
    warmup_steps: Count = 0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    weight_decay: Annotated[float, Field(ge=0)] = 0
    betas: tuple[Share, Share] = (0.9, 0.999)
    eps: Annotated[float, Field(gt=0)] = 1e-8
    max_grad_norm: Annotated[float, Field(ge=0)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    shuffle: bool = True
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    block_precision: Literal["auto", "bf16", "fp16-attention", "fp16"] = "auto"
    compile: Auto | bool = "auto"
    fast_path: bool = True


class AttentionConfig(Section):
    backend: Literal["auto", BackendName] | Annotated[list[BackendName], Field(min_length=1)] = (
        "auto"
    )


class MemoryConfig(Section):
    preallocate: bool = True
    checkpointing: Auto | bool = "auto"


class ParityConfig(Section):
    every: Auto | Count = "auto"
    tokens: Positive = 2048
    max_loss_delta: Annotated[float, Field(ge=0)] = 0.01
    min_grad_cosine: Annotated[float, Field(ge=0, le=1)] = 0.99
    max_grad_norm_error: Annotated[float, Field(ge=0)] = 0.1
    max_layer_error: Annotated[float, Field(ge=0)] = 0.5
    on_fail: Literal["warn", "stop"] = "warn"


class EvalConfig(Section):
    every: Count = 100


class WandbConfig(Section):
    project: Text = "finetune"
    group: Text | None = None
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"


class Config(Section):
    version: Annotated[int, Field(ge=1, le=1)] = 1
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    attention: AttentionConfig = AttentionConfig()
    memory: MemoryConfig = MemoryConfig()
    parity: ParityConfig = ParityConfig()
    eval: EvalConfig = EvalConfig()
    wandb: WandbConfig = WandbConfig()
    output: Text = "runs/default"


def dotted_keys(section: type[BaseModel] = Config, prefix: str = "") -> list[str]:
    """Every key that takes a value, such as `train.lr`."""
    keys = []
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            keys += dotted_keys(kind, f"{prefix}{name}.")
        else:
            keys.append(prefix + name)
    return keys
