"""The training loop: parity check, step, evaluation, logging and checkpoint, until the end."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from finetune.artifacts.history import History, Metrics, evaluations_since_best
from finetune.config import Config
from finetune.data.batch import count_tokens, count_trained_tokens, first_rows
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.sampler import Sampler
from finetune.memory.allocator import MemoryMeter
from finetune.optim.adamw import learning_rate
from finetune.parity.check import ParitySchedule
from finetune.parity.metrics import ParityResult
from finetune.training.checkpoint_manager import CheckpointManager
from finetune.training.fitting import TrainingSetup
from finetune.training.reference_pass import score_reference
from finetune.training.task import record_scores
from finetune.training.throughput import Throughput
from finetune.utils.console import Progress
from finetune.utils.device import peak_flops, seed_step, synchronize
from finetune.utils.errors import ParityError, RunError

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 12


class ParityStop(ParityError):
    """Parity failed before a step. `record` has the check's metrics, which `History` lacks yet."""

    def __init__(self, message: str, record: Metrics) -> None:
        super().__init__(message)
        self.record = record


class Diverged(RunError):
    """The loss or the gradient is no longer finite."""


class Trainer:
    """Runs the steps that `history` does not have yet.

    `publish` gets each step's metrics, and whether they are complete. They are incomplete if a stop
    interrupted the step's evaluation, which a resume then repeats. `after_last_step` is called as
    soon as the weights are final, before they are evaluated.
    """

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        setup: TrainingSetup,
        publish: Callable[[Metrics, bool], None] = lambda *_: None,
        history: History | None = None,
        checkpoint_manager: CheckpointManager | None = None,
        after_last_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.corpus = corpus
        self.plan = setup.plan
        self.runner = runner = setup.runner
        self.checker = setup.checker
        self.sample_generator = setup.sample_generator
        self.publish = publish
        self.history = history or History()
        self.checkpoint_manager = checkpoint_manager
        self.after_last_step = after_last_step
        self.sampler = Sampler(corpus.train, config.train)
        self.steps = self.sampler.steps
        self.schedule = ParitySchedule(config.parity.every, self.steps, self.history.step + 1)
        flops = peak_flops(runner.device, runner.model.kernels.dtype)
        self.throughput = Throughput(runner.model, flops and flops * runner.group.world_size)
        self.memory = MemoryMeter(runner.device, runner.graphs.peak_bytes if runner.graphs else 0)

    def train(self) -> bool:
        """Train to the last step, or until `eval.patience` ends the run.

        Return False if the checkpoint manager stopped the run early.
        """
        history, steps = self.history, self.steps
        self._log_schedule()
        runner, must_stop = self.runner, self._must_stop
        if not (history.step or score_reference(runner, self.corpus, self.sampler, 1, must_stop)):
            return False
        history.ran_out_of_patience = self._is_out_of_patience()
        last: Metrics = history.records[-1] if history.records else {"step": 0}
        if self._needs_evaluation(last):
            self._evaluate_and_record(last)
            if history.step:
                self._stop_if_diverged(history.step)
        with Progress(steps, history.step, self.runner.group.is_main) as progress:
            while not self._is_over and not self._must_stop():
                step = history.step + 1
                metrics = self._check_parity(step) | self.train_step(step)
                if step == steps and math.isfinite(metrics["train/loss"]):
                    self.after_last_step()
                self._evaluate_and_record({"step": step, **metrics}, self.memory.metrics)
                progress.advance(metrics["train/loss"], metrics["perf/tokens_per_s"])
                self._stop_if_diverged(step)
                if self.checkpoint_manager and not self._is_over:
                    self.checkpoint_manager.after_step(history)
        return self._is_over and not self._needs_evaluation(history.records[-1])

    def train_step(self, step: int) -> Metrics:
        start = time.perf_counter()
        rows = self.sampler.rows(step)
        lr = learning_rate(step, self.steps, self.config.train)
        seed_step(self.runner.device, self.config.train.seed, step, self.runner.group.rank)
        loss, grad_norm, taken, aux_loss, own_metrics, shared = self.runner.step(
            rows, lr, partial(self.sampler.rows, step + 1)
        )
        synchronize(self.runner.device)
        seconds = time.perf_counter() - start

        self.history.step = step
        self.history.tokens += count_tokens(rows)
        self.history.training_seconds += seconds
        self.history.skips_in_a_row = 0 if taken else self.history.skips_in_a_row + 1
        if not taken:
            self.history.skipped_steps += 1
            log.warning("step %d skipped: its loss or gradient is not finite", step)
        return {
            "train/loss": loss,
            **({} if aux_loss is None else {"train/aux_loss": aux_loss}),
            **own_metrics,
            "train/tokens": count_trained_tokens(rows),
            "train/lr": lr,
            "train/grad_norm": grad_norm,
            **self.throughput.metrics(rows, seconds, shared),
        }

    def finished_records(self) -> list[Metrics]:
        """Return the history's records, without a last one whose evaluation was interrupted."""
        records = self.history.records
        return records[:-1] if records and self._needs_evaluation(records[-1]) else records

    def _log_schedule(self) -> None:
        log.info(
            "training: %d steps of %d rows, %.3g epochs of %d rows; %d rows held out",
            self.steps,
            min(self.config.train.batch_size, len(self.corpus.train)),
            self.steps / self.sampler.steps_per_epoch,
            len(self.corpus.train),
            len(self.corpus.eval),
        )
        if (train := self.config.train).num_warmup_steps(self.steps) >= self.steps:
            key = "warmup_steps" if train.warmup_ratio is None else "warmup_ratio"
            log.warning("train.%s: the warm-up lasts the whole run", key)

    @property
    def _is_over(self) -> bool:
        return self.history.step == self.steps or self.history.ran_out_of_patience

    def _is_out_of_patience(self) -> bool:
        history, patience = self.history, self.config.eval.patience
        if not (patience and history.records) or history.step == self.steps:
            return False
        last = history.records[-1]
        is_evaluated = "eval/loss" in last and not self._needs_evaluation(last)
        is_out = is_evaluated and evaluations_since_best(history.records) >= patience
        return bool(self.runner.group.all_reduce_max(is_out))

    def _must_stop(self) -> bool:
        return bool(self.checkpoint_manager and self.checkpoint_manager.must_stop())

    def _needs_evaluation(self, record: Metrics) -> bool:
        needs_answers = self._needs_score(record) or self._needs_samples(record["step"])
        return self._needs_eval_loss(record) or needs_answers

    def _needs_score(self, record: Metrics) -> bool:
        has_task = bool(self.sample_generator and self.sample_generator.task)
        is_due = has_task and self._evaluates_at(record["step"]) and "eval/score" not in record
        return is_due and math.isfinite(record.get("eval/loss", 0))  # Diverged weights say nothing.

    def _needs_eval_loss(self, record: Metrics) -> bool:
        is_due = self._evaluates_at(record["step"])
        return is_due and bool(self.corpus.eval) and "eval/loss" not in record

    def _needs_samples(self, step: float) -> bool:
        is_due = self._evaluates_at(step)
        has_prompts = bool(self.sample_generator and self.sample_generator.prompts)
        return is_due and has_prompts and not self.history.has_samples_for(step)

    def _evaluates_at(self, step: float) -> bool:
        return step == self.steps or step % (self.config.eval.every or self.steps) == 0

    def _evaluate_and_record(self, record: Metrics, memory: Callable[[], Metrics] = dict) -> None:
        """Evaluate if that is due, and store `record`, replacing any of the same step."""
        step, records = int(record["step"]), self.history.records
        if self._needs_eval_loss(record):
            with self.runner.objective.without_provisional():
                record = record | self.runner.evaluate(self.corpus.eval, self._must_stop)
            if "eval/loss" in record:
                log.info("step %d: held-out loss %.4f", step, record["eval/loss"])
        generator = self.sample_generator
        if generator and generator.task and self._needs_score(record) and "eval/loss" in record:
            start, answers = time.perf_counter(), generator.scored_answers(self._must_stop)
            if answers:
                record = record | record_scores(self.history, generator.task.name, step, answers)
                record["perf/scoring_seconds"] = time.perf_counter() - start
        if generator and self._needs_samples(step):
            self.history.samples += generator.samples(step, self._must_stop)
        if records and records[-1]["step"] == step:
            records.pop()
        records.append(record | memory())
        if self._is_out_of_patience():
            self.history.ran_out_of_patience, patience = True, self.config.eval.patience
            log.info("step %d: no new best in %d evaluations, so the run ends", step, patience)
            if "parity/grad_cosine" not in record:  # A run's last step always has a check.
                records[-1] |= self._check_parity(step, is_forced=True)
        self.publish(records[-1], not self._needs_evaluation(record))

    def _check_parity(self, step: int, is_forced: bool = False) -> Metrics:
        """If a check is due, run it on the step's first rows, before the weights are updated."""
        tokens, training_s = self.config.parity.tokens, self.history.training_seconds
        group = self.runner.group
        # The schedule goes by the clock, on which the ranks could disagree.
        is_due = is_forced or self.schedule.is_due(step, training_s)
        if not self.checker or not group.all_reduce_max(is_due):
            return {}
        start = time.perf_counter()
        min_rows = group.world_size * (1 + self.runner.shape.shared)  # Rows share with others too.
        parity = self.checker.check(first_rows(self.sampler.rows(step), tokens, min_rows))
        seconds = time.perf_counter() - start
        self.schedule.checked(step, training_s, seconds)
        self.history.parity_seconds += seconds
        if faults := parity.faults(self.config.limits):
            self._fail_parity(step, parity, " and ".join(faults))
        else:
            log.info(
                "step %d: parity holds on %d tokens, loss %+.5f, gradient cosine %.5f",
                *(step, parity.tokens, parity.loss_delta, parity.grad_cosine),
            )
        if (delta := parity.quantization_loss_delta) is not None:
            log.info("step %d: quantization moves the loss by %+.4f", step, delta)
        return parity.metrics() | {"parity/seconds": seconds}

    def _fail_parity(self, step: int, parity: ParityResult, faults: str) -> None:
        message = f"step {step}: parity failed: {faults}. `finetune parity` names the culprit."
        # A reference loss that is not finite means diverged weights, which are not worth saving.
        if self.config.parity.on_fail == "stop" and math.isfinite(parity.reference_loss):
            raise ParityStop(message, {"step": step, **parity.metrics()})
        self.history.failed_checks += 1
        log.warning(message)

    def _stop_if_diverged(self, step: int) -> None:
        last = self.history.records[-1]
        ends_badly = self._is_over and not math.isfinite(
            last["train/loss"] + last.get("eval/loss", 0)
        )
        if ends_badly or self.history.skips_in_a_row >= min(MAX_SKIPS_IN_A_ROW, self.steps):
            raise Diverged(
                f"step {step}: the run has diverged, and its loss or gradient is not finite. "
                "No model was saved. Lower train.lr."
            ).shared()
