"""`finetune data`: show what a run would train on, without loading weights."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from finetune.config import Config, with_values
from finetune.config.schema import PREFERENCE_OBJECTIVES
from finetune.data.batch import IGNORE_INDEX, Example
from finetune.data.examples import Examples, Role
from finetune.data.load import LoadedData, load_data
from finetune.data.packing.balance import describe_imbalance
from finetune.data.packing.corpus import Corpus, build_corpus
from finetune.data.packing.fit import RecordCounts
from finetune.data.prefixes import shared_fraction
from finetune.data.stats import describe_changes, describe_check
from finetune.models.load import load_hf_config, load_tokenizer
from finetune.training.inputs import can_pack, model_commit
from finetune.training.resume import stored_pins
from finetune.training.starting_adapter import tokenizer_source
from finetune.utils.errors import InputError
from finetune.utils.text import printable, table

NUM_SAMPLES = 3
MAX_SPAN_CHARS = 400
MAX_BINS = 12
BAR_WIDTH = 40
_DUMPED_LINE = re.compile(
    rb'\{"input_ids": \[[\d, ]*\], "labels": \[[-\d, ]*\]'
    rb'(, "desirable": (true|false))?(, "side": "(chosen|rejected)")?\}\r?\n'
)
GREEN, DIM, RESET = "\x1b[32m", "\x1b[2m", "\x1b[0m"


def preview(config: Config, dump: Path | None) -> dict[str, Any]:
    """Report on the examples and packed rows that a run, new or resumed, in `output` would use."""
    if dump:
        _require_replaceable(dump)
    pins = stored_pins(config)
    commit = model_commit(config.model, pins)
    architecture = load_hf_config(config.model.name, commit)
    tokenizer = load_tokenizer(tokenizer_source(config), commit)
    data = load_data(config.data, tokenizer, pins, objective=config.train.objective)
    packed = with_values(config, {"data.packing": can_pack(config, architecture)})
    corpus = build_corpus(data.train, data.eval, packed)
    available = len(data.train)
    data = replace(data, train=corpus.sample or data.train)
    is_preference = config.train.objective in PREFERENCE_OBJECTIVES
    if dump:
        _dump(data, dump, is_preference)
    samples = _pick_samples(data.train)
    sources = data.sources[: len(config.data.train)]  # leaves out those of data.eval
    lengths, row_length = data.train.lengths, corpus.shape(1).seq_len
    stop_ids = list(dict.fromkeys([*data.end_tokens, tokenizer.eos_token_id]))
    row_fills = corpus.train.lengths / row_length
    return {
        **{
            field.name: sum(source[field.name] for source in sources)
            for field in fields(RecordCounts)
        },
        "examples": len(lengths),
        "sampled_from": available if corpus.sample else None,
        "tokens": int(lengths.sum(dtype=np.int64)),
        "trained_tokens": data.train.count_trained_tokens(),
        "shortest": int(lengths.min()),
        "median": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "histogram": _histogram(lengths),
        "packing": packed.data.packing,
        "train_rows": len(corpus.train),
        "eval_rows": len(corpus.eval),
        "row_length": row_length,
        "row_fill": round(float(row_fills.mean()), 4),
        "row_fill_before_last": round(float(row_fills[: max(len(row_fills) - 1, 1)].mean()), 4),
        "shared_prefixes": {
            "saved_fraction": round(shared_fraction(corpus.train, config.train), 4)
        },
        "eval_examples": len(corpus.eval.examples),
        "eval_overlap": corpus.overlap,
        "sources": data.sources,
        "stop_tokens": tokenizer.convert_ids_to_tokens(stop_ids),
        "samples": [_spans(example, tokenizer) for example in samples],
        "preference": _preference(data.train, samples, corpus, config) if is_preference else None,
    }


def _preference(
    examples: Examples, samples: Examples, corpus: Corpus, config: Config
) -> dict[str, Any]:
    """Count the pairs and labels before the eval split, and name each sample's side or label."""
    desirable = int(examples.desirable.sum())
    return {
        "pairs": int((examples.places["role"] == Role.CHOSEN).sum()),
        "desirable": desirable,
        "undesirable": len(examples) - desirable,
        "imbalance": describe_imbalance(corpus.train.examples, config),
        "samples": [Role(role).name.lower() for role in samples.places["role"]],
    }


def _pick_samples(examples: Examples) -> Examples:
    """Return the first example of each source and role, topped up to `NUM_SAMPLES`.

    A chosen side brings its rejected one.
    """
    roles = examples.places["role"]
    firsts = np.unique(examples.places["source"] * len(Role) + roles, return_index=True)[1].tolist()
    picked = list(dict.fromkeys([*firsts, *range(min(NUM_SAMPLES, len(examples)))]))
    picked = picked[: max(len(firsts), NUM_SAMPLES)]
    return examples.take(np.unique(picked + [i + 1 for i in picked if roles[i] == Role.CHOSEN]))


