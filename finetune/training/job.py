"""One training job, from its config to its saved model."""

import logging
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from finetune.artifacts.checkpoint.saver import restore
from finetune.artifacts.checkpoint.space import require_space
from finetune.artifacts.checkpoint.store import TrainState
from finetune.artifacts.export.companions import collect_companions
from finetune.artifacts.export.save import TrainedModel
from finetune.artifacts.history import Metrics
from finetune.artifacts.report.page import write_run_report
from finetune.artifacts.report.summary import summarize
from finetune.artifacts.run_folder import RunFolder
from finetune.artifacts.tracking import Mode, Tracker, resolve_mode
from finetune.config import Config
from finetune.data.packing.sampler import Sampler
from finetune.distributed import join_group
from finetune.distributed.launcher import check_launcher_options
from finetune.memory.allocator import probe_allocator
from finetune.models.lora import trained_tokens
from finetune.training.checkpoint_manager import CheckpointManager
from finetune.training.exporter import Exporter
from finetune.training.identity import identify, provenance_of
from finetune.training.inputs import Inputs, load_inputs
from finetune.training.loop import Diverged, ParityStop, Trainer
from finetune.training.resume import (
    Start,
    find_start,
    prefer_previous_backend,
    stored_pins,
    with_token_rows,
)
from finetune.training.setup import prepare
from finetune.utils.device import device_name
from finetune.utils.errors import InputError, ParityError, RunError, Stopped, first_line
from finetune.utils.signals import Signals

log = logging.getLogger(__name__)


def run_job(config: Config, signals: Signals, expandable_requested: bool) -> dict[str, Any]:
    """Train, and return the summary. Whatever is cheap to check comes before the weights."""
    _require_checkpoints(config)
    group, folder = join_group(), RunFolder(config)
    with ExitStack() as stack, group.reporting_lost_ranks():
        check_launcher_options(config, group)
        mode = group.on_main(lambda: resolve_mode(config.wandb.mode))
        inputs = load_inputs(config, group.on_main(lambda: stored_pins(config)))
        if config.checkpoint.keep_best and not inputs.corpus.eval:
            raise InputError(
                "checkpoint.keep_best needs held-out data. Set data.eval or data.eval_fraction."
            ).shared()
        if group.world_size == 1 and group.device.type == "cuda" and torch.cuda.device_count() > 1:
            log.warning("this run uses one GPU. For all, start it with accelerate launch")
        with group.sharing_errors():
            if group.is_main:
                stack.enter_context(folder)
        folder.require_shared(group)
        # Only now has an earlier start let go of the GPU. A finished run needs no memory.
        planner = None if group.on_main(folder.model.exists) else inputs.plan()
        base, steps = inputs.load_base(), Sampler(inputs.corpus.train, config.train).steps
        start = group.on_main(lambda: find_start(folder, inputs, identify(inputs, base), steps))
        if start.summary:
            log.info(
                "output: this run has already finished in %s; nothing was changed", folder.path
            )
            return start.summary
        model, to_go = inputs.load_model(base), range(start.history.step + 1, steps + 1)
        start = group.on_main(lambda: with_token_rows(folder, start, trained_tokens(model)))
        footprint = (planner or inputs.plan()).footprint
        sizes = footprint.checkpoint_bytes, footprint.trained_bytes
        with group.sharing_errors():
            if group.is_main:
                is_chat = inputs.data.prompt_format == "chat"
                files = collect_companions(model, inputs.tokenizer, config.model.name, is_chat)
                folder.checkpoints.companions = files
                keeps_best = config.checkpoint.keep_best or start.pinned_step is not None
                kept = config.checkpoint.model_copy(update={"keep_best": keeps_best})
                require_space(folder.checkpoints, kept, *sizes, to_go)
        if group.device.type == "cuda":
            probe_allocator(group.device, expandable_requested)
        try:
            return Job(inputs, model, folder, start, signals).run(mode)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{first_line(error)}\n`finetune plan` shows what takes the memory."
            ) from None


def _require_checkpoints(config: Config) -> None:
    cure = "Raise checkpoint.keep."
    if config.train.max_minutes and not config.checkpoint.keep:
        raise InputError(f"train.max_minutes needs a checkpoint to stop at. {cure}").shared()
    if config.checkpoint.keep_best and not config.checkpoint.keep:
        raise InputError(f"checkpoint.keep_best needs checkpoints. {cure}").shared()


