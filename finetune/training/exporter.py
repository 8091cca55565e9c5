"""Save a run's model, so that nothing after the last step can lose it."""

import logging
from contextlib import suppress
from pathlib import Path

from finetune.artifacts.checkpoint.space import DiskReservation, extra_bytes
from finetune.artifacts.export.provenance import Provenance, read_provenance
from finetune.artifacts.export.save import (
    TrainedModel,
    dry_run_save,
    save_trained_model,
    write_provenance_and_card,
)
from finetune.artifacts.history import History
from finetune.artifacts.run_folder import RunFolder
from finetune.models.lora import saved_weights
from finetune.training.step import StepRunner
from finetune.utils import durable
from finetune.utils.errors import RunError, first_line

log = logging.getLogger(__name__)


class Exporter:
    """Writes `model/` right after the last step, and adds the last evaluation to it afterwards.

    All processes call its methods together, as sharded weights have to be gathered.
    """

    def __init__(self, runner: StepRunner, result: TrainedModel, folder: RunFolder) -> None:
        assert result.provenance
        self.is_saved = False
        self._provenance: Provenance = result.provenance
        self._runner, self._group = runner, runner.group
        self._result, self._folder = result, folder
        self._files = dict(folder.checkpoints.companions)
        self._reserve: DiskReservation | None = None

    def dry_run(self) -> None:
        """Try the save before step 1: an adapter in full, and a whole model without its tensors."""
        is_adapter = self._provenance.kind == "adapter"
        weights = saved_weights(self._result.model) if is_adapter else {}
        state = self._runner.strategy.gather_state_dict(weights)
        self._group.on_main(lambda: dry_run_save(self._result, state, self._files))

    def reserve(self) -> None:
        """Hold the model's disk space, for a run that has no checkpoint to fall back on."""
        size = sum(
            weight.numel() * weight.element_size() for weight in self._runner.weights.values()
        )
        size += extra_bytes(self._folder.checkpoints)
        if self._group.is_main:
            self._reserve = DiskReservation(self._folder.path, size)
            with suppress(OSError):  # there may be room again by the end
                self._reserve.hold()

    def save_early(self, history: History) -> None:
        """Save before the last evaluation and checkpoint. After a failure, `finish` tries again."""
        try:
            self._save(history, rescue=None)
        except RunError as error:
            log.warning("the model is not saved yet: %s", error)

    def finish(self, history: History) -> None:
        """Make sure that `model/` exists, and that it is labelled with all of `history`."""
        if self.is_saved or self._group.on_main(lambda: self._folder.holds_model_of(history)):
            self.is_saved = True
            self._group.on_main(lambda: self._relabel(history, self._folder.model))
        else:
            self._save(history, rescue=self._folder.path / "model-incomplete")

    def discard(self) -> None:
        """Remove the model that `save_early` wrote, as its evaluation showed that it diverged."""
        if self.is_saved:
            self._group.on_main(lambda: durable.remove_folder(self._folder.model))
            self.is_saved = False

    def close(self) -> None:
        if self._reserve:
            self._reserve.release()

    def _save(self, history: History, rescue: Path | None) -> None:
        log.info("step %d: saving the model", history.step)
        self.close()
        state = self._runner.strategy.gather_state_dict(saved_weights(self._result.model))
        result, folder = (
            self._result._replace(provenance=self._provenance.at(history)),
            self._folder,
        )

        def write() -> None:
            try:
                folder.set_model_aside()  # one that was exported to there while the run went on
                save_trained_model(result, folder.model, state, self._files, rescue)
            except RunError:
                raise
            except Exception as error:  # the other processes hear only of a RunError
                raise RunError(f"cannot write {folder.model} ({first_line(error)}).") from None

        self._group.on_main(write)
        self.is_saved = True

    def _relabel(self, history: History, folder: Path) -> None:
        try:
            if saved := read_provenance(folder):
                write_provenance_and_card(saved.at(history), folder)
        except RunError as error:
            log.warning("the model's card lacks the last evaluation: %s", error)
