"""Choose each next token of a batch, and decide with the other ranks when the batch is done."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from finetune.distributed import Group


class Overflow(Exception):
    """Half precision gave logits that are not finite. Every rank raises this together."""


@dataclass
class TokenSampler:
    """Collects the tokens of `rows` answers. All ranks take the same number of steps."""

    rows: int
    max_new_tokens: int
    stop_ids: Collection[int]
    group: Group
    temperature: float = 0.0
    rng: torch.Generator | None = None
    refuses_overflow: bool = False
    # This gets each step's logits, after their tokens were chosen. True ends the batch.
    after_step: Callable[["TokenSampler", Tensor], bool] = lambda *_: False
    tokens: list[list[int]] = field(init=False)  # for each answer, with any stop token
    unfinished: int = field(init=False)  # the most answers that any rank still has to go on with

    def __post_init__(self) -> None:
        self.tokens, self.unfinished = [[] for _ in range(self.rows)], self.rows
        self._answers = list(self.tokens)  # These follow the rows of the logits.
        self._steps = 0

    def choose(self, logits: Tensor) -> Tensor | None:
        """Map fp32 logits, [rows, vocab_size], to the next tokens, or to None at the end."""
        top, chosen = logits.max(-1)
        if self.temperature:
            weights = (logits / self.temperature).softmax(-1).nan_to_num_(1.0)
            chosen = torch.multinomial(weights, 1, generator=self.rng)[:, 0]
        overflowed = False
        for answer, (token, is_finite) in zip(
            self._answers, torch.stack([chosen, top.isfinite()], 1).tolist(), strict=True
        ):
            if not self._is_finished(answer):
                answer.append(token)
                overflowed |= not is_finite
        unfinished = sum(not self._is_finished(answer) for answer in self._answers)
        agreed = self.group.all_reduce_max(
            torch.inf if overflowed and self.refuses_overflow else unfinished
        )
        if agreed == torch.inf:
            raise Overflow
        self.unfinished, self._steps = int(agreed), self._steps + 1
        is_over = self.after_step(self, logits) or self._steps == self.max_new_tokens
        return None if is_over or not self.unfinished else chosen

    def drop_finished(self) -> list[int]:
        """Go on with `unfinished` rows, and return their indices among the present ones."""
        rows = sorted(range(len(self._answers)), key=lambda i: self._is_finished(self._answers[i]))
        rows = rows[: self.unfinished]
        self._answers = [self._answers[row] for row in rows]
        return rows

    def _is_finished(self, answer: list[int]) -> bool:
        return bool(answer) and answer[-1] in self.stop_ids
