"""One training job: config, data, model, plan, loop and artifacts."""

import logging
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from finetune.artifacts.checkpoint.space import require_space
from finetune.artifacts.checkpoint.store import REFERENCE, Checkpoint, TrainState
from finetune.artifacts.checkpoint.writer import restore
from finetune.artifacts.export.companions import collect_companions
from finetune.artifacts.export.save import TrainedModel
from finetune.artifacts.history import Metrics
from finetune.artifacts.report.page import write_run_report
from finetune.artifacts.report.summary import summarize
from finetune.artifacts.run_folder import RunFolder
from finetune.artifacts.tracking import Mode, Tracker, resolve_mode
from finetune.config import Config
from finetune.config.schema import TrainConfig
from finetune.data.packing.sampler import Sampler
from finetune.distributed import join_group
from finetune.distributed.launcher import check_launcher_options
from finetune.memory.allocator import probe_allocator
from finetune.models.lora import trained_tokens
from finetune.objectives import PreferenceObjective
from finetune.training import resume
from finetune.training.as_begun import inputs_as_begun, model_as_begun, tower_tensors
from finetune.training.checkpoint_manager import CheckpointManager
from finetune.training.exporter import Exporter
from finetune.training.fitting import PreviousChoices, TrainingSetup
from finetune.training.identity import identify, initial_provenance
from finetune.training.inputs import Inputs, load_inputs
from finetune.training.loop import Diverged, ParityStop, Trainer
from finetune.training.reference_pass import score_reference
from finetune.training.resume import Start, find_start
from finetune.training.setup import prepare
from finetune.training.step import StepRunner
from finetune.training.task import Task, load_task
from finetune.training.warning_log import collecting_warnings
from finetune.utils.device import device_name
from finetune.utils.errors import InputError, ParityError, RunError, Stopped, first_line
from finetune.utils.signals import Signals

log = logging.getLogger(__name__)


def run_job(config: Config, signals: Signals, expandable_requested: bool) -> dict[str, Any]:
    """Train, and return the summary. Every cheap check comes before the weights are loaded."""
    # Config
    _require_checkpoints(config)
    group, folder = join_group(), RunFolder(config)
    with ExitStack() as stack, group.reporting_lost_ranks():
        warning_log = stack.enter_context(collecting_warnings())
        check_launcher_options(config, group)
        wandb_mode = group.on_main(lambda: resolve_mode(config.wandb.mode))

        # Data
        inputs = load_inputs(config, group.on_main(lambda: resume.stored_pins(config)))
        inputs = inputs_as_begun(inputs, group.on_main(lambda: resume.stored_run(config)))
        steps = Sampler(inputs.corpus.train, config.train).steps
        task = load_task(inputs)
        _warn_of_a_low_lora_rate(config)
        if group.world_size == 1 and group.device.type == "cuda" and torch.cuda.device_count() > 1:
            log.warning("this run uses one GPU. For all, start it with accelerate launch")

        # Model. The folder's lock comes first, as a run that is still saving occupies the GPU.
        with group.sharing_errors():
            if group.is_main:
                stack.enter_context(folder)
        folder.require_shared(group)
        # A run that cannot fit is refused here, unless it may have finished already.
        planner = None if group.on_main(folder.model.exists) else inputs.plan()
        base = inputs.load_base()
        start = group.on_main(lambda: find_start(folder, inputs, identify(inputs, base), steps))
        if start.summary:
            return start.summary
        model = inputs.load_model(base)
        start = group.on_main(lambda: resume.check_token_rows(folder, start, trained_tokens(model)))
        if start.checkpoint:
            model_as_begun(start.checkpoint, model, config)

        # Plan: first the disk space, and then the device's memory and the kernels.
        estimator = (planner or inputs.plan()).estimator
        with group.sharing_errors():
            if group.is_main:
                is_chat = inputs.data.prompt_format == "chat"
                files = collect_companions(model, inputs.tokenizer, config.model.name, is_chat)
                folder.checkpoints.companions = files
                keep_best = config.keeps_best or start.pinned_step is not None
                policy = config.checkpoint.model_copy(update={"keep_best": keep_best})
                sizes = estimator.checkpoint_bytes, estimator.trained_bytes
                steps_left = range(start.history.step + 1, steps + 1)
                require_space(folder.checkpoints, policy, *sizes, steps_left)
        if group.device.type == "cuda":
            probe_allocator(group.device, expandable_requested)
        try:
            setup = _prepare_and_restore(inputs, task, model, start.checkpoint)

            # Loop and artifacts
            job = Job(inputs, setup, folder, start, signals)
            warning_log.continue_in(job.history.warnings)
            return job.run(wandb_mode)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{first_line(error)}\n`finetune plan` shows what takes the memory."
            ) from None


