"""`finetune data`: show what a run would train on, without loading weights."""

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.batch import IGNORED, Example, count_tokens, count_trained
from finetune.config import Config
from finetune.data.corpus import build_corpus, load_examples
from finetune.data.read import find_files
from finetune.errors import InputError
from finetune.text import printable, table

EXAMPLES_SHOWN = 3
SPAN_CHARACTERS = 400


def preview(
    config: Config, tokenizer: PreTrainedTokenizerBase, dump: Path | None
) -> dict[str, Any]:
    data = config.data
    examples, tally = load_examples(data.train, "data.train", data, tokenizer)
    held_out = load_examples(data.eval, "data.eval", data, tokenizer)[0] if data.eval else None
    if dump:
        _dump(examples, dump, find_files([*data.train, *(data.eval or [])], "data"))
    corpus = build_corpus(examples, held_out, config)
    lengths = [len(example.input_ids) for example in examples]
    row_length = corpus.shape(1).length
    return {
        **asdict(tally),
        "examples": len(examples),
        "tokens": sum(lengths),
        "trained_tokens": count_trained([examples]),
        "shortest": min(lengths),
        "median": int(np.median(lengths)),
        "longest": max(lengths),
        "train_rows": len(corpus.train),
        "eval_rows": len(corpus.eval),
        "row_length": row_length,
        "row_fill": round(count_tokens(corpus.train) / len(corpus.train) / row_length, 4),
        "samples": [_spans(example, tokenizer) for example in examples[:EXAMPLES_SHOWN]],
    }


def render(report: dict[str, Any]) -> str:
    lines = []
    for number, spans in enumerate(report["samples"], 1):
        lines.append(f"example {number}, trained text in [[ ]]:")
        lines.append("".join(map(_marked, spans)) + "\n")
    figures = [
        (name.replace("_", " "), f"{v:,}") for name, v in report.items() if name != "samples"
    ]
    return printable("\n".join([*lines, table(figures)]))


def _marked(span: dict[str, Any]) -> str:
    text, half = span["text"], SPAN_CHARACTERS // 2
    if len(text) > SPAN_CHARACTERS:
        text = f"{text[:half]} [...] {text[-half:]}"
    return f"[[{text}]]" if span["trained"] else text


def _spans(example: Example, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    tokens = zip(example.input_ids.tolist(), example.labels.tolist(), strict=True)
    return [
        {"trained": trained, "text": tokenizer.decode([token for token, _ in span])}
        for trained, span in groupby(tokens, lambda pair: pair[1] != IGNORED)
    ]


def _dump(examples: list[Example], path: Path, inputs: list[Path]) -> None:
    if path.exists() and any(map(path.samefile, inputs)):
        raise InputError(f"--dump {path}: that is one of the data files. Give another name.")
    try:
        with path.open("w") as file:
            for input_ids, labels in examples:
                print(
                    json.dumps({"input_ids": input_ids.tolist(), "labels": labels.tolist()}),
                    file=file,
                )
    except OSError as error:
        raise InputError(f"--dump {path}: {error.strerror}. Give a file to write.") from None
