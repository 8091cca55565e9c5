"""The log-probabilities that the model gave the examples when the run began."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import load, save

from finetune.data.batch import Example
from finetune.objectives.base import LogProbs, Scorer, example_key


class ReferenceLogProbs:
    """Takes the place of DPO's and KTO's reference model. Examples are looked up by content.

    The warm-up and parity checks also run examples that no step has, such as shortened ones. Those
    get a provisional value from the current weights, which no step or evaluation may use.
    """

    def __init__(self) -> None:
        self._is_strict = False
        self._stored: dict[int, float] = {}
        self._provisional: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._stored)

    def __contains__(self, example: Example) -> bool:
        return example_key(example) in self._stored

    def add(self, log_probs: LogProbs) -> None:
        """Store the values of new examples. One that occurs again keeps its first."""
        for key, value in log_probs.items():
            self._stored.setdefault(key, value)

    def of(self, examples: Sequence[Example], score: Scorer) -> dict[int, float]:
        """Return the examples' values, after `score` has given any provisional ones."""
        by_key = {example_key(example): example for example in examples}
        known = ChainMap(self._stored, self._provisional)
        if missing := {key: example for key, example in by_key.items() if key not in known}:
            assert not self._is_strict, "the reference pass has scored every step's examples"
            scores = score(list(missing.values()))
            self._provisional |= {key: scores[key] for key in missing}
        return {key: known[key] for key in by_key}

    @contextmanager
    def strictly(self) -> Iterator[None]:
        """Return a context in which no value is provisional."""
        self.forget_provisional()
        self._is_strict = True
        try:
            yield
        finally:
            self._is_strict = False

    def forget_provisional(self) -> None:
        self._provisional.clear()

    def to_bytes(self) -> bytes:
        keys = np.fromiter(self._stored, np.uint64)
        return save({"keys": keys, "log_probs": np.fromiter(self._stored.values(), np.float64)})

    def load(self, content: bytes) -> None:
        arrays = load(content)
        self.add(dict(zip(arrays["keys"].tolist(), arrays["log_probs"].tolist(), strict=True)))
