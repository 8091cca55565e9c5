"""The training loop."""

import logging
import math
import time
from collections.abc import Callable

from finetune.artifacts.history import History, Metrics
from finetune.config import Config
from finetune.data.batch import count_tokens, count_trained_tokens, first_rows
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.sampler import Sampler
from finetune.memory.allocator import MemoryMeter
from finetune.optim.adamw import learning_rate
from finetune.parity.check import ParitySchedule
from finetune.parity.metrics import ParityResult
from finetune.training.checkpoint_manager import CheckpointManager
from finetune.training.setup import TrainingSetup
from finetune.training.throughput import Throughput
from finetune.utils.console import Progress
from finetune.utils.device import seed_step, synchronize
from finetune.utils.errors import ParityError, RunError

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 12


class ParityStop(ParityError):
    """Its record is of a step that was not taken, and so is no part of the history yet."""

    def __init__(self, message: str, record: Metrics) -> None:
        super().__init__(message)
        self.record = record


class Diverged(RunError):
    """The loss or the gradient is no longer finite."""


class Trainer:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        prepared: TrainingSetup,
        publish: Callable[[Metrics, bool], None] = lambda *_: None,
        history: History | None = None,
        checkpoint_manager: CheckpointManager | None = None,
        after_last_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`publish` gets each step's metrics, with the key `step`, and whether they are final.

        They are not if a stop cut the step's evaluation short. It is then made up on resuming.
        `after_last_step` is called as soon as the weights are final, before they are evaluated.
        """
        self.config = config
        self.corpus = corpus
        self.runner = prepared.runner
        self.checker = prepared.checker
        self.sample_generator = prepared.sample_generator
        self.publish = publish
        self.history = history or History()
        self.checkpoint_manager = checkpoint_manager
        self.after_last_step = after_last_step
        self.sampler = Sampler(corpus.train, config.train)
        self.schedule = ParitySchedule(
            config.parity.every, self.sampler.steps, self.history.step + 1
        )
        self.throughput = Throughput(self.runner.model, self.runner.peak_flops)
        self.memory = MemoryMeter(self.runner.device)

    def train(self) -> bool:
        """From where the history ends. False if the guard stopped it before the end."""
        history, steps = self.history, self.sampler.steps
        self._announce()
        last: Metrics = history.records[-1] if history.records else {"step": 0}
        if self._lacks_evaluation(last):
            self._record(last)
            if history.step:
                self._stop_if_diverged(history.step)
        with Progress(steps, history.step, self.runner.group.is_main) as progress:
            while history.step < steps and not self._must_stop():
                step = history.step + 1
                metrics = self._check_parity(step) | self.train_step(step)
                if step == steps and math.isfinite(metrics["train/loss"]):
                    self.after_last_step()
                self._record({"step": step, **metrics}, self.memory.metrics)
                progress.advance(metrics["train/loss"], metrics["perf/tokens_per_s"])
                self._stop_if_diverged(step)
                if self.checkpoint_manager and step < steps:
                    self.checkpoint_manager.after_step(history)
        return history.step == steps and not self._lacks_evaluation(history.records[-1])

    def finished_records(self) -> list[Metrics]:
        records = self.history.records
        return records[:-1] if records and self._lacks_evaluation(records[-1]) else records

    def train_step(self, step: int) -> Metrics:
        start = time.perf_counter()
        rows = self.sampler.rows(step)
        rate = learning_rate(step, self.sampler.steps, self.config.train)
        seed_step(self.runner.device, self.config.train.seed, step, self.runner.group.rank)
        loss, grad_norm, taken = self.runner.step(rows, rate)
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
            "train/tokens": count_trained_tokens(rows),
            "train/lr": rate,
            "train/grad_norm": grad_norm,
            **self.throughput.metrics(rows, seconds),
        }

    def _announce(self) -> None:
        steps = self.sampler.steps
        log.info(
            "training: %d steps of %d rows, %.3g epochs of %d rows; %d rows held out",
            steps,
            min(self.config.train.batch_size, len(self.corpus.train)),
            steps / self.sampler.steps_per_epoch,
            len(self.corpus.train),
            len(self.corpus.eval),
        )
        if self.config.train.warmup_steps >= steps:
            log.warning("train.warmup_steps: the warm-up lasts the whole run")

    def _must_stop(self) -> bool:
        return bool(self.checkpoint_manager and self.checkpoint_manager.must_stop())

    def _lacks_evaluation(self, record: Metrics) -> bool:
        return self._lacks_loss(record) or self._lacks_answers(record["step"])

    def _lacks_loss(self, record: Metrics) -> bool:
        is_due = self._evaluates_at(record["step"])
        return is_due and bool(self.corpus.eval) and "eval/loss" not in record

    def _lacks_answers(self, step: float) -> bool:
        is_due = self._evaluates_at(step)
        return is_due and bool(self.sample_generator) and not self.history.has_answered(step)

    def _evaluates_at(self, step: float) -> bool:
        steps = self.sampler.steps
        return step == steps or step % (self.config.eval.every or steps) == 0

    def _record(self, record: Metrics, memory: Callable[[], Metrics] = dict) -> None:
        """Evaluate if that is due. A record of the last one's step takes its place."""
        step, records = int(record["step"]), self.history.records
        if self._lacks_loss(record):
            record = record | self.runner.evaluate(self.corpus.eval, self._must_stop)
            if "eval/loss" in record:
                log.info("step %d: held-out loss %.4f", step, record["eval/loss"])
        if self.sample_generator and self._lacks_answers(step):
            self.history.samples += self.sample_generator.samples(step, self._must_stop)
        if records and records[-1]["step"] == step:
            records.pop()
        records.append(record | memory())
        self.publish(records[-1], not self._lacks_evaluation(record))

    def _check_parity(self, step: int) -> Metrics:
        """On the step's first rows, and the weights that it is about to update."""
        tokens, training_s = self.config.parity.tokens, self.history.training_seconds
        group = self.runner.group  # whose clocks differ
        if not self.checker or not group.all_reduce_max(self.schedule.is_due(step, training_s)):
            return {}
        start = time.perf_counter()
        parity = self.checker.check(first_rows(self.sampler.rows(step), tokens, group.world_size))
        seconds = time.perf_counter() - start
        self.schedule.checked(step, training_s, seconds)
        self.history.parity_seconds += seconds
        if faults := parity.faults(self.config.limits):
            self._fail_parity(step, parity, " and ".join(faults))
        else:
            log.info(
                "step %d: parity holds on %d tokens, loss %+.5f, gradient cosine %.5f",
                step,
                parity.tokens,
                parity.loss_delta,
                parity.grad_cosine,
            )
        if parity.quantization_loss_delta is not None:
            log.info(
                "step %d: quantization moves the loss by %+.4f",
                step,
                parity.quantization_loss_delta,
            )
        return parity.metrics() | {"parity/seconds": seconds}

    def _fail_parity(self, step: int, parity: ParityResult, faults: str) -> None:
        message = f"step {step}: parity failed: {faults}. `finetune parity` names the culprit."
        # A reference that is not finite means diverged weights, which are not worth saving.
        if self.config.parity.on_fail == "stop" and math.isfinite(parity.reference_loss):
            raise ParityStop(message, {"step": step, **parity.metrics()})
        self.history.failed_checks += 1
        log.warning(message)

    def _stop_if_diverged(self, step: int) -> None:
        ended = step == self.sampler.steps
        last = self.history.records[-1]
        losses_finite = math.isfinite(last["train/loss"] + last.get("eval/loss", 0))
        if self.history.skips_in_a_row >= min(MAX_SKIPS_IN_A_ROW, self.sampler.steps) or (
            ended and not losses_finite
        ):
            raise Diverged(
                f"step {step}: the run has diverged, and its loss or gradient is not finite. "
                "No model was saved. Lower train.lr."
            ).shared()