def _spans(example: Example, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    """Split an example's text into alternating spans of trained and masked tokens."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    ids, spans, end, prefix = example.input_ids.tolist(), [], 0, ""
    for trained, run in groupby((example.labels != IGNORE_INDEX).tolist()):
        start, end = end, end + len(list(run))
        text = decode(ids[:end])  # a span decoded without its prefix may lose its leading space
        span = text[len(prefix) :] if text.startswith(prefix) else decode(ids[start:end])
        spans.append({"trained": trained, "text": span})
        prefix = text
    return spans


def _histogram(lengths: NDArray[np.int32]) -> list[dict[str, int]]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = 1 << ((longest - shortest) // MAX_BINS).bit_length()
    edges = range((shortest - 1) // width * width + 1, longest + width + 1, width)
    counts = np.histogram(lengths, edges)[0].tolist()
    return [
        {"from": low, "to": high - 1, "examples": count}
        for (low, high), count in zip(pairwise(edges), counts, strict=True)
    ]


def _require_replaceable(path: Path) -> None:
    """Refuse to overwrite any file but an empty one or an earlier dump."""
    try:
        if not path.is_file() or not path.stat().st_size:
            return
        with path.open("rb") as file:
            if all(map(_DUMPED_LINE.fullmatch, file)):
                return
    except OSError as error:
        raise InputError(f"--dump {path}: {error.strerror}. Give a file to write.") from None
    raise InputError(f"--dump {path}: that file exists, and is no earlier dump. Give another name.")


def _dump(data: LoadedData, path: Path, is_preference: bool) -> None:
    if path.exists() and any(path.samefile(file.path) for file in data.files):
        raise InputError(f"--dump {path}: that is one of the data files. Give another name.")
    try:
        with path.open("w") as file:
            for example, role in zip(data.train, data.train.places["role"], strict=True):
                line = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
                if is_preference:
                    line["desirable"] = example.desirable
                if role in (Role.CHOSEN, Role.REJECTED):
                    line["side"] = Role(role).name.lower()
                print(json.dumps(line), file=file)
    except OSError as error:
        raise InputError(f"--dump {path}: {error.strerror}. Give a file to write.") from None


def render(report: dict[str, Any]) -> str:
    supports_colour = sys.stdout.isatty() or os.environ.get("FORCE_COLOR")
    coloured = bool(supports_colour) and not os.environ.get("NO_COLOR")
    lines = []
    for title, spans in zip(_titles(report), report["samples"], strict=True):
        lines.append(f"{title}, trained text in {'green' if coloured else '[[ ]]'}:")
        lines.append("".join(_highlight(span, coloured) for span in spans) + "\n")
    lines += ["examples by their tokens:", table(_bars(report["histogram"])), ""]
    return "\n".join([*lines, printable(table(_statistics(report)))])


def _titles(report: dict[str, Any]) -> Iterator[str]:
    if not report["preference"]:
        yield from (f"example {index + 1}" for index in range(len(report["samples"])))
        return
    number = 0
    for role in report["preference"]["samples"]:
        number += role != "rejected"
        is_side = role in ("chosen", "rejected")
        yield f"pair {number}, {role}" if is_side else f"example {number}, labelled {role}"


def _bars(histogram: list[dict[str, int]]) -> list[tuple[str, str, str]]:
    max_count = max(row["examples"] for row in histogram)
    return [
        (
            "{from:,} to {to:,}".format(**row),
            f"{row['examples']:,}".rjust(len(f"{max_count:,}")),
            "#" * math.ceil(row["examples"] * BAR_WIDTH / max_count),
        )
        for row in histogram
    ]


def _highlight(span: dict[str, Any], coloured: bool) -> str:
    text, half = span["text"], MAX_SPAN_CHARS // 2
    if len(text) > MAX_SPAN_CHARS:
        text = f"{text[:half]} [...] {text[-half:]}"
    text = printable(text)
    if coloured:
        return f"{GREEN if span['trained'] else DIM}{text}{RESET}"
    return f"[[{text}]]" if span["trained"] else text


def _statistics(report: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for source in report["sources"]:
        read = "{path}: {examples:,} examples from {records:,} records".format(**source)
        rows.append((source["key"], f"{read}, read as {', '.join(source['layouts'])}"))
        rows += [("", text) for text in describe_changes(source) or ["nothing cut or dropped"]]
        rows += [("warning", note) for note in source["notes"]]
    if report["sampled_from"]:
        sample = "{examples:,} of the {sampled_from:,} examples, as data.max_examples asks"
        rows.append(("sample", sample.format(**report)))
    if preference := report["preference"]:
        if preference["pairs"]:
            rows.append(("pairs", "{pairs:,}, each of two examples".format(**preference)))
        if 2 * preference["pairs"] < report["examples"]:
            rows.append(
                ("labels", "{desirable:,} good and {undesirable:,} bad".format(**preference))
            )
        if preference["imbalance"]:
            rows.append(("warning", preference["imbalance"]))
    rows.append(("data check", describe_check(report["sources"])))
    rows.append(("stops at", ", ".join(report["stop_tokens"])))
    templates = {
        "tokens": "{tokens:,}, of which {trained_tokens:,} are trained",
        "lengths": "{shortest:,} to {longest:,} tokens, with a median of {median:,}",
        "rows": "{train_rows:,} of {row_length:,} tokens, {row_fill:.1%} full, or "
        "{row_fill_before_last:.2%} without the last",
        "prefixes": "{shared_prefixes[saved_fraction]:.1%} of a step's tokens repeat a prefix, "
        "which data.share_prefixes can compute once",
        "held out": "{eval_examples:,} examples in {eval_rows:,} rows; {eval_overlap:,} of them "
        "also occur in the training set",
    }
    return rows + [(label, text.format(**report)) for label, text in templates.items()]
