"""Find the examples that `finetune eval` scores, and tokenize them as training did.

Nothing here loads weights. Text is tokenized with the tokenizer and the chat template that were
saved with the model, so neither the base model's nor a template file has to be where it was.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from xxhash import xxh3_128_hexdigest

from finetune.artifacts.checkpoint.store import COMPANIONS, Checkpoint
from finetune.artifacts.export.companions import TOKENIZER_CONFIG
from finetune.artifacts.export.load import named_base, rewording_base_errors
from finetune.artifacts.export.provenance import Provenance, public_name, read_provenance
from finetune.artifacts.run_record import read_record, stored_config
from finetune.config import Config, apply_overrides, with_values
from finetune.config.schema import Source, dotted_keys, dotted_values
from finetune.data.examples import Examples
from finetune.data.io.sources import is_hub_name
from finetune.data.load import LoadedData, load_data
from finetune.data.packing.corpus import Corpus, build_corpus, count_overlap
from finetune.data.pins import Pins
from finetune.data.suggest import detected_formats, suggest_objective
from finetune.models.load import load_hf_config, load_tokenizer, max_positions
from finetune.training.as_begun import StoredRun
from finetune.training.format_1 import is_format_1
from finetune.training.identity import pins_of
from finetune.training.stored import find_stored, load_base_config, path_of, require_base
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

MAX_LENGTH = 2**24  # the most that `data.max_length` takes


class EvalData(NamedTuple):
    examples: Examples
    data: LoadedData
    tokenizer: PreTrainedTokenizerBase
    names: list[str]  # of the sources
    trained: Examples | None  # the run's training examples, if they can be had


class ModelFiles:
    """What a run, a checkpoint, a model or an adapter says of its training, without its weights."""

    def __init__(self, source: Path, moved_base: str | None) -> None:
        self._stored, self._moved_base = find_stored(source), moved_base
        self.path = path_of(self._stored)
        self.run: StoredRun | None = None  # None for a model that lies in no run's folder
        self.provenance: Provenance | None = None
        if isinstance(stored := self._stored, Checkpoint):
            state, self._folder = stored.state, self.path.parent.parent
            self.run = StoredRun(stored_config(state.config, self._folder), state.identity)
            self.provenance = Provenance.model_validate(state.origin) if state.origin else None
        else:
            self.provenance, self._folder = read_provenance(stored), stored.resolve().parent
            is_result = self.provenance and stored.resolve().name.partition("-step-")[0] == "model"
            if is_result and (record := read_record(self._folder)):
                self.run = StoredRun(record.config, record.identity)
        # A checkpoint of format 1 has no tokenizer. The run's config makes it from the base's.
        self._needs_config = isinstance(stored, Checkpoint) and stored.version == 1

    def base_config(self) -> PreTrainedConfig:
        """Return the base model's config, or say why the base model cannot be loaded."""
        return load_base_config(self._stored, self._moved_base)

    def held_out(self, overrides: Sequence[str]) -> EvalData:
        """Return the examples of the run's held-out loss. `overrides` may say where data is now."""
        if not self.run:
            raise InputError(
                f"{self.path} is in no run's folder, so its held-out examples are not known. Pass "
                "--data FILE, or give the run's folder."
            )
        config = _relocated(self._as_stored(self.run.config), overrides)
        if config.data.eval:
            data, tokenizer = self._reload(config, eval_only=True)
            assert data.eval is not None
            names = [source.path for source in config.data.eval]
            return EvalData(data.eval, data, tokenizer, names, self._trained(config))
        if config.data.eval_fraction:
            data, tokenizer = self._reload(config, eval_only=False)
            if (corpus := _split(data, config)).eval:
                names = [source.path for source in config.data.train]
                return EvalData(corpus.eval.examples, data, tokenizer, names, corpus.train.examples)
        raise InputError(f"the run in {self._folder} held no examples out. Pass --data FILE.")

    def other_data(self, source: str, overrides: Sequence[str]) -> EvalData:
        """Return the examples of `--data`, each conversation with its last answer alone."""
        tokenizer, config = self._tokenizer(), self._config_for(source, overrides)
        objective = suggest_objective(config.data, "data.eval")
        is_chat = self.provenance.prompt_format == "chat" if self.provenance else None
        if is_chat is None and not self.run:
            is_chat = bool(tokenizer.chat_template)
        if is_chat and config.data.format == "auto":
            formats = detected_formats(config.data, "data.eval", objective)
            if "completion" in formats:
                log.info("--data: prompts go into the chat template (or data.format=completion)")
                config = with_values(config, {"data.format": "chat"})
        date = self._pins.template_date
        try:
            data = load_data(
                config.data, tokenizer, Pins(template_date=date), False, objective, True
            )
        except InputError as error:
            raise InputError(str(error).replace("data.eval: ", "--data: ", 1)) from None
        if data.new_tokens and not self._needs_config:
            names = join_names(tokenizer.convert_ids_to_tokens(data.new_tokens))
            raise InputError(f"data.chat_template: the model lacks its tokens {names}. Unset it.")
        if is_chat is False and data.prompt_format == "chat":
            log.warning("--data: these are chats, and the model was trained on bare text")
        assert data.eval is not None
        trained = self._trained(self._as_stored(self.run.config)) if self.run else None
        if trained is None:
            self._warn_if_named_as_trained(data)
        return EvalData(data.eval, data, tokenizer, [source], trained)

    @property
    def _pins(self) -> Pins:
        if self.run:
            return pins_of(self.run.identity, self._folder)
        return Pins(template_date=self.provenance.template_date if self.provenance else None)

    @property
    def _is_whole_model(self) -> bool:
        return isinstance(self._stored, Path) and not named_base(self.path)

    def _tokenizer(self, repair: bool = True) -> PreTrainedTokenizerBase:
        folder = self.path / COMPANIONS if isinstance(self._stored, Checkpoint) else self.path
        if self._is_whole_model or (folder / TOKENIZER_CONFIG).exists():
            return load_tokenizer(str(folder), repair=repair)
        name, revision = require_base(self._stored, moved := self._moved_base)
        with rewording_base_errors(name, moved):
            return load_tokenizer(moved or name, None if moved else revision, repair=repair)

    def _as_stored(self, config: Config) -> Config:
        """Unset the keys whose effect is in the stored tokenizer already."""
        unset = {
            "data.chat_template": "auto",
            "data.template_kwargs": {},
            "data.special_tokens": [],
        }
        return config if self._needs_config else with_values(config, unset)

    def _config_for(self, source: str, overrides: Sequence[str]) -> Config:
        """Return a config whose `data.eval` is `source`, which is read as the run's data was."""
        values: dict[str, Any] = {"model.name": str(self.path)}
        if self.run:
            data = (config := self._as_stored(self.run.config)).data
            values |= {k: v for k, v in dotted_values(config).items() if k.startswith("data.")}
            first, *others = data.eval or data.train
            is_uniform = all((s.format, s.columns) == (first.format, first.columns) for s in others)
            if is_uniform and (first.format or first.columns):
                values["data.format"] = first.format or "auto"
                for key in filter(lambda key: key.startswith("data.columns."), dotted_keys()):
                    values[key] = getattr(first.columns, key.rpartition(".")[2], None)
            same = (s for s in (*data.train, *(data.eval or ())) if s.path == source)
            subsets = [s.subset or data.subset for s in same if is_hub_name(source)]
            values["data.subset"] = next(iter(subsets), None)
        elif self.provenance:
            values["data.reasoning"] = self.provenance.settings.get("data.reasoning", "auto")
        architecture = (
            load_hf_config(str(self.path)) if self._is_whole_model else self.base_config()
        )
        positions = min(max_positions(architecture) or MAX_LENGTH, MAX_LENGTH)
        values |= {"data.train": source, "data.eval": source, "data.train_on": "last_answer"}
        values |= {"data.split": None, "data.eval_split": None}
        values |= {"data.max_length": positions, "data.overlong": "auto"}
        if not source:
            raise InputError("--data: it is empty. Give a file, a folder or a Hub data set.")
        config = apply_overrides(values, overrides)
        if config.data.max_length > positions:
            raise InputError(
                f"data.max_length: the model has only {positions:,} positions. Unset it."
            )
        return with_values(config, {"data.eval_split": config.data.eval_split or config.data.split})

    def _reload(
        self, config: Config, eval_only: bool
    ) -> tuple[LoadedData, PreTrainedTokenizerBase]:
        """Load the run's data again, and refuse it unless every source gives the run's tokens."""
        assert self.run
        identity, key = self.run.identity, "data.eval" if eval_only else "data.train"
        fix = f"Pass {key}=PATH to say where the run's data is now, or --data FILE for other data."
        tokenizer = self._tokenizer(repair=not (legacy := is_format_1(identity)))
        try:
            objective = config.train.objective
            data = load_data(config.data, tokenizer, self._pins, legacy, objective, eval_only)
        except InputError as error:
            raise InputError(f"the run's data cannot be read: {error}\n{fix}") from None
        recorded = identity["sources"][len(config.data.train) if eval_only else 0 :]
        stores: Sequence[Any] = (data.eval or data.train).stores
        for source, store, before in zip(data.sources, stores, recorded, strict=False):
            if xxh3_128_hexdigest(store) == before["tokens"]:
                continue
            if legacy and data.pins.template_date and source["examples"] == before["examples"]:
                log.warning(
                    "%s: the chat template saw a date that the run did not store, so a change to "
                    "the data cannot be ruled out",
                    source["path"],
                )
                continue
            raise InputError(
                f"{source['path']} has changed since the run: it gives other tokens, in "
                f"{source['examples']:,} examples ({before['examples']:,} before). {fix}"
            )
        return data, tokenizer

    def _trained(self, config: Config) -> Examples | None:
        """Return the run's training examples, or None if its data has moved or changed."""
        log.info("reading the run's training data, to find examples that were trained on")
        if config.data.eval:  # Only its presence decides what was trained on.
            config = with_values(config, {"data.eval": None, "data.eval_split": None})
            config = with_values(config, {"data.eval_fraction": 0})
        try:
            with _quiet():
                return _split(self._reload(config, eval_only=False)[0], config).train.examples
        except InputError:
            log.info("that data has moved or changed, so such examples cannot be found")
            return None

    def _warn_if_named_as_trained(self, data: LoadedData) -> None:
        [source] = data.sources
        name = public_name(source["path"])
        for used in self.provenance.data if self.provenance else ():
            if (used.name, used.examples, used.held_out) == (name, source["examples"], False):
                log.warning(
                    "--data: the model was trained on a source of this name and size, %s. If that "
                    "is this one, the score looks better than it is",
                    name,
                )


