"""The training loop."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from accelerate.utils import set_seed

from finetune.batch import count_tokens, count_trained, first_rows
from finetune.config import Config
from finetune.data.corpus import Corpus
from finetune.data.sample import Sampler
from finetune.device import synchronize
from finetune.errors import ParityError, RunError
from finetune.memory.allocator import MemoryMeter
from finetune.optim import learning_rate
from finetune.parity.figures import Parity
from finetune.parity.schedule import Schedule
from finetune.prepare import Prepared
from finetune.progress import Progress
from finetune.throughput import Throughput

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 12

Metrics = dict[str, float]


@dataclass
class History:
    """What a run has done so far."""

    records: list[Metrics] = field(default_factory=list)
    tokens: int = 0
    training_seconds: float = 0.0
    parity_seconds: float = 0.0
    skipped_steps: int = 0
    failed_checks: int = 0


class Trainer:
    def __init__(
        self, config: Config, corpus: Corpus, prepared: Prepared, publish: Callable[[Metrics], None]
    ) -> None:
        """`publish` gets each step's metrics, once, with the key `step`."""
        self.config = config
        self.corpus = corpus
        self.engine = prepared.engine
        self.checker = prepared.checker
        self.publish = publish
        self.sampler = Sampler(corpus.train, config.train)
        self.schedule = Schedule(config.parity.every, self.sampler.steps)
        self.throughput = Throughput(self.engine)
        self.memory = MemoryMeter(self.engine.device)
        self.history = History()
        self._skips_in_a_row = 0

    def train(self) -> None:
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
        set_seed(self.config.train.seed)
        if self.corpus.eval:
            self._record(0, self._evaluate(0))
        with Progress(steps) as progress:
            for step in range(1, steps + 1):
                metrics = self._check_parity(step) | self.train_step(step)
                if self._eval_is_due(step):
                    metrics |= self._evaluate(step)
                self._record(step, metrics | self.memory.metrics(step))
                progress.advance(metrics["train/loss"], metrics["perf/tokens_per_s"])
                self._stop_if_diverged(step)

    def train_step(self, step: int) -> Metrics:
        start = time.perf_counter()
        rows = self.sampler.rows(step)
        rate = learning_rate(step, self.sampler.steps, self.config.train)
        loss, grad_norm, taken = self.engine.step(rows, rate)
        synchronize(self.engine.device)
        seconds = time.perf_counter() - start

        self.history.tokens += count_tokens(rows)
        self.history.training_seconds += seconds
        self._skips_in_a_row = 0 if taken else self._skips_in_a_row + 1
        if not taken:
            self.history.skipped_steps += 1
            log.warning("step %d skipped: its loss or gradient is not finite", step)
        return {
            "train/loss": loss,
            "train/tokens": count_trained(rows),
            "train/lr": rate,
            "train/grad_norm": grad_norm,
            **self.throughput.metrics(rows, seconds),
        }

    def _eval_is_due(self, step: int) -> bool:
        every = self.config.eval.every or self.sampler.steps
        return bool(self.corpus.eval) and (step == self.sampler.steps or step % every == 0)

    def _record(self, step: int, metrics: Metrics) -> None:
        self.history.records.append({"step": step, **metrics})
        self.publish(self.history.records[-1])

    def _evaluate(self, step: int) -> Metrics:
        metrics = self.engine.evaluate(self.corpus.eval)
        log.info("step %d: held-out loss %.4f", step, metrics["eval/loss"])
        return metrics

    def _check_parity(self, step: int) -> Metrics:
        """On the step's first rows, and the weights that it is about to update."""
        limits, training_s = self.config.parity, self.history.training_seconds
        if not self.checker or not self.schedule.is_due(step, training_s):
            return {}
        start = time.perf_counter()
        parity = self.checker.check(first_rows(self.sampler.rows(step), limits.tokens))
        seconds = time.perf_counter() - start
        self.schedule.checked(step, training_s, seconds)
        self.history.parity_seconds += seconds
        if faults := parity.faults(limits):
            self._fail_parity(step, parity, " and ".join(faults))
        else:
            log.info(
                "step %d: parity holds on %d tokens, loss %+.5f, gradient cosine %.5f",
                step,
                parity.tokens,
                parity.loss_delta,
                parity.grad_cosine,
            )
        return parity.metrics() | {"parity/seconds": seconds}

    def _fail_parity(self, step: int, parity: Parity, faults: str) -> None:
        self.history.failed_checks += 1
        message = f"step {step}: parity failed: {faults}. `finetune parity` names the culprit."
        # A reference that is not finite means diverged weights, which are not worth saving.
        if self.config.parity.on_fail == "stop" and math.isfinite(parity.reference_loss):
            self._record(step, parity.metrics())
            raise ParityError(message)
        log.warning(message)

    def _stop_if_diverged(self, step: int) -> None:
        ended = step == self.sampler.steps
        last = self.history.records[-1]
        losses_finite = math.isfinite(last["train/loss"] + last.get("eval/loss", 0))
        if self._skips_in_a_row >= min(MOST_SKIPS_IN_A_ROW, self.sampler.steps) or (
            ended and not losses_finite
        ):
            raise RunError(
                f"step {step}: the run has diverged, and its loss or gradient is not finite. "
                "No model was saved. Lower train.lr."
            )
