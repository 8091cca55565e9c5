"""Tell the files that finetune writes from a user's files of the same names."""

import os
import re
from pathlib import Path

HEAD_BYTES = 2**16
# How each file begins, in every version so far.
_SIGNATURES = {
    "run.json": rb'\{\n  "version": \d+,\n  "status": ',
    "config.yaml": rb"version: \d+\nmodel:\n.*\n  allow_changes: .*\noutput: ",
    "metrics.jsonl": rb'\{"step": \d+[,}]|\0|\Z',  # a crash can leave it empty or zeroed
    "samples.jsonl": rb'\{"step": \d+, "prompt": ',
    "report.html": rb"<!doctype html>\n.*<title>(Run|Comparison) .*\n\.verdict \{",
    "compare.json": rb'\{\n  "version": \d+,\n  "group": ',
    "bench.json": rb'\{\n  "version": \d+,\n  "model": .*\n  "lora_rank": ',
    "bench.svg": rb"<\?xml .*<svg .* tokens a step, ",
    ".stopping": rb"\Z",
}


def is_foreign(path: Path, name: str | None = None) -> bool:
    """Return True if something is at `path` that finetune did not write as its file `name`.

    By default that is the path's own name.
    """
    if not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        head = file.read(-1 if path.suffix in (".svg", ".yaml") else HEAD_BYTES)
    return not re.match(_SIGNATURES[name or path.name], head, re.DOTALL)