def count_trained_on(found: EvalData, scored: set[tuple[int, int]]) -> int | None:
    """Count the scored examples, each a source and a start, that are training examples too."""
    if found.trained is None:
        return None
    places = found.examples.places[["source", "start"]].tolist()
    chosen = [index for index, place in enumerate(places) if place in scored]
    return count_overlap(found.trained, found.examples.take(np.array(chosen)))


def _relocated(config: Config, overrides: Sequence[str]) -> Config:
    """Give the run's sources the paths in `overrides`. They keep their other settings."""
    given = apply_overrides({"model.name": "unused", "data.train": "unused"}, overrides).data
    for key in {override.partition("=")[0] for override in overrides}:
        name = key.removeprefix("data.")
        old: list[Source] = getattr(config.data, name) or []
        new: list[Source] = getattr(given, name) or []
        if len(old) != len(new):
            raise InputError(
                f"{key}: the run had {len(old)} such sources, and this names {len(new)}. Give the "
                "new place of each, or pass --data FILE for other data."
            )
        moved = [a.model_copy(update={"path": b.path}) for a, b in zip(old, new, strict=True)]
        config = with_values(config, {key: moved or None})
    return config


def _split(data: LoadedData, config: Config) -> Corpus:
    """Hold out and sample as the run did. Packing takes time, and changes neither."""
    with _quiet():
        return build_corpus(data.train, data.eval, with_values(config, {"data.packing": False}))


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide what the data pipeline logs of the training set, which the run has reported."""
    logger = logging.getLogger("finetune.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