def _require_checkpoints(config: Config) -> None:
    fix = "Raise checkpoint.keep."
    if config.train.max_minutes and not config.checkpoint.keep:
        raise InputError(f"train.max_minutes needs a checkpoint to stop at. {fix}").shared()
    if config.checkpoint.keep_best and not config.checkpoint.keep:
        raise InputError(f"checkpoint.keep_best needs checkpoints. {fix}").shared()


def _warn_of_a_low_lora_rate(config: Config) -> None:
    train = config.train
    if config.lora.rank and train.objective == "sft" and train.lr == TrainConfig().lr:
        log.warning("train.lr: %g suits full training. LoRA needs about ten times that", train.lr)


def _prepare_and_restore(
    inputs: Inputs, task: Task | None, model: PreTrainedModel, checkpoint: Checkpoint | None
) -> TrainingSetup:
    group = inputs.group
    device = group.on_main(lambda: device_name(group.device))
    config = resume.prefer_previous_backend(inputs.config, checkpoint, device)
    previous = None
    if checkpoint and (choices := checkpoint.state.choices).device == device:
        backends = choices.attention_backends if config is not inputs.config else None
        was_auto = checkpoint.state.config["train"].get("cuda_graphs") == "auto"
        previous = PreviousChoices(backends or (), choices.cuda_graphs if was_auto else None)
        if choices.teacher and config is not inputs.config:
            previous = previous._replace(teacher_backends=choices.teacher["attention_backends"])
        if checkpoint.state.config["data"].get("share_prefixes") == "auto":
            previous = previous._replace(share_prefixes=choices.share_prefixes)
        if checkpoint.state.config["train"].get("block_precision") == "auto":
            previous = previous._replace(block_precision=choices.block_precision)
    setup = prepare(config, inputs.corpus, model, group, inputs.prompts, previous, task=task)
    if checkpoint:
        _restore_reference(inputs, setup.runner, checkpoint)
        restore(checkpoint, setup.runner.state, tower_tensors(checkpoint, model))
        setup.runner.loss_scale = replace(checkpoint.state.loss_scale)
        if (before := checkpoint.state.choices.attention) != setup.plan.attention:
            log.warning("attention: %s, where the run had %s", setup.plan.attention, before)
    return setup


def _restore_reference(inputs: Inputs, runner: StepRunner, checkpoint: Checkpoint) -> None:
    """Load the stored reference, and score what a longer run adds, on the untrained weights."""
    if isinstance(runner.objective, PreferenceObjective) and runner.objective.uses_reference:
        with inputs.group.sharing_errors():
            runner.objective.reference.load((checkpoint.path / REFERENCE).read_bytes())
        sampler = Sampler(inputs.corpus.train, inputs.config.train)
        score_reference(runner, inputs.corpus, sampler, checkpoint.state.history.step + 1)


