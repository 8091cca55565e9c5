"""`finetune init`: write a commented config that suits a model, a data set and this GPU."""

import logging
import math
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from finetune.cli.plan import plan_report
from finetune.config import Config, with_values
from finetune.config.commented import comment_lines, commented_yaml
from finetune.config.schema import PREFERENCE_OBJECTIVES
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.data.packing.sampler import Sampler
from finetune.data.suggest import suggest_objective
from finetune.evaluate.suggest import suggest_max_new_tokens, suggest_metric
from finetune.models.load import load_hf_config, max_positions
from finetune.models.published import published_format
from finetune.training.inputs import Inputs, load_inputs
from finetune.utils.durable import replace_text
from finetune.utils.text import printable

log = logging.getLogger(__name__)

MAX_BATCH_SIZE, MIN_STEPS_PER_EPOCH = 32, 40
MIN_TOKENS_FOR_ONE_EPOCH = 10**7  # smaller data sets get two epochs
MIN_SEQ_LEN = 256
NUM_EVALS, NUM_SCORED_EVALS = 8, 4  # Scoring generates answers, which takes far longer than a loss.
LR_BY_MODEL_SIZE = {5e8: 5e-5, 3e9: 2e-5, math.inf: 1e-5}  # keyed by maximum parameter count
PREFERENCE_LR, ORPO_LR = 1e-6, 8e-6
LORA_RANK, LORA_LR_FACTOR = 16, 10
OBJECTIVE_REASONS = {
    "dpo": "the data has chosen and rejected answers; simpo and orpo read those too",
    "kto": "the data labels its answers as good or bad",
}
METRIC_REASONS = {
    "exact": "the answers are short, so each must match",
    "number": "the answers end in a number, which must match",
    "json": "the answers are JSON, so the score is the share of right fields",
    "choice": "the answers are letters of choices",
}
OWN_METRIC = "no built-in metric suits these answers; score.py:f scores with your f(answer, record)"
MAX_NEW_TOKENS = "the length limit of a generated answer, which holds nearly all of the data's"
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


def init(config: Config, user_keys: Collection[str], target: Path) -> dict[str, Any]:
    """Fit `config` to the model and data, and write it. The `user_keys` are left alone."""
    comments = COMMENTS | {key: COMMENTS.get(key, "") for key in user_keys}

    def choose(values: dict[str, Any]) -> Config:
        return with_values(config, {key: v for key, v in values.items() if key not in user_keys})

    architecture = load_hf_config(config.model.name, config.model.revision)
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

    metric = None
    if has_answers(inputs, corpus):
        metric, max_new_tokens = metric_for(config, inputs, corpus)
        config = choose({"eval.metric": metric, "eval.max_new_tokens": max_new_tokens})
        comments["eval.max_new_tokens"] = MAX_NEW_TOKENS
        if "eval.metric" not in user_keys:
            comments["eval.metric"] = METRIC_REASONS[metric] if metric else OWN_METRIC
            log.info("eval.metric: %s, as %s", metric or "none", comments["eval.metric"])
    if config.eval.metric:
        comments["checkpoint.keep_best"] = "keep the best score for `finetune export --best`"
        comments["eval.every"] = "steps between evaluations, each of which generates answers"

    plan = plan_report(config, processes=1)
    memory = describe_memory(plan)
    if not plan["fits"]:
        usable = [
            fix for fix in plan["suggestions"] if fix["settings"].keys().isdisjoint(user_keys)
        ]
        outcome = "It does NOT fit."
        if usable:
            config = choose(settings := usable[0]["settings"])
            comments |= dict.fromkeys(settings, f"to fit in memory: {usable[0]['effect']}")
            outcome = f"So {' and '.join(settings)} had to change."
        memory += f" {outcome} `finetune plan` lists the choices."
    steps = Sampler(corpus.train, config.train).steps
    if config.train.warmup_ratio is None:
        config = choose({"train.warmup_steps": steps // 20})
    elif "train.warmup_steps" not in user_keys:
        comments["train.warmup_ratio"] = comments.pop("train.warmup_steps")
    config = choose(
        {
            "train.lr": learning_rate(config, plan["weights"]),
            "eval.every": math.ceil(
                steps / (NUM_SCORED_EVALS if config.eval.metric else NUM_EVALS)
            ),
            "checkpoint.keep_best": bool(corpus.eval and config.checkpoint.keep),
        }
    )
    about = describe_run(config, corpus, plan)
    replace_text(target, comment_lines([about, memory]) + commented_yaml(config, comments))
    report = {"path": str(target), "steps": steps, "about": about, "memory": memory}
    return report | {"metric": metric, "commands": next_commands(config, target, metric)}


def describe_run(config: Config, corpus: Corpus, plan: dict[str, Any]) -> str:
    unit = "pairs" if config.group_size == 2 else "examples"
    return (
        f"{len(corpus.train.examples) // config.group_size:,} {unit} of "
        f"{int(corpus.train.lengths.sum()):,} tokens in all make "
        f"{Sampler(corpus.train, config.train).steps:,} steps, for a model of "
        f"{plan['weights']:,} weights."
    )


def describe_memory(plan: dict[str, Any]) -> str:
    return "It needs at least {needed_gib:.1f} GiB, and {memory_reason}.".format(**plan)


def learning_rate(config: Config, weights: int) -> float:
    """Return a starting rate for a model of so many weights. LoRA's is ten times the full one."""
    if config.train.objective in PREFERENCE_OBJECTIVES:
        lr = ORPO_LR if config.train.objective == "orpo" else PREFERENCE_LR
    else:
        lr = next(lr for max_size, lr in LR_BY_MODEL_SIZE.items() if weights <= max_size)
    return round(lr * LORA_LR_FACTOR, 12) if config.lora.rank else lr


def _takes_chat_format(inputs: Inputs) -> bool:
    """Return False if a source is plain text, which `data.format=chat` would refuse."""
    layouts = (layout for source in inputs.data.sources for layout in source["layouts"])
    return inputs.config.data.format == "auto" and not any(s.startswith("text") for s in layouts)


def metric_for(config: Config, inputs: Inputs, corpus: Corpus) -> tuple[str | None, int]:
    """Return the metric that suits the held-out answers, if one does, and their length limit."""
    arguments = config, inputs.data, corpus, inputs.tokenizer
    return config.eval.metric or suggest_metric(*arguments), suggest_max_new_tokens(*arguments)


def has_answers(inputs: Inputs, corpus: Corpus) -> bool:
    """Return True if there are held-out examples with a prompt, whose answers can be scored."""
    layouts = (layout for source in inputs.data.sources for layout in source["layouts"])
    return bool(corpus.eval) and not all(layout.startswith("text") for layout in layouts)


def next_commands(config: Config, target: Path, metric: str | None) -> list[str]:
    """Return the commands that train the config and, if a metric suits, score the result."""
    commands = [["finetune", "train", "--config", str(target)]]
    if metric:
        options = [] if config.eval.metric else ["--metric", metric]
        commands.append(["finetune", "eval", config.output, "--base", *options])
    return list(map(shlex.join, commands))


def render(report: dict[str, Any]) -> str:
    train, *score = report["commands"]
    lines = [report["about"], report["memory"], f"Wrote {report['path']}. Train with: {train}"]
    lines += [f"Then score it beside the base model with: {command}" for command in score]
    return printable("\n".join(filter(None, lines)))
