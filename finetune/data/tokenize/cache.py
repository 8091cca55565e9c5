"""The token cache: one memory-mapped file for each source, built on first use.

A file's name hashes all that its tokens depend on: the data, the tokenizer, the chat template,
the settings and this package's source code. It holds the tokens, the table of sequences, a JSON
footer, the footer's length and a CRC-32 of all that. A file that fails the CRC is built again.
"""

import datetime
import hashlib
import json
import logging
import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import DataConfig
from finetune.data.chat.render import TemplateSource
from finetune.data.chat.template import ChatTemplate
from finetune.data.check import MAX_RECORDS, Specimen, choose_specimens
from finetune.data.examples import from_signed
from finetune.data.findings import Finding, Findings
from finetune.data.io.files import File, unreadable
from finetune.data.io.layouts import LayoutDetector
from finetune.data.tokenize.chunks import ChunkReader
from finetune.data.tokenize.encode import SEQUENCES, ChunkEncoder, Kind
from finetune.data.tokenize.workers import map_in_order
from finetune.data.tokenizer import leading_special_ids
from finetune.utils import files as file_utils
from finetune.utils.console import byte_bar
from finetune.utils.durable import DISK_FULL
from finetune.utils.errors import InputError, RunError
from finetune.utils.files import CACHE_VARIABLE, cache_folder

log = logging.getLogger(__name__)

MAX_BROKEN_LISTED = 5
FORMAT_VERSION = 1
_UINT32 = struct.Struct("<I")


class TokenizedSource(NamedTuple):
    tokens: NDArray[np.int32]  # [tokens] of all sequences, signed: see `examples.to_signed`
    sequences: NDArray[np.void]  # [sequences] of dtype SEQUENCES
    metadata: dict[str, Any]  # the counts, findings and specimens that `TokenCache._build` gathers


class CacheWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, 0

    def add(self, content: NDArray[Any] | bytes) -> None:
        view = content if isinstance(content, bytes) else content.view(np.uint8).data
        self._checksum = zlib.crc32(view, self._checksum)
        self._file.write(view)

    def finish(self, sequences: NDArray[np.void], metadata: dict[str, Any]) -> None:
        footer = {"version": FORMAT_VERSION, "token_bytes": self._file.tell(), "facts": metadata}
        encoded = json.dumps(footer, default=str).encode()
        self.add(sequences)
        self.add(encoded + _UINT32.pack(len(encoded)))
        self.add(_UINT32.pack(self._checksum))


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
        """Take `date` as today for a chat template that prints the date."""
        self.tokenizer, self.config = tokenizer, config
        self.template = self.template_class(tokenizer, template, date)
        self.date = date if self.template.renderer.reads("strftime_now") else None
        # data.max_length and data.overlong apply after the cache, and so are no part of its key.
        settings = [config.encoding, config.on_error, config.train_on == "last_answer"]
        settings += [config.reasoning, str(self.date)]
        rules = [self.encoder_class.__name__, _source_code()]
        self._key = _digest([_describe_tokenizer(tokenizer), template, settings, rules])

    def load(self, files: Sequence[File], detector: LayoutDetector) -> tuple[TokenizedSource, bool]:
        """Return a source's tokens, building them if need be, and whether they were cached."""
        stamps, hashes = _file_stamps(files), _file_hashes(files)
        contents = [(hashes[file.path], file.member, file.kind) for file in files]
        layouts = [type(detector).__name__, detector.format, detector.columns.model_dump()]
        key = _digest([self._key, contents, layouts])
        path = cache_folder() / "tokens" / f"{key[:40]}.tokens"
        if cached := _read_file(path):
            return cached, True
        with _locked(path):
            if cached := _read_file(path):
                return cached, True
            if path.exists():
                log.warning("%s is damaged or cut short, and is built again", path)
            with _write_file(path) as writer:
                self._build(files, detector, writer)
                for changed, stamp in _file_stamps(files).items():
                    if stamp != stamps[changed]:
                        raise InputError(f"{changed}: it changed while it was read. Start again.")
        if not (cached := _read_file(path)):
            raise RunError(f"{path}: it does not read back as it was written. Check the disk.")
        return cached, False

    def _build(self, files: Sequence[File], detector: LayoutDetector, writer: CacheWriter) -> None:
        encoder = self.encoder_class(self.tokenizer, self.template, detector, self.config)
        chunks = ChunkReader(files, detector, self.config, encoder.piece_encoder)
        counts: Counter[str] = Counter()
        broken: list[tuple[int, int, str]] = []
        findings, labels, specimens = Findings(), Findings(), list[Specimen]()
        sequences, highest, written = [], 0, 0
        system_prompts: list[str] = []  # Two are enough to show that they differ.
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
                system_prompts = sorted({*system_prompts, *result.system_prompts})[:2]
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
            "system_prompts": system_prompts,
            "notes": chunks.notes,
            "layouts": list(map(str, chunks.layouts)),
            "highest_token": int(highest),
        }
        writer.finish(_join_documents(np.concatenate(sequences)), metadata)


