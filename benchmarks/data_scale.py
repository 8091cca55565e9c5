"""Measure the time and memory of data preparation, against the bare tokenizer.

    python benchmarks/data_scale.py FILE [--megabytes 20 200] [KEY=VALUE ...]

FILE is repeated to each size. Every measurement has a new process, and starts once the tokenizer
is loaded. The bare tokenizer gets its input from memory, in batches, on all cores: finished texts,
or messages for `apply_chat_template`.
"""

import argparse
import json
import os
import resource
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from finetune.config import Config, apply_overrides
from finetune.config.schema import Columns
from finetune.data.formats.messages import Message, MessageReader
from finetune.data.formats.records import FORMATS, Chat, columns_of
from finetune.data.io.files import File
from finetune.data.io.layouts import LayoutDetector
from finetune.data.io.readers import READERS
from finetune.data.io.records import ReadContext
from finetune.data.load import load_data
from finetune.data.packing.corpus import build_corpus
from finetune.data.tokenize.workers import usable_cores
from finetune.models.load import load_tokenizer
from finetune.utils.device import GIB
from finetune.utils.files import CACHE_VARIABLE
from finetune.utils.process import in_new_process
from finetune.utils.text import table

BATCH = 1000


def repeat(seed: Path, path: Path, megabytes: int) -> int:
    """Fill `path` with copies of `seed`, and return their number."""
    text = seed.read_text()
    is_array = seed.suffix == ".json"
    text = json.dumps(json.loads(text))[1:-1] if is_array else text.rstrip("\n") + "\n"
    copies = round(megabytes * 1e6 / len(text.encode()))
    with path.open("w") as file:
        for index in range(copies):
            file.write(("," if index else "[") + text if is_array else text)
        file.write("]" if is_array else "")
    return copies


def time_tokenizer(config: Config, copies: int) -> float:
    tokenizer = load_tokenizer(config.model.name)
    data = load_data(config.data, tokenizer)
    inputs: list[Any]
    if data.end_tokens:
        inputs, encode = conversations(data.files[0]), tokenizer.apply_chat_template
    else:
        ids = [example.input_ids.tolist() for example in data.train]
        decoded = tokenizer.batch_decode(ids, clean_up_tokenization_spaces=False)
        inputs, encode = [text.removesuffix(tokenizer.eos_token) for text in decoded], tokenizer
    inputs *= copies
    start = time.perf_counter()
    for first in range(0, len(inputs), BATCH):
        encode(inputs[first : first + BATCH])
    return time.perf_counter() - start


def conversations(file: File) -> list[list[Message]]:
    detector = LayoutDetector("auto", Columns())
    samples = []
    for record in READERS[file.kind](ReadContext(file, detector)):
        assert isinstance(record.content, str | dict)
        columns = columns_of(record.content)
        layout = detector.detect(tuple(columns))
        samples += FORMATS[layout.format](columns, layout, MessageReader())
    return [sample.messages for sample in samples if isinstance(sample, Chat)]


def prepare(config: Config) -> tuple[float, float, bool]:
    """Load and pack the data. Return the seconds, the peak GiB, and whether it was cached."""
    tokenizer = load_tokenizer(config.model.name)
    start = time.perf_counter()
    data = load_data(config.data, tokenizer)
    build_corpus(data.train, data.eval, config).shape(1)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    return seconds, peak, data.sources[0]["cached"]


def sample_memory(samples: list[int], done: threading.Event) -> None:
    """Sample the memory of all child processes every second, counting each shared page once."""
    while not done.wait(1):
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process().children(recursive=True)
            samples.append(sum(child.memory_full_info().pss for child in children))


def measure(seed: Path, megabytes: int, overrides: list[str], folder: Path) -> list[str]:
    os.environ[CACHE_VARIABLE] = str(folder)
    path = folder / f"data{seed.suffix}"
    copies = repeat(seed, path, megabytes)
    small, large = (
        apply_overrides({"model.name": "EleutherAI/pythia-14m", "data.train": str(p)}, overrides)
        for p in (seed, path)
    )
    bare_s = in_new_process(time_tokenizer, small, copies)
    samples, done = [0], threading.Event()
    threading.Thread(target=sample_memory, args=(samples, done), daemon=True).start()
    first_s, peak, _ = in_new_process(prepare, large)
    done.set()
    second_s, _, cached = in_new_process(prepare, large)
    figures = [f"{bare_s:.1f}", f"{first_s:.1f}", f"{first_s / bare_s:.2f}", f"{second_s:.1f}"]
    memory = [f"{peak:.2f}", f"{max(samples) / GIB:.2f}"]
    return [str(megabytes), *figures, "no" if cached else "yes", *memory]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL, a JSON array, or text")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    args = parser.parse_args()
    times = ["bare s", "first start s", "ratio", "second start s", "tokenized again"]
    rows = [["MB", *times, "peak GiB", "with workers, sampled"]]
    for size in args.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(args.file, size, args.overrides, Path(scratch)))
    print(f"{args.file.name}, {usable_cores()} cores\n{table(rows)}")
