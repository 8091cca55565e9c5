"""One training job, from its config to its saved model."""

import logging
from contextlib import suppress
from typing import Any

import torch

from finetune.config import Config
from finetune.errors import ParityError, RunError, first_line
from finetune.export import export_model
from finetune.inputs import Inputs, load_inputs
from finetune.memory.allocator import probe_allocator
from finetune.prepare import prepare
from finetune.report.run import write_run_report
from finetune.run_folder import RunFolder
from finetune.summary import summarize
from finetune.tracking import Mode, Tracker, resolve_mode
from finetune.trainer import Metrics, Trainer

log = logging.getLogger(__name__)


def run_job(config: Config, expandable_requested: bool = False) -> dict[str, Any]:
    """Train, and return the summary. Whatever is cheap to check comes before the weights."""
    mode = resolve_mode(config.wandb.mode)
    inputs = load_inputs(config)
    with RunFolder(config) as folder:
        if summary := folder.earlier_result():
            log.info(
                "output: this run has already finished in %s; nothing was changed", folder.path
            )
            return summary
        if (device := inputs.accelerator.device).type == "cuda":
            probe_allocator(device, expandable_requested)
        try:
            return _train(inputs, folder, mode)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{first_line(error)}\nLower train.micro_batch_size, or use a larger GPU."
            ) from None


def _train(inputs: Inputs, folder: RunFolder, mode: Mode) -> dict[str, Any]:
    config, accelerator, tokenizer, data, corpus = inputs
    model = inputs.load_model()
    prepared = prepare(config, corpus, model, accelerator)
    tracker = Tracker(config, mode, folder.path, prepared.choices)

    def publish(metrics: Metrics) -> None:
        folder.append_metrics(metrics)
        tracker.log(metrics)

    def conclude(status: str, problem: str = "") -> dict[str, Any]:
        summary = summarize(trainer.history) | {"choices": prepared.choices, "data": data.sources}
        folder.write_state(status, summary)
        write_run_report(folder.report, config, summary, trainer.history.records, problem)
        return folder.locate(summary)

    trainer = Trainer(config, corpus, prepared, publish)
    exit_status = RunError.exit_status
    try:
        folder.begin()
        trainer.train()
        export_model(model, tokenizer, folder.model)
        summary = conclude("finished")
        exit_status = 0
        return summary
    except ParityError as error:
        export_model(model, tokenizer, folder.model)
        conclude("parity_failed", str(error))
        exit_status = error.exit_status
        raise ParityError(f"{error} The weights so far are in {folder.model}.") from None
    except RunError as error:
        with suppress(OSError):  # a full disk should not hide the error that it caused
            conclude("failed", str(error))
        raise
    finally:
        tracker.finish(exit_status)