def _read_file(path: Path) -> TokenizedSource | None:
    """Map a cache file into memory, or return None if it is missing, damaged or outdated."""
    try:
        with path.open("rb") as file:
            end = file.seek(-2 * _UINT32.size, os.SEEK_END)
            footer_bytes, expected = struct.unpack("<II", file.read())
            file.seek(0)
            checksum, left = 0, end + _UINT32.size
            while left and (block := file.read(min(left, 2**20))):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
            if checksum != expected:
                return None
            file.seek(end - footer_bytes)
            footer = json.loads(file.read(footer_bytes))
            whole = np.asarray(np.memmap(file, np.uint8, "r"))
    except (OSError, ValueError):
        return None
    if footer["version"] != FORMAT_VERSION:
        return None
    tokens, sequences = np.split(whole[: end - footer_bytes], [footer["token_bytes"]])
    return TokenizedSource(tokens.view(np.int32), sequences.view(SEQUENCES), footer["facts"])


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock a cache file, so that concurrent runs build it only once."""
    fix = f"Set {CACHE_VARIABLE} to another folder."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            yield
    except OSError as error:
        error_type = RunError if error.errno in DISK_FULL else InputError
        message = f"{path.parent}: cannot write the token cache: {error.strerror}. {fix}"
        raise error_type(message) from None


@contextmanager
def _write_file(path: Path) -> Iterator[CacheWriter]:
    temporary = path.with_suffix(".partial")
    try:
        with temporary.open("wb") as file:
            yield CacheWriter(file)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _require_clear_labels(labels: Findings, files: Sequence[File]) -> None:
    if Finding("zero") in labels.counts and Finding("other") not in labels.counts:
        file, line = labels.first[Finding("zero")]
        raise InputError(
            f"{files[file].name}:{line}: its label is 0. If that marks a bad answer, set "
            "train.objective=kto to learn from such records, or data.columns.label to the column's "
            "name to drop them. If it is a class, add the column to data.columns.ignore."
        )


def _join_documents(parts: NDArray[np.void]) -> NDArray[np.void]:
    """Merge the entries of each document's parts into one sequence."""
    starts = np.flatnonzero(parts["kind"] != Kind.CONTINUED_TEXT)
    if len(starts) == len(parts):
        return parts
    whole = parts[starts]
    whole["length"] = np.add.reduceat(parts["length"], starts)
    return whole


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _describe_tokenizer(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    # This comes first, as the call resets the backend's padding and truncation.
    bos_ids = leading_special_ids(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [tokenizer.get_vocab(), tokenizer.init_kwargs]
    specials = [tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    return [type(tokenizer).__name__, rules, bos_ids, specials, bool(tokenizer.chat_template)]


def _source_code() -> list[str]:
    """Return the code that decides the tokens, so that any change to it invalidates the cache."""
    package = Path(__file__).parents[1]
    sources = [*sorted(package.rglob("*.py")), Path(file_utils.__file__)]
    versions = [version(name) for name in ("tokenizers", "transformers", "charset-normalizer")]
    return [path.read_text("utf-8") for path in sources] + versions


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