class Job:
    """Runs the training loop, and writes the run's artifacts however the loop ends."""

    def __init__(
        self,
        inputs: Inputs,
        setup: TrainingSetup,
        folder: RunFolder,
        start: Start,
        signals: Signals,
    ) -> None:
        config, runner, store = inputs.config, setup.runner, folder.checkpoints
        self.inputs, self.group, self.folder, self.start = inputs, inputs.group, folder, start
        self.runner, self.plan, self.history = runner, setup.plan, start.history
        self.signals = signals
        wandb_id = start.checkpoint.state.wandb_id if start.checkpoint else None
        self.tracker = Tracker(wandb_id, self.history.samples)
        self.provenance = initial_provenance(folder.config, inputs, start.identity, self.plan)
        trained = TrainedModel(runner.model.model, inputs.tokenizer, self.provenance)
        self.exporter = Exporter(runner, trained, folder, self.history)
        self.checkpoints = CheckpointManager(
            config.checkpoint.model_copy(update={"keep_best": config.keeps_best}),
            config.train.max_minutes,
            runner.state,
            store,
            signals,
            self._state,
        )
        if isinstance(runner.objective, PreferenceObjective) and runner.objective.uses_reference:
            store.reference = runner.objective.reference.to_bytes
        hooks = self._publish, self.history, self.checkpoints, self.exporter.save_early
        self.trainer = Trainer(config, inputs.corpus, setup, *hooks)

    def run(self, wandb_mode: Mode) -> dict[str, Any]:
        exit_status, all_ranks_exit = RunError.exit_status, False
        try:
            with closing(self.checkpoints), closing(self.exporter):
                self.exporter.dry_run()
                self.group.on_main(lambda: self._start_recording(wandb_mode))
                if not self.inputs.config.checkpoint.keep:
                    self.exporter.reserve_disk()
                self.signals.defer(self.folder.announce_stop)
                summary = self._train()
            exit_status, all_ranks_exit = 0, True
            return summary
        except RunError as error:
            exit_status, all_ranks_exit = error.exit_status, error.is_shared
            raise
        finally:
            self.tracker.finish(exit_status)
            if all_ranks_exit:
                # Wait for rank 0 to close W&B, as a launcher kills all ranks once one has failed.
                self.group.all_gather(None)

    def _start_recording(self, wandb_mode: Mode) -> None:
        config, records = self.inputs.config, self.trainer.finished_records()
        self.tracker.start(config, wandb_mode, self.folder.path, self.plan.to_json(), records)
        self.folder.begin(self.start.identity, self.start.checkpoint, self.trainer.steps)

    def _train(self) -> dict[str, Any]:
        try:
            if not self.trainer.train():
                return self._stop_early()
            self._try_last_checkpoint()
            self.exporter.finish()
            return self.group.on_main(lambda: self._write_summary("finished"))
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

    def _try_last_checkpoint(self) -> None:
        """Write the last checkpoint. A failure only warns, as the model can still be saved."""
        try:
            self.checkpoints.save_and_close()
        except RunError as error:
            log.warning("the last checkpoint was not saved: %s", error)

    def _fail(self, error: RunError) -> NoReturn:
        self.checkpoints.close()
        error.args = (f"{error} {self._recovery_hint()}".strip(),)
        self._try_summary("failed", str(error))
        raise error from None

    def _stop_early(self) -> dict[str, Any]:
        assert self.checkpoints.stop
        reason, exit_status = self.checkpoints.stop
        self.checkpoints.save_and_close()
        message = f"{reason} {self._recovery_hint() or 'No checkpoint was saved.'}"
        if not exit_status:
            log.info("%s", message)
            return self.group.on_main(lambda: self._write_summary("stopped", message))
        self._try_summary("failed" if exit_status == RunError.exit_status else "stopped", message)
        raise Stopped(message, exit_status).shared()

    def _stop_for_parity(self, stop: ParityStop) -> NoReturn:
        self._try_last_checkpoint()
        records = self.history.records
        is_after_step = records and records[-1]["step"] == stop.record["step"]  # by eval.patience
        records.append((records.pop() if is_after_step else {}) | stop.record)
        self.history.failed_checks += 1
        self.exporter.finish()
        self.tracker.log(stop.record)
        self.group.on_main(lambda: self._write_summary("parity_failed", str(stop)))
        message = f"{stop} The weights so far are in {self.folder.model}."
        raise ParityError(message).shared() from None

    def _state(self) -> TrainState:
        return TrainState(
            config=self.folder.settings,
            identity=self.start.identity,
            choices=self.plan,
            wandb_id=self.tracker.run_id,
            loss_scale=self.runner.loss_scale,
            history=self.history,
            origin=self.provenance.model_dump(mode="json"),
            new_tokens=self.inputs.data.new_tokens,
            pinned_step=self.start.pinned_step,
        )

    def _publish(self, metrics: Metrics, is_complete: bool) -> None:
        if is_complete:
            self.tracker.log(metrics)
        try:
            if self.group.is_main:
                self.folder.metrics.append(metrics)
                if self.history.has_samples_for(metrics["step"]):
                    self.folder.write_samples(self.history)
        except RunError as error:
            self.checkpoints.request_stop(error)

    def _recovery_hint(self) -> str:
        hints = [f"The trained model is in {self.folder.model}."] if self.exporter.is_saved else []
        if steps := self.folder.checkpoints.steps():
            hints.append(f"Run it again to resume after step {steps[-1]}.")
        return " ".join(hints)

    def _write_summary(self, status: str, problem: str = "") -> dict[str, Any]:
        """Write metrics.jsonl, the report and last run.json, which marks the others as complete."""
        summary = {"status": status, **summarize(self.history)}
        summary |= {"choices": self.plan.to_json(), "data": self.inputs.data.sources}
        if sample := self.inputs.corpus.sample:
            summary["sampled_examples"] = len(sample)
        self.folder.metrics.start(self.history.records)
        if "warning" in summary:
            log.warning("%s", summary["warning"])
        try:
            write_run_report(self.folder.report, self.inputs.config, summary, self.history, problem)
        except Exception as error:  # A missing report should not fail the run.
            log.warning("the report was not written: %s", first_line(error))
        self.folder.write_record(status, summary)
        return self.folder.locate(summary)

    def _try_summary(self, status: str, problem: str) -> None:
        if self.group.is_main:
            with suppress(RunError):  # A full disk should not hide the error that it caused.
                self._write_summary(status, problem)
