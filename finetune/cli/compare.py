"""`finetune compare`: train the stock model and the fast path with the same seed and batches."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from finetune.artifacts.export.load import load_trained_model
from finetune.artifacts.history import read_metrics
from finetune.artifacts.ownership import RUN_FILES, is_foreign, require_separate_output
from finetune.artifacts.report.page import comparison_table, write_comparison_report
from finetune.artifacts.run_folder import resolved_settings
from finetune.cli.train import train
from finetune.config import Config, with_values
from finetune.config.schema import PREFERENCE_OBJECTIVES
from finetune.data.batch import Example
from finetune.distributed import join_group
from finetune.memory.fit import row_shape
from finetune.models.lora import add_adapters, merge_adapters
from finetune.models.storage import dequantize
from finetune.objectives import Objective, SupervisedObjective, make_objective
from finetune.parity.reference import Reference
from finetune.training.inputs import Inputs, load_inputs
from finetune.utils.device import half_precision
from finetune.utils.durable import replace_text
from finetune.utils.errors import InputError
from finetune.utils.process import in_new_process
from finetune.utils.text import table, to_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RESULT_FILES = ("compare.json", "report.html")
BASELINE, FAST = "fp32", "fast"
_STOCK_SETTINGS = {
    "train.fast_path": False,
    "train.compile": False,
    "train.cuda_graphs": False,
    "train.block_precision": "auto",
    "train.weight_dtype": "fp32",
    "train.optimizer_state": "fp32",
    "model.quantization": "none",
    "distill.quantization": "none",
    "data.share_prefixes": False,
    "eval.prompts": [],
    "parity.on_fail": "warn",  # stock half precision is expected to fail, and should finish
}


def compare(config: Config, stock_half: bool) -> dict[str, Any]:
    """Train and score each variant in a subfolder of `output`. A finished one is not retrained."""
    require_separate_output(config, [f"{FAST}/{name}" for name in RUN_FILES] + list(RESULT_FILES))
    folder = Path(config.output).expanduser().absolute()
    _require_no_other_result(folder)
    if config.train.max_minutes:
        raise InputError("train.max_minutes: compare has to finish every run. Unset it.")
    join_group()  # fails early on a GPU that torch cannot use
    inputs = load_inputs(config)
    device, corpus = inputs.group.device, inputs.corpus
    if not corpus.eval:
        raise InputError("compare needs held-out data. Set data.eval or data.eval_fraction.")
    if "WANDB_RUN_ID" in os.environ:
        raise InputError("WANDB_RUN_ID is set, but compare makes several runs. Unset it.")
    variants: dict[str, dict[str, Any]] = {
        FAST: {},
        BASELINE: _STOCK_SETTINGS | {"train.precision": "fp32", "attention.backend": "eager"},
    }
    if stock_half:
        half = half_precision(config.train.precision, device)
        mixed_precision = {"train.precision": half, "attention.backend": ["sdpa", "eager"]}
        variants[f"stock-{half}"] = _STOCK_SETTINGS | mixed_precision
    settings = resolved_settings(config)
    digest = hashlib.sha256(to_json(settings).encode()).hexdigest()
    group = config.wandb.group or f"{folder.name}-{digest[:8]}"

    runs = {}
    for name, changes in variants.items():
        log.info("compare: training %s", name)
        destination = {"output": str(folder / name), "wandb.group": group}
        runs[name] = in_new_process(train, with_values(config, changes | destination))
    examples = list(corpus.eval.examples)
    objective = _scoring_objective(inputs, examples)
    for name, run in runs.items():
        log.info("compare: scoring %s in fp32", name)
        model = load_trained_model(Path(run["model"]), settings["model"]["name"]).model
        if config.lora.rank:
            dequantize(model)
            merge_adapters(model)
        run["held_out_loss"] = Reference(model.to(device), objective).score(examples)

    report = {"version": FORMAT_VERSION, "group": group, "runs": runs}
    # fp8's wider parity limits allow for one step's noise, not for a worse trained model.
    limits = with_values(config, {"train.precision": "auto", "model.quantization": "none"}).limits
    report |= judge(runs[FAST], runs[BASELINE], limits.max_loss_delta)
    report["report"] = str(folder / "report.html")
    replace_text(folder / "compare.json", to_json(report, indent=2) + "\n")
    curves = {name: read_metrics(folder / name) for name in runs}
    write_comparison_report(folder / "report.html", config, report, curves)
    return report


def _scoring_objective(inputs: Inputs, examples: list[Example]) -> Objective:
    """Return the objective by which runs are compared, with any reference scored in fp32.

    A distilled model is compared by its own cross-entropy.
    """
    if inputs.config.train.objective not in PREFERENCE_OBJECTIVES:
        return SupervisedObjective()
    config = with_values(inputs.config, {"model.quantization": "none"})
    objective = make_objective(
        config, row_shape(config, inputs.corpus, inputs.architecture).max_seqlen
    )
    if objective.uses_reference:
        model = inputs._replace(config=config).load_model()
        dequantize(model)
        if config.lora.rank:
            add_adapters(model, config.lora, config.train.seed)
        Reference(model.float().to(inputs.group.device), objective).score(examples)
    return objective


def _require_no_other_result(folder: Path) -> None:
    has_other_report = (folder / "report.html").exists() and not (folder / "compare.json").exists()
    is_taken = any(is_foreign(folder / name) for name in RESULT_FILES)
    if (folder / "run.json").exists() or has_other_report or is_taken:
        raise InputError(f"output: {folder} holds another result. Pass output=ANOTHER_FOLDER.")


def judge(fast: dict[str, Any], baseline: dict[str, Any], limit: float) -> dict[str, Any]:
    """Pass the fast path if its loss is at most `limit` higher and no parity check failed."""
    delta = fast["held_out_loss"] - baseline["held_out_loss"]
    failed_checks = fast.get("parity", {}).get("failed", 0)
    figures = {
        "passed": delta <= limit and not failed_checks,
        "loss_delta": delta,
        "speed_up": fast["tokens_per_s"] / baseline["tokens_per_s"],
        "memory_saved_gib": None,
    }
    quality = "kept fp32's quality" if figures["passed"] else "did NOT keep fp32's quality"
    verdict = f"The fast path {quality}: its held-out loss differs by {delta:+.4f} (limit {limit})"
    if failed_checks:
        verdict += f", and {failed_checks} of its parity checks failed"
    verdict += f". It ran at {figures['speed_up']:.2f}x the speed of stock fp32"
    if "memory" in fast and "memory" in baseline:
        saved = baseline["memory"]["reserved_gib"] - fast["memory"]["reserved_gib"]
        figures["memory_saved_gib"] = saved
        verdict += f", in {abs(saved):.2f} GiB {'less' if saved >= 0 else 'more'} memory"
    warning = f" {fast['warning']}" if fast.get("got_worse") else ""
    return figures | {"verdict": f"{verdict}.{warning}"}


def render(report: dict[str, Any]) -> str:
    locations = [("W&B group", report["group"]), ("report", report["report"])]
    return "\n".join([table(comparison_table(report)), report["verdict"], table(locations)])
