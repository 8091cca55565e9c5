"""Save a run's model, so that no failure after the last step can lose it."""

import logging
from contextlib import suppress
from pathlib import Path

from finetune.artifacts.checkpoint.space import DiskReservation, extra_bytes
from finetune.artifacts.export import save
from finetune.artifacts.export.provenance import read_provenance
from finetune.artifacts.history import History
from finetune.artifacts.run_folder import RunFolder
from finetune.models.lora import saved_weights
from finetune.models.multimodal import non_text_weights
from finetune.training.step import StepRunner
from finetune.utils import durable
from finetune.utils.errors import RunError, first_line

log = logging.getLogger(__name__)


class Exporter:
    """Writes `model/` right after the last step, and adds the last evaluation to it afterwards.

    All ranks must call its methods together, as sharded weights have to be gathered.
    """

    def __init__(
        self, runner: StepRunner, trained: save.TrainedModel, folder: RunFolder, history: History
    ) -> None:
        assert trained.provenance
        self.is_saved = False
        self._strategy, self._group = runner.strategy, runner.group
        self._trained, self._provenance = trained, trained.provenance
        self._folder, self._history = folder, history
        self._companions = dict(folder.checkpoints.companions)
        towers = () if self._provenance.kind == "adapter" else non_text_weights(trained.model)
        size = sum(w.numel() * w.itemsize for w in (*runner.weights.values(), *towers))
        self._reservation = DiskReservation(folder.path, size + extra_bytes(folder.checkpoints))

    def dry_run(self) -> None:
        """Try the save before step 1: an adapter in full, and a whole model without its tensors."""
        weights = saved_weights(self._trained.model) if self._provenance.kind == "adapter" else {}
        state_dict = self._strategy.gather_state_dict(weights)
        self._group.on_main(lambda: save.dry_run_save(self._trained, state_dict, self._companions))

    def reserve_disk(self) -> None:
        """Hold the model's disk space, for a run that has no checkpoint to fall back on."""
        if self._group.is_main:
            with suppress(OSError):  # The disk may have space again by the end.
                self._reservation.hold()

    def save_early(self) -> None:
        """Save before the last evaluation and checkpoint. After a failure, `finish` tries again."""
        try:
            self._save(rescue=None)
        except RunError as error:
            log.warning("the model is not saved yet: %s", error)

    def finish(self) -> None:
        """Make sure that `model/` exists, and that its card and provenance are up to date."""
        if self.is_saved or self._group.on_main(lambda: self._folder.holds_model_of(self._history)):
            self.is_saved = True
            self._group.on_main(self._update_card)
        else:
            self._save(rescue=self._folder.path / "model-incomplete")

    def discard(self) -> None:
        """Remove the model that `save_early` wrote, after its evaluation showed divergence."""
        if self.is_saved:
            self._group.on_main(lambda: durable.remove_folder(self._folder.model))
            self.is_saved = False

    def close(self) -> None:
        self._reservation.release()

    def _save(self, rescue: Path | None) -> None:
        log.info("step %d: saving the model", self._history.step)
        self._reservation.release()
        state_dict = self._strategy.gather_state_dict(saved_weights(self._trained.model))
        trained = self._trained._replace(provenance=self._provenance.at(self._history))
        path = self._folder.model

        def write() -> None:
            try:
                self._folder.set_model_aside()  # A user may have exported one there meanwhile.
                save.save_trained_model(trained, path, state_dict, self._companions, rescue)
            except RunError:
                raise
            except Exception as error:  # Only a RunError reaches the other ranks.
                raise RunError(f"cannot write {path} ({first_line(error)}).") from None

        self._group.on_main(write)
        self.is_saved = True

    def _update_card(self) -> None:
        try:
            if saved := read_provenance(self._folder.model):
                save.write_provenance_and_card(saved.at(self._history), self._folder.model)
        except RunError as error:
            log.warning("the model's card lacks the last evaluation: %s", error)
