"""Decide when a run saves a checkpoint and when it stops early. All ranks decide alike."""

import math
import time
from collections.abc import Callable
from contextlib import closing

from finetune.artifacts.checkpoint.store import CheckpointStore, TrainState
from finetune.artifacts.checkpoint.tensors import ModelState
from finetune.artifacts.checkpoint.writer import CheckpointWriter
from finetune.artifacts.history import History, best_step, standings
from finetune.config.schema import CheckpointConfig
from finetune.utils.errors import RunError, Stop
from finetune.utils.signals import Signals

AUTO_INTERVAL_S = 600
AUTO_WRITES_APART = 4  # On a slow disk, `auto` waits this many times as long as a write takes.
SAVE_MARGIN = 1.5  # A time limit allows for a save that is this many times slower than estimated.


class CheckpointManager:
    def __init__(
        self,
        config: CheckpointConfig,
        max_minutes: float | None,
        model_state: ModelState,
        store: CheckpointStore,
        signals: Signals,
        current_state: Callable[[], TrainState],
    ) -> None:
        self.stop: Stop | None = None
        self._config = config
        self._deadline = signals.started + 60 * (max_minutes or math.inf)
        self._group = model_state.strategy.group
        self._signals = signals
        self._current_state = current_state
        self._writer = CheckpointWriter(store, config.keep, model_state)
        self._saved_step = current_state().history.step
        self._saved_at = self._polled_at = time.monotonic()
        self._max_poll_gap_s = 0.0
        self._has_stepped = self._has_snapshot = self._has_reserved = self._has_pruned = False
        self._requested_stop: Stop | None = None

    def request_stop(self, error: RunError) -> None:
        """Make all ranks save and stop at the next `must_stop`, for an error on this rank."""
        self._requested_stop = self._requested_stop or Stop(str(error), error.exit_status)

    def must_stop(self) -> bool:
        """Return True if any rank has met a signal, an error or the time limit."""
        if not self.stop:
            local_stop = self._poll()
            if self._group.all_reduce_max(local_stop is not None):
                self.stop = next(filter(None, self._group.all_gather(local_stop)))
        return self.stop is not None

    def after_step(self, history: History) -> None:
        """Start saving a checkpoint if one is due. The last step uses `save_and_close` instead."""
        self._has_stepped = True
        if not self._config.keep or history.skips_in_a_row:
            return
        self._prune_after_good_step(history)
        if self.must_stop():
            return
        if not self._has_reserved:
            self._writer.reserve_disk()
            self._has_reserved = True
        if (every := self._config.every) == "auto":
            interval = max(AUTO_INTERVAL_S, AUTO_WRITES_APART * self._writer.write_s)
            elapsed = self._group.all_reduce_max((time.monotonic() - self._saved_at) / interval)
            due_soon, due = elapsed >= 0.5, elapsed >= 1
        else:
            due_soon = every > 0
            due = every > 0 and history.step // every > self._saved_step // every
        if self._config.keep_best and "eval/loss" in history.records[-1]:
            best = best_step(standings(history.records), range(1, history.step + 1))
            if self._group.all_reduce_max(best == history.step):
                due_soon = due = True
        if due_soon and not self._has_snapshot:
            self._writer.allocate_snapshot()
            self._has_snapshot = True
        if due:
            self._save()

    def save_and_close(self) -> None:
        """Save the last completed step, unless it is saved already, and wait for the disk."""
        with closing(self._writer) as writer:
            writer.wait()
            history = self._current_state().history
            # This save either makes up for an earlier one that failed, or fails in the same way.
            unsaved = writer.failure or history.step > self._saved_step
            path, writer.failure = writer.store.path(history.step), None
            if self._config.keep and unsaved and not self._group.on_main(path.exists):
                self._prune_after_good_step(history)
                self._save()
                writer.wait()
            if self._config.keep and not history.skips_in_a_row and not writer.failure:
                self._prune(history)
                writer.wait()
            if writer.failure:
                raise writer.failure

    def close(self) -> None:
        self._writer.close()

    def _save(self) -> None:
        state = self._current_state()
        self._writer.save(state)
        self._saved_step, self._saved_at = state.history.step, time.monotonic()
        self._has_reserved = self._has_pruned = False

    def _prune_after_good_step(self, history: History) -> None:
        """Remove old checkpoints, once a finite step has shown that the newest one is sound."""
        if not self._has_pruned and history.step > self._saved_step and not history.skips_in_a_row:
            self._prune(history)
            self._has_pruned = True

    def _prune(self, history: History) -> None:
        ranked = standings(history.records) if self._config.keep_best else {}
        self._writer.prune(ranked, self._current_state().pinned_step)

    def _poll(self) -> Stop | None:
        """Return this rank's reason to stop, if it has one."""
        now = time.monotonic()
        self._max_poll_gap_s = max(self._max_poll_gap_s, now - self._polled_at)
        self._polled_at = now
        if self._writer.failure:
            self.request_stop(self._writer.failure)
        needed_s = self._max_poll_gap_s + SAVE_MARGIN * self._writer.estimated_save_s
        # Every start takes at least one step, or a short limit would never let the run finish.
        out_of_time = self._has_stepped and now + needed_s >= self._deadline
        time_limit = Stop("Stopped in time for train.max_minutes.", 0) if out_of_time else None
        return self._signals.stop or self._requested_stop or time_limit
