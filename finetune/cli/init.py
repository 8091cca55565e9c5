"""`finetune init`: write a commented config that suits a model, a data set and this GPU."""

import logging
import math
import shlex
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from finetune.cli.plan import plan_report
from finetune.config import Config, with_values
from finetune.config.schema import PREFERENCE_OBJECTIVES, dotted_values
from finetune.data.packing.corpus import build_corpus
from finetune.data.packing.sampler import Sampler
from finetune.data.suggest import suggest_objective
from finetune.models.load import load_hf_config, max_positions
from finetune.models.published import published_format
from finetune.training.inputs import Inputs, load_inputs
from finetune.utils.durable import replace_text
from finetune.utils.errors import InputError
from finetune.utils.text import printable

log = logging.getLogger(__name__)

MAX_BATCH_SIZE, MIN_STEPS_PER_EPOCH = 32, 40
MIN_TOKENS_FOR_ONE_EPOCH = 10**7  # smaller data sets get two epochs
MIN_SEQ_LEN = 256
NUM_EVALS = 8
LR_BY_MODEL_SIZE = {5e8: 5e-5, 3e9: 2e-5, math.inf: 1e-5}  # keyed by maximum parameter count
LORA_RANK, LORA_LR = 16, 2e-4
# The rates of preference training, for all weights and with LoRA.
PREFERENCE_LR, ORPO_LR = (1e-6, 1e-5), (8e-6, 8e-5)
OBJECTIVE_REASONS = {
    "dpo": "the data has chosen and rejected answers; simpo and orpo read those too",
    "kto": "the data labels its answers as good or bad",
}
COMMENTS = {
    "model.name": "a Hub name, or a folder saved by transformers",
    "data.train": "`finetune data` shows which of its tokens are trained",
    "data.eval_fraction": "the share that is held out; data.eval would name a file instead",
    "data.max_length": "tokens a row, into which short examples are packed",
    "train.epochs": "train.steps would win over this",
    "train.batch_size": "rows a step, over all GPUs; the micro-batch is chosen to fit",
    "train.lr": "a starting point; LoRA wants about ten times that of full training",
    "train.warmup_steps": "then the rate falls on a cosine",
    "lora.rank": "0 trains all weights; 16 trains small adapters, in far less memory",
    "eval.every": "steps between evaluations",
    "eval.prompts": 'answered at each evaluation, as in ["What is 2 + 2?"]',
    "checkpoint.keep_best": "keep the lowest held-out loss for `finetune export --best`",
    "wandb.mode": "auto is online if WANDB_API_KEY is set, and otherwise offline",
    "output": "the same command resumes the run in this folder",
}


