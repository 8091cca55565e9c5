"""Find the record that an example was made from, and read it again as the user wrote it."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.data.formats.records import Cells, columns_of
from finetune.data.io.files import File
from finetune.data.io.layouts import LayoutDetector
from finetune.data.io.readers import READERS
from finetune.data.io.records import ReadContext
from finetune.data.tokenize.encode import Kind
from finetune.utils.errors import InputError


class Origin(NamedTuple):
    file: int  # an index into the source's files
    record: int  # an index into the file's records, broken ones included
    where: str  # FILE:LINE


@dataclass(frozen=True, eq=False)
class SourceOrigins:
    """One source's records. An example is named by its `start` among the source's tokens."""

    files: Sequence[File]
    sequences: NDArray[np.void]  # of dtype SEQUENCES
    detector: LayoutDetector
    encoding: str | None

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.sequences["length"])

    def are_plain_text(self, starts: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self.sequences["kind"][np.searchsorted(self._ends, starts, "right")] == Kind.TEXT

    def origin(self, start: int) -> Origin:
        sequence = self.sequences[np.searchsorted(self._ends, start, "right")]
        file, record = int(sequence["file"]), int(sequence["record"])
        return Origin(file, record, f"{self.files[file].name}:{sequence['line']}")

    def read(self, origins: Collection[Origin]) -> dict[Origin, Cells]:
        """Read these records, with all their columns and with numbers as numbers."""
        records: dict[Origin, Cells] = {}
        for file in sorted({origin.file for origin in origins}):
            wanted = {origin.record: origin for origin in origins if origin.file == file}
            records.update(self._read_file(self.files[file], wanted))
        return records

    def _read_file(self, file: File, wanted: dict[int, Origin]) -> Iterator[tuple[Origin, Cells]]:
        reading = ReadContext(file, self.detector, self.encoding, keeps_types=True)
        for index, (_, content, _) in enumerate(READERS[file.kind](reading)):
            if index in wanted and isinstance(content, dict | str):
                yield wanted.pop(index), _with_numbers(content)
                if not wanted:
                    return
        raise InputError(f"{file.name}: it changed while it was read. Start again.")


def _with_numbers(content: Cells | str) -> Cells:
    """Parse a record as `json.loads` does. The pipeline's own parser keeps numbers as text."""
    try:
        return columns_of(
            json.loads(content, strict=False) if isinstance(content, str) else content
        )
    except ValueError:  # An integer has more digits than Python converts.
        return columns_of(content)
