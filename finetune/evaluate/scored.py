"""An answer with its score, as runs and reports store it. This imports no torch."""

from typing import TypedDict


class ScoredAnswer(TypedDict):
    """The model's answer to one held-out example, and what the metric made of it."""

    where: str  # the example's file and line
    prompt: str  # the end of it, if it is long
    reference: str
    answer: str
    finished: bool  # generation reached a stop token
    score: float | None  # None if the user's function failed
    error: str | None  # why it did
