"""The answers to `eval.prompts`. They come from the reference, which has the weights to export."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from finetune.artifacts.history import Sample
from finetune.models.generation import Answer, answer
from finetune.models.vocabulary import end_tokens
from finetune.parity.reference import Reference
from finetune.training.inputs import Prompts
from finetune.utils.text import quote_short

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleGenerator:
    """Every process answers, as sharded weights have to be gathered for each token."""

    reference: Reference
    prompts: Prompts

    def samples(self, step: int, must_stop: Callable[[], bool]) -> list[Sample]:
        """Empty if `must_stop`, which is asked after each token, said so."""
        group, ends = self.reference.strategy.group, set(end_tokens(self.reference.model))
        samples = []
        for prompt, ids in self.prompts.tokens.items():
            given = self._answer(
                ids, ends, lambda ended: must_stop() or bool(group.all_reduce_max(ended))
            )
            if must_stop():
                return []
            log.info("step %d: %s -> %s", step, quote_short(prompt), quote_short(given.text))
            samples.append(
                Sample(step=step, prompt=prompt, answer=given.text, finished=given.finished)
            )
        return samples

    def warm_up(self) -> None:
        """The worst case: the longest prompt, and an answer that never ends."""
        self._answer(max(self.prompts.tokens.values(), key=len), set(), bool)

    def _answer(self, ids: list[int], ends: set[int], stops: Callable[[bool], bool]) -> Answer:
        prompts, model, device = self.prompts, self.reference.model, self.reference.strategy.device
        return answer(
            model, prompts.tokenizer, ids, device, prompts.max_new_tokens, ends, stops=stops
        )
