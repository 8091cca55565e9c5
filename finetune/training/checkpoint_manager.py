"""When a run saves, and when it stops early. All processes come to the same answers."""

import logging
import time
from collections.abc import Callable
from contextlib import closing

from finetune.artifacts.checkpoint.saver import CheckpointWriter
from finetune.artifacts.checkpoint.store import CheckpointStore, TrainState
from finetune.artifacts.history import History, best_step
from finetune.config import Config
from finetune.training.step import StepRunner
from finetune.utils.errors import RunError, Stop
from finetune.utils.signals import Signals

log = logging.getLogger(__name__)

AUTO_INTERVAL_S = 600
# On a slow disk, `auto` leaves this many times a write's duration between two.
AUTO_WRITES_APART = 4
SAVE_MARGIN = 1.5


class CheckpointManager:
    def __init__(
        self,
        config: Config,
        runner: StepRunner,
        store: CheckpointStore,
        signals: Signals,
        state: Callable[[], TrainState],
    ) -> None:
        """`state` gives the run's present one."""
        self.stop: Stop | None = None
        self._config = config.checkpoint
        self._deadline = signals.started + 60 * (config.train.max_minutes or float("inf"))
        self._group = runner.group
        self._signals = signals
        self._state = state
        self._saver = CheckpointWriter(store, self._config.keep, runner.state)
        self._saved_step = state().history.step
        self._saved_at = self._asked_at = time.monotonic()
        self._longest_wait_s = 0.0
        self._has_stepped = self._has_snapshot = self._has_reserve = self._is_tidy = False
        self._trouble: Stop | None = None

    def report(self, trouble: RunError) -> None:
        """Something went wrong in this process, but the run can still be saved."""
        self._trouble = self._trouble or Stop(str(trouble), trouble.exit_status)

    def must_stop(self) -> bool:
        if not self.stop:
            own = self._own_reason()
            if self._group.all_reduce_max(own is not None):
                self.stop = next(filter(None, self._group.all_gather(own)))
        return self.stop is not None

    def after_step(self, history: History) -> None:
        """After each step, but for the last."""
        self._has_stepped = True
        if not self._config.keep or history.skips_in_a_row:
            return
        self._tidy(history)
        if self.must_stop():
            return
        if not self._has_reserve:
            self._saver.reserve()
            self._has_reserve = True
        every = self._config.every
        if every == "auto":
            interval = max(AUTO_INTERVAL_S, AUTO_WRITES_APART * self._saver.write_s)
            elapsed = self._group.all_reduce_max((time.monotonic() - self._saved_at) / interval)
            near, due = elapsed >= 0.5, elapsed >= 1
        else:
            near, due = every > 0, every > 0 and history.step // every > self._saved_step // every
        if self._config.keep_best and "eval/loss" in history.records[-1]:
            best = best_step(history.eval_losses(), range(1, history.step + 1))
            if self._group.all_reduce_max(best == history.step):
                near = due = True
        if near and not self._has_snapshot:
            self._saver.allocate_snapshot()
            self._has_snapshot = True
        if due:
            self._save()

    def save_and_close(self) -> None:
        """Between steps. If this returns, the disk has all that the run has done."""
        with closing(self._saver) as saver:
            saver.wait()
            state = self._state()
            # An earlier failure is mended by this save, or repeated by it.
            unsaved = saver.failure or state.history.step > self._saved_step
            path, saver.failure = saver.store.path(state.history.step), None
            if self._config.keep and unsaved and not self._group.on_main(path.exists):
                self._tidy(state.history)
                self._save()
                saver.wait()
            if self._config.keep and not state.history.skips_in_a_row and not saver.failure:
                self._prune(state.history)
                saver.wait()
            if saver.failure:
                raise saver.failure

    def close(self) -> None:
        """A write that has begun is finished."""
        self._saver.close()

    def _save(self) -> None:
        state = self._state()
        self._saver.save(state)
        self._saved_step, self._saved_at = state.history.step, time.monotonic()
        self._has_reserve = self._is_tidy = False

    def _tidy(self, history: History) -> None:
        """Older checkpoints go once a step from the newest has shown that it is a good one."""
        if not self._is_tidy and history.step > self._saved_step and not history.skips_in_a_row:
            self._prune(history)
            self._is_tidy = True

    def _prune(self, history: History) -> None:
        losses = history.eval_losses() if self._config.keep_best else {}
        self._saver.prune(losses, self._state().pinned_step)

    def _own_reason(self) -> Stop | None:
        now = time.monotonic()
        self._longest_wait_s = max(self._longest_wait_s, now - self._asked_at)
        self._asked_at = now
        if self._saver.failure:
            self.report(self._saver.failure)
        needed_s = self._longest_wait_s + SAVE_MARGIN * self._saver.seconds_to_save
        # Each start takes a step at least, or a short limit would never let the run end.
        late = self._has_stepped and now + needed_s >= self._deadline
        in_time = Stop("Stopped in time for train.max_minutes.", 0) if late else None
        return self._signals.stop or self._trouble or in_time