class Job:
    """A trainer with all that it writes to."""

    def __init__(
        self,
        inputs: Inputs,
        model: PreTrainedModel,
        folder: RunFolder,
        start: Start,
        signals: Signals,
    ) -> None:
        config, group, corpus = inputs.config, inputs.group, inputs.corpus
        self.inputs, self.group, self.folder, self.start = inputs, group, folder, start
        self.signals = signals
        settled = prefer_previous_backend(
            config, start.checkpoint, group.on_main(lambda: device_name(group.device))
        )
        setup = prepare(settled, corpus, model, group, inputs.prompts)
        self.runner, self.plan, self.history = setup.runner, setup.plan, start.history
        if start.checkpoint:
            restore(start.checkpoint, self.runner.state)
            self.runner.loss_scale = replace(start.checkpoint.state.loss_scale)
            if (before := start.checkpoint.state.choices.attention) != self.plan.attention:
                log.warning("attention: %s, where the run had %s", self.plan.attention, before)
        wandb_id = start.checkpoint.state.wandb_id if start.checkpoint else None
        self.tracker = Tracker(wandb_id, self.history.samples)
        self.provenance = provenance_of(folder.config, inputs, start.identity, self.plan)
        result = TrainedModel(self.runner.model.model, inputs.tokenizer, self.provenance)
        self.exporter = Exporter(self.runner, result, folder)
        self.checkpoint_manager = CheckpointManager(
            config, self.runner, folder.checkpoints, signals, self._state
        )
        self.trainer = Trainer(
            config,
            corpus,
            setup,
            self._publish,
            self.history,
            self.checkpoint_manager,
            self._save_early,
        )

    def run(self, mode: Mode) -> dict[str, Any]:
        exit_status, together = RunError.exit_status, False
        try:
            with closing(self.checkpoint_manager), closing(self.exporter):
                self.exporter.dry_run()
                self.group.on_main(lambda: self._begin(mode))
                if not self.inputs.config.checkpoint.keep:
                    self.exporter.reserve()
                self.signals.defer(self.folder.announce_stop)
                summary = self._train()
            exit_status, together = 0, True
            return summary
        except RunError as error:
            exit_status, together = error.exit_status, error.is_shared
            raise
        finally:
            self.tracker.finish(exit_status)
            if together:
                self.group.all_gather(None)  # a launcher ends all processes once one has failed

    def _begin(self, mode: Mode) -> None:
        finished = self.trainer.finished_records()
        self.tracker.start(
            self.inputs.config, mode, self.folder.path, self.plan.to_json(), finished
        )
        self.folder.begin(self.start.identity, self.start.checkpoint, self.trainer.sampler.steps)

    def _train(self) -> dict[str, Any]:
        try:
            if not self.trainer.train():
                return self._stop()
            self._save_checkpoint()
            self.exporter.finish(self.history)
            return self.group.on_main(lambda: self._conclude("finished"))
        except ParityStop as stop:
            self._stop_for_parity(stop)
        except Stopped:
            raise
        except RunError as error:
            if isinstance(error, Diverged):
                self.exporter.discard()
            self._fail(error)
        except Exception as error:
            if not self.exporter.is_saved:
                raise
            self._fail(RunError(f"the run failed after its last step ({first_line(error)})."))

    def _save_early(self) -> None:
        self.exporter.save_early(self.history)

    def _save_checkpoint(self) -> None:
        """Write the last checkpoint. If that fails, the model can still be saved."""
        try:
            self.checkpoint_manager.save_and_close()
        except RunError as error:
            log.warning("the last checkpoint was not saved: %s", error)

    def _fail(self, error: RunError) -> NoReturn:
        self.checkpoint_manager.close()
        error.args = (f"{error} {self._way_on()}".strip(),)
        self._conclude_if_possible("failed", str(error))
        raise error from None

    def _stop(self) -> dict[str, Any]:
        assert self.checkpoint_manager.stop
        reason, exit_status = self.checkpoint_manager.stop
        self.checkpoint_manager.save_and_close()
        message = f"{reason} {self._way_on() or 'No checkpoint was saved.'}"
        if not exit_status:
            log.info("%s", message)
            return self.group.on_main(lambda: self._conclude("stopped", message))
        status = "failed" if exit_status == RunError.exit_status else "stopped"
        self._conclude_if_possible(status, message)
        raise Stopped(message, exit_status).shared()

    def _stop_for_parity(self, stop: ParityStop) -> NoReturn:
        self._save_checkpoint()
        self.history.records.append(stop.record)
        self.history.failed_checks += 1
        self.exporter.finish(self.history)
        self.tracker.log(stop.record)
        self.group.on_main(lambda: self._conclude("parity_failed", str(stop)))
        raise ParityError(
            f"{stop} The weights so far are in {self.folder.model}."
        ).shared() from None

    def _state(self) -> TrainState:
        return TrainState(
            self.folder.settings,
            self.start.identity,
            self.plan,
            self.tracker.run_id,
            self.runner.loss_scale,
            self.history,
            self.provenance.model_dump(mode="json"),
            self.inputs.data.new_tokens,
            self.start.pinned_step,
        )

    def _publish(self, metrics: Metrics, final: bool) -> None:
        if final:
            self.tracker.log(metrics)
        try:
            if self.group.is_main:
                self.folder.metrics.append(metrics)
                if self.history.has_samples_for(metrics["step"]):
                    self.folder.write_samples(self.history)
        except RunError as error:
            self.checkpoint_manager.report(error)

    def _way_on(self) -> str:
        steps = self.folder.checkpoints.steps()
        saved = [f"The trained model is in {self.folder.model}."] * self.exporter.is_saved
        resume = [f"Run it again to resume after step {step}." for step in steps[-1:]]
        return " ".join([*saved, *resume])

    def _conclude(self, status: str, problem: str = "") -> dict[str, Any]:
        summary = {"status": status, **summarize(self.history)}
        summary |= {"choices": self.plan.to_json(), "data": self.inputs.data.sources}
        self.folder.metrics.start(self.history.records)
        if "warning" in summary:
            log.warning("%s", summary["warning"])
        try:
            write_run_report(self.folder.report, self.inputs.config, summary, self.history, problem)
        except Exception as error:  # a run has not failed for lack of a chart
            log.warning("the report was not written: %s", first_line(error))
        self.folder.write_record(status, summary)  # last: it says that all else is there
        return self.folder.locate(summary)

    def _conclude_if_possible(self, status: str, problem: str) -> None:
        with suppress(RunError):  # a full disk should not hide the error that it caused
            if self.group.is_main:
                self._conclude(status, problem)
