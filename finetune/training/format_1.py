"""Resume and open runs with checkpoint format 1, which stored no tokenizer and no pins.

This version also tokenizes some data differently from the version that wrote them.
"""

import logging
from pathlib import Path
from typing import NamedTuple

from finetune.artifacts.checkpoint.store import MANIFEST, Checkpoint
from finetune.artifacts.export.load import rewording_base_errors
from finetune.artifacts.export.provenance import read_provenance
from finetune.config import Config, with_values
from finetune.data.load import LoadedData, load_data
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.data.packing.sampler import Sampler
from finetune.models.load import load_hf_config, load_tokenizer
from finetune.training.identity import Identity, pins_of
from finetune.training.inputs import Inputs, can_pack, load_inputs
from finetune.utils.errors import InputError
from finetune.utils.files import read_text

log = logging.getLogger(__name__)

# Format 1 lacks these keys. With these values they do nothing.
_LATER_KEYS: dict[str, object] = {
    "data.template_kwargs": {},
    "data.reasoning": "auto",
    "data.columns.reasoning": None,
}


class Correction(NamedTuple):
    explanation: str
    earlier_steps: int  # the run's length with the old tokens


class LegacyRows(NamedTuple):
    data: LoadedData
    corpus: Corpus
    steps: int


def is_format_1(identity: Identity) -> bool:
    return "pins" not in identity


def legacy_rows(inputs: Inputs) -> LegacyRows | None:
    """Build the rows as format 1's version did, or return None if it would have refused them."""
    config = with_values(inputs.config, _LATER_KEYS)
    try:
        tokenizer = load_tokenizer(config.model.name, repair=False)
        data = load_data(config.data, tokenizer, inputs.data.pins, True, config.train.objective)
        config = with_values(config, {"data.packing": can_pack(config, inputs.architecture)})
        corpus = build_corpus(data.train, data.eval, config)
        return LegacyRows(data, corpus, Sampler(corpus.train, config.train).steps)
    except InputError:
        return None


def find_correction(inputs: Inputs, old: Identity) -> Correction | None:
    """Explain why a run's tokens differ from this version's, unless the user changed its data."""
    if not is_format_1(old) or old["rows"] == inputs.corpus.digest:
        return None
    log.info("resume: the tokens differ, so they are built again as the run's version built them")
    if not (earlier := legacy_rows(inputs)):
        return None
    data, corpus, steps = earlier
    if corpus.digest != old["rows"]:
        explanation = "its chat template saw a date that the run did not store"
        return Correction(explanation, steps) if _may_differ_by_date(data, old) else None
    before, now = data.train.count_trained_tokens(), inputs.data.train.count_trained_tokens()
    return Correction(
        f"this version corrects how its data becomes tokens, and gives {len(inputs.data.train):,} "
        f"examples with {now:,} trained tokens where the run had {len(data.train):,} with "
        f"{before:,} (`finetune data` shows them)",
        steps,
    )


def reload_inputs(checkpoint: Checkpoint, config: Config, base_model: str | None) -> Inputs:
    """Recover a checkpoint's tokenizer from the run's data and template, if they are unchanged."""
    name, identity = base_model or config.model.name, checkpoint.state.identity
    with rewording_base_errors(config.model.name, base_model):
        load_hf_config(name)
    try:
        settings = with_values(config, {"train.precision": "fp32", "model.name": name})
        inputs = load_inputs(
            settings, pins_of(identity, checkpoint.path.parent.parent), legacy=True
        )
    except InputError as error:
        raise InputError(
            f"{checkpoint.path} is of format 1, which needs the run's data and chat template where "
            f"they were.\n{error}"
        ) from None
    if inputs.corpus.digest != identity["rows"]:  # That version left more models unpacked.
        unpacked = with_values(settings, {"data.packing": False})
        corpus = build_corpus(inputs.data.train, inputs.data.eval, unpacked)
        inputs = inputs._replace(corpus=corpus) if corpus.digest == identity["rows"] else inputs
    if inputs.corpus.digest != identity["rows"]:
        if not _may_differ_by_date(inputs.data, identity):
            raise _changed_error(checkpoint, "the data, the chat template or the tokenizer")
        log.warning(
            "%s: its chat template saw a date that the run did not store, so a change to the "
            "template or the data cannot be ruled out",
            checkpoint.path,
        )
    _require_same_template(checkpoint, Path(config.data.chat_template))
    return inputs


def _may_differ_by_date(data: LoadedData, old: Identity) -> bool:
    """Return True if the template prints the date, and no source's example count has changed."""
    counts = [[source["examples"] for source in each] for each in (data.sources, old["sources"])]
    return data.pins.template_date is not None and counts[0] == counts[1]


def _require_same_template(checkpoint: Checkpoint, template: Path) -> None:
    """Refuse an edit to the template file that changes no training token, but may change a prompt.

    Only a model that the same run saved has the earlier text to compare it with.
    """
    if not (template.is_absolute() and template.is_file()):
        return
    run = checkpoint.path.parent.parent
    saved = [
        read_text(path)
        for folder in (run / "model", *run.glob("model-step-*"))
        if (path := folder / "chat_template.jinja").is_file()
        if (provenance := read_provenance(folder)) and provenance.version == 1
    ]
    if saved and read_text(template) not in saved:
        raise _changed_error(checkpoint, f"the chat template in {template}")
    if not saved and template.stat().st_mtime > (checkpoint.path / MANIFEST).stat().st_mtime:
        log.warning(
            "%s is newer than the checkpoint. It gives the same training tokens, but a checkpoint "
            "of format 1 cannot tell whether the rest of it has changed",
            template,
        )


def _changed_error(checkpoint: Checkpoint, what: str) -> InputError:
    return InputError(
        f"{checkpoint.path}: {what} has changed since the run. A checkpoint of format 1 takes its "
        "template and end tokens from there, so put back what the run was trained on."
    )
