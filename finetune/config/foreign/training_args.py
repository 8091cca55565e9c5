"""Translate what all three trainers inherit from transformers' `TrainingArguments`."""

import math
import os
from collections.abc import Mapping

from pydantic import NonNegativeFloat, PositiveInt

from finetune.config.foreign.ledger import Block
from finetune.config.schema import PAIRED_OBJECTIVES, PREFERENCE_OBJECTIVES

SEED = 42  # the default of all three
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant")}
_SCHEDULES["constant_with_warmup"] = "constant"
_NOT_ADAMW = ("galore", "apollo", "schedule_free", "adopt", "stable", "grok")
_DIFFERENCES_FROM_TRL = {
    "orpo": "ORPO's SFT term covers the chosen answer here, and in TRL its prompt too.",
    "kto": "KTO's reference point is the whole step's here, and in TRL a micro-batch's.",
}
_NEEDS_STEPS = "it depends on the number of steps, for which the data must be read"


def model(file: Block, name: str, revision: str) -> None:
    file.copy(name, "model.name", str)
    if "model.name" in file.translation.user:
        file.overridden(revision, "model.name")
    elif os.path.isdir(file.get(name, str, "")):  # noqa: PTH112  (False if too long)
        file.ignore(revision, "the model is a local folder")
    else:
        file.copy(revision, "model.revision", str)


def objective(file: Block, name: str, theirs: str) -> str:
    """Carry over the objective that the key `name` asks for, and return the one that will run."""
    file.carry(name, {"train.objective": theirs})
    return str(file.translation["train.objective"])


def preference(file: Block, settings: Mapping[str, tuple[str, float]]) -> None:
    """Carry over each `preference` key from its name and default there, if the objective has it."""
    chosen = file.translation["train.objective"]
    users = {"beta": PREFERENCE_OBJECTIVES, "margin": ("simpo",)}
    for ours, (name, default) in settings.items():
        if chosen in users.get(ours, ("kto",)):
            file.copy(name, f"preference.{ours}", float, default)
        else:
            file.ignore(name, f"{chosen} does not use it")


def dpo_loss(file: Block, name: str, plain: str = "sigmoid") -> None:
    """Account for a key that chooses variants of the loss, of which we have only the `plain`."""
    chosen = file.translation["train.objective"]
    if file.get_list(name, plain) != [plain]:
        file.drop(name, f"{chosen} has no other loss here than the plain `{plain}`")
    elif name in file:
        file.feeds(name, ["train.objective"])


def trl_definitions(file: Block) -> None:
    """Say where the objective differs from that of TRL's trainers, which axolotl uses too."""
    if note := _DIFFERENCES_FROM_TRL.get(file.translation["train.objective"]):
        file.translation.notes.append(note)
    if file.translation["train.objective"] != "simpo":
        file.ignore("cpo_alpha", "only CPO and SimPO use it")
    elif file.get("cpo_alpha", float, 1.0):
        file.drop("cpo_alpha", "SimPO has no SFT term here, as with cpo_alpha: 0")
    else:
        file.feeds("cpo_alpha", ["train.objective"])


def batch(file: Block, sizes: Mapping[str, int], packed: bool, devices: int | None = None) -> None:
    """Carry over the batch, which is the product of `sizes` and the number of devices.

    It counts examples unless the other trainer packs. Then it counts rows, as ours does.
    """
    translation = file.translation
    translation.devices = devices or translation.facts.gpus
    size = math.prod(sizes.values()) * translation.devices
    unit = "pairs" if translation["train.objective"] in PAIRED_OBJECTIVES else "examples"
    product = " x ".join(f"{name} {value}" for name, value in sizes.items())
    gpus = f"{translation.devices} GPU{'s' if translation.devices > 1 else ''}"
    theirs = f"{size} {'packed rows' if packed else unit} a step ({product} x {gpus})"
    for name in filter(file.__contains__, sizes):
        file.feeds(name, ["train.batch_size"])
    translation.examples_per_step = None if packed else size
    if packing := translation.facts.packing:
        mean = f"{packing.examples_per_step:.1f} {unit} on average"
        translation.put("train.batch_size", packing.rows, f"rows a step, which hold {mean}")
        translation.put("data.packing", True, f"false, with train.batch_size {size}, is exact")
        if packing.max_length != translation["data.max_length"]:
            was = f"shortened from {translation['data.max_length']} to suit the batch"
            translation.put("data.max_length", packing.max_length, f"{was}; every example fits")
        ours = f"a packed step of {packing.rows} x {packing.max_length} tokens has {mean}"
    else:
        translation.put("train.batch_size", size, theirs)
        rows = f"{translation.trainer} packs too" if packed else f"so that the batch counts {unit}"
        translation.put("data.packing", packed, rows)
        ours = "the same"
        if (translation["train.batch_size"], translation["data.packing"]) != (size, packed):
            ours = "the command line decides"
    if packed and not translation.facts.can_pack:
        ours = "this model cannot pack, so a row is one example and a step is SMALLER"
    note = f"{translation.trainer} takes {theirs}. Here, {ours}."
    if not devices and "train.batch_size" not in translation.user:
        note += (
            " The file does not say how many GPUs it is for. For N of them, run init with "
            f"train.batch_size set to N x {size // translation.devices}."
        )
    translation.notes.append(note)


