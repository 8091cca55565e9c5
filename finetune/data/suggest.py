"""Tell from the data's columns which objective it was made for, and what its format is."""

from collections.abc import Iterator
from contextlib import suppress

from finetune.config.schema import DataConfig, ObjectiveName, Source
from finetune.data.formats.records import Cells, columns_of
from finetune.data.io import cells
from finetune.data.io.files import File
from finetune.data.io.layouts import Layout, LayoutDetector
from finetune.data.io.preference_layouts import detector_for
from finetune.data.io.readers import READERS
from finetune.data.io.records import ReadContext
from finetune.data.io.sources import locate
from finetune.data.pins import Pins
from finetune.utils.errors import BadRecord, InputError


def suggest_objective(config: DataConfig, key: str = "data.train") -> ObjectiveName:
    """Return `dpo` if all sources are pairs, `kto` if some or all have labels instead, or `sft`.

    Labels count only if each is true or false, and some are false. This reports no fault in the
    data, as loading it does. `key` is data.train or data.eval.
    """
    if config.train_on == "all":
        return "sft"
    has_pairs, labels = False, set[bool | None]()
    try:
        for source, files in _located(config, key):
            detector = detector_for(source, config, "kto")  # It matches pairs as well.
            for file in files:
                for layout, record in _records(file, detector, config):
                    if not layout:
                        return "sft"
                    if not layout.label:
                        has_pairs = True
                        break
                    if (label := cells.optional(record, (layout.label,))) not in (None, ""):
                        labels.add(cells.as_flag(label))
                    if None in labels:
                        return "sft"
    except (InputError, BadRecord):
        return "sft"
    if has_pairs:
        return "kto" if labels else "dpo"
    return "kto" if False in labels else "sft"


def detected_formats(config: DataConfig, key: str, objective: ObjectiveName) -> set[str]:
    """Return the format of each file's first record. This reports no fault in the data."""
    formats = set()
    with suppress(InputError, BadRecord):
        for source, files in _located(config, key):
            detector = detector_for(source, config, objective)
            for file in files:
                layout, _ = next(_records(file, detector, config), (None, None))
                formats |= {layout.format} if layout else set()
    return formats


def _located(config: DataConfig, key: str) -> Iterator[tuple[Source, list[File]]]:
    sources = config.train if key == "data.train" else config.eval or []
    return zip(sources, locate(sources, config, key, Pins()), strict=True)


def _records(
    file: File, detector: LayoutDetector, config: DataConfig
) -> Iterator[tuple[Layout | None, Cells]]:
    """Yield each readable record with the layout of the file's first, or None if it has none."""
    fitting = None
    for _, content, _ in READERS[file.kind](ReadContext(file, detector, config.encoding)):
        if not isinstance(content, dict | str):
            continue
        try:
            record = columns_of(content)
        except BadRecord:
            continue
        fitting = fitting or detector.matching_layouts(tuple(record))
        yield fitting[0] if fitting else None, record
