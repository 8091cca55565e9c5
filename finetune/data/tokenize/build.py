"""One source's tokens: from the cache, or read and tokenized into it."""

import datetime
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import DataConfig
from finetune.data.chat.render import TemplateSource
from finetune.data.chat.template import ChatTemplate
from finetune.data.check import MAX_RECORDS, Specimen, choose_specimens
from finetune.data.examples import from_signed
from finetune.data.findings import Finding, Findings
from finetune.data.io.files import File, unreadable
from finetune.data.io.layouts import Detector
from finetune.data.tokenize.cache import (
    CacheWriter,
    TokenizedSource,
    locked,
    read_cache,
    write_cache,
)
from finetune.data.tokenize.chunks import ChunkReader
from finetune.data.tokenize.encode import ChunkEncoder, Kind
from finetune.data.tokenize.workers import map_in_order
from finetune.data.tokenizer import leading_ids
from finetune.utils import files
from finetune.utils.console import byte_bar
from finetune.utils.errors import InputError, RunError
from finetune.utils.files import cache_folder

log = logging.getLogger(__name__)

MAX_BROKEN_LISTED = 5


class TokenCache:
    template_class: type[ChatTemplate] = ChatTemplate
    encoder_class: type[ChunkEncoder] = ChunkEncoder

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: TemplateSource,
        config: DataConfig,
        date: datetime.date,
    ) -> None:
        """`date` is the day that the template sees, if it asks for one."""
        self.tokenizer, self.config = tokenizer, config
        self.template = self.template_class(tokenizer, template, date)
        self.date = date if self.template.renderer.reads("strftime_now") else None
        # The cache comes before data.max_length and data.overlong, and so serves them all.
        settings = [config.encoding, config.on_error, config.train_on == "last_answer"]
        settings += [config.reasoning, str(self.date)]
        rules = [self.encoder_class.__name__, _source_code()]
        self._key = _digest([_describe_tokenizer(tokenizer), template, settings, rules])

    def load(self, files: Sequence[File], detector: Detector) -> tuple[TokenizedSource, bool]:
        """The tokens, and whether they were in the cache."""
        stamps, hashes = _file_stamps(files), _file_hashes(files)
        contents = [(hashes[file.path], file.member, file.kind) for file in files]
        key = _digest([self._key, contents, detector.format, detector.columns.model_dump()])
        path = cache_folder() / "tokens" / f"{key[:40]}.tokens"
        if cached := read_cache(path):
            return cached, True
        with locked(path):
            if cached := read_cache(path):
                return cached, True
            if path.exists():
                log.warning("%s is damaged or cut short, and is built again", path)
            with write_cache(path) as writer:
                self._build(files, detector, writer)
                for changed, stamp in _file_stamps(files).items():
                    if stamp != stamps[changed]:
                        raise InputError(f"{changed}: it changed while it was read. Start again.")
        if not (cached := read_cache(path)):
            raise RunError(f"{path}: it does not read back as it was written. Check the disk.")
        return cached, False

    def _build(self, files: Sequence[File], detector: Detector, writer: CacheWriter) -> None:
        encoder = self.encoder_class(self.tokenizer, self.template, detector, self.config)
        chunks = ChunkReader(files, detector, self.config, encoder.piece_encoder)
        counts: Counter[str] = Counter()
        broken: list[tuple[int, int, str]] = []
        findings, labels, specimens = Findings(), Findings(), list[Specimen]()
        sequences, highest, written = [], 0, 0
        with (
            closing(map_in_order(encoder, chunks)) as results,
            byte_bar("tokenize", sum(file.size for file in files)) as bar,
        ):
            for result in results:
                if result.broken and self.config.on_error == "stop":
                    file, line, fault = result.broken[0]
                    raise InputError(
                        f"{files[file].name}:{line}: {fault}\n"
                        "data.on_error=skip passes over broken records, and counts them."
                    )
                if result.failure:
                    raise result.failure
                writer.add(result.tokens)
                sequences.append(result.sequences)
                findings.update(result.findings)
                labels.update(result.labels)
                for specimen in result.specimens:
                    specimen["start"] += written
                written += len(result.tokens)
                specimens += result.specimens
                if len(specimens) > 8 * MAX_RECORDS:
                    specimens = choose_specimens(specimens)
                counts.update(result.counts, skipped_broken=len(result.broken))
                broken += result.broken[: MAX_BROKEN_LISTED - len(broken)]
                highest = max(highest, from_signed(result.tokens).max(initial=0))
                bar.update(max(result.position - bar.n, 0))
        _require_clear_labels(labels, files)
        counts["dropped_bad"] = labels.counts.get(Finding("bad"), 0)
        metadata = {
            "counts": counts,
            "findings": findings.as_json(),
            "specimens": choose_specimens(specimens),
            "broken": broken,
            "notes": chunks.notes,
            "layouts": list(map(str, chunks.layouts)),
            "highest_token": int(highest),
        }
        writer.finish(_join_documents(np.concatenate(sequences)), metadata)


def _require_clear_labels(labels: Findings, files: Sequence[File]) -> None:
    if Finding("zero") in labels.counts and Finding("other") not in labels.counts:
        file, line = labels.first[Finding("zero")]
        raise InputError(
            f"{files[file].name}:{line}: its label is 0. If that marks a bad answer, set "
            "data.columns.label to the column's name, and such records are dropped. If it is a "
            "class, add the column to data.columns.ignore."
        )


def _join_documents(parts: NDArray[np.void]) -> NDArray[np.void]:
    starts = np.flatnonzero(parts["kind"] != Kind.CONTINUED_TEXT)
    if len(starts) == len(parts):
        return parts
    whole = parts[starts]
    whole["length"] = np.add.reduceat(parts["length"], starts)
    return whole


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _describe_tokenizer(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    bos_ids = leading_ids(tokenizer)  # first, as a call resets the backend's padding and truncation
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [tokenizer.get_vocab(), tokenizer.init_kwargs]
    specials = [
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        bool(tokenizer.chat_template),
    ]
    return [type(tokenizer).__name__, rules, bos_ids, specials]


def _source_code() -> list[str]:
    """A mended reader must not be served what the old one read."""
    package = Path(__file__).parents[1]
    sources = [*sorted(package.rglob("*.py")), Path(files.__file__)]
    return [
        *(p.read_text("utf-8") for p in sources),
        version("tokenizers"),
        version("transformers"),
    ]


def _file_stamps(files: Sequence[File]) -> dict[Path, tuple[int, int]]:
    stats = {file.path: file.path.stat() for file in files}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def _file_hashes(files: Sequence[File]) -> dict[Path, str]:
    hashes = {}
    for file in files:
        if file.path not in hashes:
            try:
                with file.path.open("rb") as content:
                    hashes[file.path] = hashlib.file_digest(content, "sha256").hexdigest()
            except OSError as error:
                raise unreadable(file.name, error) from None
    return hashes