def batch_sizes(file: Block, per_device: str, default: int) -> dict[str, int]:
    defaults = {per_device: default, "gradient_accumulation_steps": 1}
    return {name: file.get(name, PositiveInt, value) for name, value in defaults.items()}


def duration(file: Block, epochs: str, default: float) -> None:
    if file.get("max_steps", int, 0) > 0:
        file.copy("max_steps", "train.steps", int)
        file.ignore(epochs, "max_steps wins over it")
    else:
        file.ignore("max_steps", "it is turned off")
        file.copy(epochs, "train.epochs", float, default)


def optimizer(file: Block, name: str, default_lr: float | None) -> None:
    file.copy("learning_rate", "train.lr", float, default_lr)
    file.copy("weight_decay", "train.weight_decay", float)
    file.copy("adam_epsilon", "train.eps", float)
    file.copy("max_grad_norm", "train.max_grad_norm", float)
    file.copy("seed", "train.seed", int, SEED)
    betas = [file.get("adam_beta1", float, 0.9), file.get("adam_beta2", float, 0.999)]
    for beta in filter(file.__contains__, ("adam_beta1", "adam_beta2")):
        file.carry(beta, {"train.betas": betas})
    kind = file.get(name, str, "adamw_torch")
    if "adamw" not in kind or any(word in kind for word in _NOT_ADAMW):
        file.drop(name, "the optimizer is AdamW, which may need another train.lr")
    elif kind.endswith(("8bit", "4bit", "fp8")):
        note = "" if kind.endswith("8bit") else "the nearest format"
        file.carry(name, {"train.optimizer_state": "8bit"}, note)
    else:
        file.ignore(name, "the optimizer is AdamW here too")