def init(config: Config, overrides: Sequence[str], target: Path) -> dict[str, Any]:
    """Fit `config` to the model and data, and write it. The keys in `overrides` are left alone."""
    if target.exists() or target.is_symlink():
        raise InputError(f"--to: {target} exists already. Give another name.")
    if not target.parent.is_dir():
        raise InputError(f"--to: there is no folder {target.parent}. Make it, or give another.")
    user_keys = {override.partition("=")[0] for override in overrides}
    comments = COMMENTS | {key: COMMENTS.get(key, "") for key in user_keys}

    def choose(values: dict[str, Any]) -> Config:
        return with_values(config, {key: v for key, v in values.items() if key not in user_keys})

    architecture = load_hf_config(config.model.name)
    if published_format(architecture) != "none" and not config.lora.rank:
        config = choose({"lora.rank": LORA_RANK})
        comments["lora.rank"] = "the model is published in 4 bits, so only adapters can be trained"
    positions = max_positions(architecture) or math.inf
    config = choose({"data.max_length": min(config.data.max_length, positions)})
    if (
        "train.objective" not in user_keys
        and (objective := suggest_objective(config.data)) != "sft"
    ):
        config = choose({"train.objective": objective})
        comments["train.objective"] = OBJECTIVE_REASONS[objective]
        log.info("train.objective: %s, as %s", objective, OBJECTIVE_REASONS[objective])
    inputs = load_inputs(config)
    kinds = {finding["kind"] for source in inputs.data.sources for finding in source["findings"]}
    if "bare_prompt" in kinds and _takes_chat_format(inputs):
        config = choose({"data.format": "chat"})
        comments["data.format"] = "the model has a chat template, so prompts are put into it"
        log.info("data.format: chat, as the model has a chat template")
        inputs = load_inputs(config)
    corpus, seq_len = inputs.corpus, config.data.max_length
    tokens, shape = int(corpus.train.lengths.sum()), corpus.shape(1)
    # A small file of short examples would make too few rows, and so too few steps.
    shortest = max(shape.max_seqlen * config.group_size, MIN_SEQ_LEN)
    packed = shape.max_examples_per_row > config.group_size
    while packed and tokens // seq_len < MIN_STEPS_PER_EPOCH and seq_len // 2 >= shortest:
        seq_len //= 2
    if (config := choose({"data.max_length": seq_len})) != inputs.config:
        corpus = build_corpus(inputs.data.train, inputs.data.eval, config)
    batch_size = 2 ** (max(len(corpus.train) // MIN_STEPS_PER_EPOCH, 1).bit_length() - 1)
    epochs = 1 if tokens >= MIN_TOKENS_FOR_ONE_EPOCH else 2
    config = choose({"train.batch_size": min(batch_size, MAX_BATCH_SIZE), "train.epochs": epochs})

    plan = plan_report(config, processes=1)
    memory = "It needs at least {needed_gib:.1f} GiB, and {memory_reason}.".format(**plan)
    if not plan["fits"]:
        usable = [fix for fix in plan["suggestions"] if not user_keys & fix["settings"].keys()]
        outcome = "It does NOT fit."
        if usable:
            config = choose(settings := usable[0]["settings"])
            comments |= dict.fromkeys(settings, f"to fit in memory: {usable[0]['effect']}")
            outcome = f"So {' and '.join(settings)} had to change."
        memory += f" {outcome} `finetune plan` lists the choices."
    steps = Sampler(corpus.train, config.train).steps
    config = choose(
        {
            "train.lr": _learning_rate(config, plan["weights"]),
            "train.warmup_steps": steps // 20,
            "eval.every": math.ceil(steps / NUM_EVALS),
            "checkpoint.keep_best": bool(corpus.eval and config.checkpoint.keep),
        }
    )
    unit = "pairs" if config.group_size == 2 else "examples"
    about = (
        f"{len(corpus.train.examples) // config.group_size:,} {unit} of {tokens:,} tokens in all "
        f"make {steps:,} steps, for a model of {plan['weights']:,} weights."
    )
    replace_text(target, f"# {about}\n# {memory}\n{_as_yaml(config, comments)}")
    return {"path": str(target), "steps": steps, "about": about, "memory": memory}


def _learning_rate(config: Config, weights: int) -> float:
    if config.train.objective in PREFERENCE_OBJECTIVES:
        full, lora = ORPO_LR if config.train.objective == "orpo" else PREFERENCE_LR
    else:
        full = next(lr for max_size, lr in LR_BY_MODEL_SIZE.items() if weights <= max_size)
        lora = LORA_LR
    return lora if config.lora.rank else full


def _takes_chat_format(inputs: Inputs) -> bool:
    """Return False if a source is plain text, which `data.format=chat` would refuse."""
    layouts = (layout for source in inputs.data.sources for layout in source["layouts"])
    return inputs.config.data.format == "auto" and not any(s.startswith("text") for s in layouts)


def _as_yaml(config: Config, comments: dict[str, str]) -> str:
    """Format the keys that are in `comments` as YAML, in the schema's order."""
    values = {key: value for key, value in dotted_values(config).items() if key in comments}
    values["data.train"] = sources[0] if len(sources := values["data.train"]) == 1 else sources
    lines = []
    for section, keys in groupby(values, lambda key: key.partition(".")[0]):
        lines += [""] if section in values else ["", f"{section}:"]
        for key in keys:
            name = key if key == section else f"  {key.partition('.')[2]}"
            line = f"{name}: {_inline_yaml(values[key])}"
            lines.append(f"{line:30}  # {comments[key]}" if comments[key] else line)
    return "\n".join(lines) + "\n"


def _inline_yaml(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-").removesuffix(".0")
    options: Any = {"default_flow_style": True, "allow_unicode": True, "width": math.inf}
    text = yaml.safe_dump([value], **options)
    if len(text.splitlines()) > 1:
        text = yaml.safe_dump([value], default_style='"', **options)
    return text.strip()[1:-1]


def render(report: dict[str, Any]) -> str:
    command = shlex.join(["finetune", "train", "--config", report["path"]])
    return printable("{about}\n{memory}\nWrote {path}. Train with: ".format(**report) + command)