def schedule(file: Block, name: str, default: str, warmup_ratio: float = 0) -> None:
    """Carry over the schedule and its warm-up. `warmup_ratio` is the trainer's default."""
    kind = file.get(name, str, default)
    file.carry(name, {"train.schedule": _SCHEDULES.get(kind, "cosine")})
    if kind not in _SCHEDULES:
        file.drop(name, "the schedules are cosine, linear and constant; this has cosine")
    if kind == "constant":
        for key in ("warmup_steps", "warmup_ratio"):
            file.ignore(key, "transformers' constant schedule has no warm-up")
        return
    steps = file.get("warmup_steps", NonNegativeFloat)
    if not steps and "warmup_ratio" in file:
        file.ignore("warmup_steps", "warmup_ratio sets the warm-up")
        file.copy("warmup_ratio", "train.warmup_ratio", float)
    elif steps is None:
        file.copy("warmup_ratio", "train.warmup_ratio", float, warmup_ratio or None)
    else:
        file.ignore("warmup_ratio", "warmup_steps wins over it")
        ours = (
            {"train.warmup_ratio": steps} if 0 < steps < 1 else {"train.warmup_steps": steps // 1}
        )
        file.carry("warmup_steps", ours)


def precision(file: Block, *names: str) -> None:
    for name in names:
        file.ignore(name, "train.precision=auto is half precision on a GPU, checked against fp32")


def evaluation(file: Block, default: str) -> None:
    """Carry over when to evaluate, and what evaluations decide. `default` is the strategy's."""
    translation = file.translation
    strategy = file.first("eval_strategy", "evaluation_strategy")
    patience = file.first("early_stopping_patience", "early_stopping_steps")
    best = "load_best_model_at_end"
    criteria = "metric_for_best_model", "greater_is_better"
    if not (translation["data.eval"] or translation["data.eval_fraction"]):
        for name in (strategy, "eval_steps", "evals_per_epoch", patience, best, *criteria):
            file.ignore(name, "there is no held-out data")
        return
    _interval(file, "eval.every", strategy, default, "eval_steps", "evals_per_epoch")
    if file.get(patience, int):
        file.copy(patience, "eval.patience", int)
    file.ignore(patience, "it is turned off")
    if (keeps_best := file.get(best, bool)) is not None:
        note = "`finetune export --best` then writes that model" if keeps_best else ""
        file.carry(best, {"checkpoint.keep_best": keeps_best}, note)
    if file.get(criteria[0], str, "loss") not in ("loss", "eval_loss"):
        file.drop(
            criteria[0], "the best step has the lowest held-out loss, or the best eval.metric"
        )
    for name in criteria:
        file.ignore(name, "the best step has the lowest held-out loss")


def saving(file: Block) -> None:
    """Carry over the checkpoints' settings. Where the file has none, ours are timed."""
    if any(name in file for name in ("save_strategy", "save_steps", "saves_per_epoch")):
        _interval(
            file, "checkpoint.every", "save_strategy", "steps", "save_steps", "saves_per_epoch"
        )
    if file.get("save_total_limit", int, 0) > 0:
        file.copy("save_total_limit", "checkpoint.keep", int)
    elif "save_total_limit" in file:
        file.drop("save_total_limit", "checkpoint.keep needs a number", changes_result=False)
    if (output := file.get("output_dir", str)) is None:
        return
    if "output" not in file.translation.user and os.path.isdir(output) and os.listdir(output):  # noqa: PTH112, PTH208
        file.drop("output_dir", "that folder is in use, so the run gets its own", False)
    else:
        file.carry("output_dir", {"output": output})


def _interval(
    file: Block, ours: str, strategy_name: str, default: str, steps_name: str, per_epoch_name: str
) -> None:
    """Carry over an interval that is given in steps, as a share of the run, or by the epoch."""
    translation, facts = file.translation, file.translation.facts
    strategy = file.get(strategy_name, str, default).lower()
    if strategy not in ("no", "false", "steps", "epoch", "best"):
        file.fail(strategy_name, "Expected: no, steps or epoch.")
    steps = file.get(steps_name, NonNegativeFloat)
    every: float | None
    if per_epoch := file.get(per_epoch_name, NonNegativeFloat):
        name, every = per_epoch_name, facts.steps_per_epoch and facts.steps_per_epoch / per_epoch
    elif strategy in ("no", "false"):
        name, every = strategy_name, 0
    elif strategy in ("epoch", "best"):
        name, every = strategy_name, facts.steps_per_epoch
    elif not steps:
        # transformers evaluates as often as it logs, and saves every 500 steps.
        every = file.get("logging_steps", NonNegativeFloat, 500) if ours == "eval.every" else 500
        name, every = strategy_name, every if every >= 1 else facts.steps and facts.steps * every
    else:
        total = facts.steps or translation["train.steps"]
        name, every = steps_name, steps if steps >= 1 else total and total * steps
    if every is None and not translation.is_overridden(ours):
        file.drop(name, _NEEDS_STEPS, changes_result=False)
    else:
        file.carry(name, {ours: math.ceil(round(every or 0, 6))})
    for other in {strategy_name, steps_name, per_epoch_name} - {name}:
        file.ignore(other, f"{name} sets the interval")


def report_to(file: Block) -> None:
    targets = set(file.get_list("report_to", "none")) - {"none"}
    file.carry("report_to", {"wandb.mode": "auto" if targets & {"wandb", "all"} else "disabled"})
    if targets - {"wandb", "all"}:
        file.drop("report_to", "metrics go to W&B and to the run's folder only", False)


def max_length(file: Block, name: str, default: int, cuts_end: bool = True) -> None:
    """Carry over the length limit. `cuts_end` says that the trainer truncates longer examples."""
    file.copy(name, "data.max_length", int, default)
    overlong = file.translation.facts.overlong
    how = "loses the start of its prompt or is dropped, and a long text is split"
    if not cuts_end or file.translation["data.overlong"] != "auto":
        return
    if overlong:
        file.drop(
            name,
            f"{overlong:,} records are longer. {file.translation.trainer} cuts their ends, whereas "
            f"here a long example {how}",
        )
    elif overlong is None:
        file.translation.notes.append(f"No answer is cut short here: a long example {how}.")
