"""Generate answers to `eval.prompts` with the reference model, which shares the weights."""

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
    """Generates on every rank, as sharded weights have to be gathered for each token."""

    reference: Reference
    prompts: Prompts

    def samples(self, step: int, must_stop: Callable[[], bool]) -> list[Sample]:
        """Answer every prompt. Return no samples if `must_stop` is true after some token."""
        group, eos = self.reference.strategy.group, set(end_tokens(self.reference.model))
        samples = []
        for prompt, ids in self.prompts.tokens.items():
            reply = self._answer(
                ids, eos, lambda ended: must_stop() or bool(group.all_reduce_max(ended))
            )
            if must_stop():
                return []
            log.info("step %d: %s -> %s", step, quote_short(prompt), quote_short(reply.text))
            samples.append(
                Sample(step=step, prompt=prompt, answer=reply.text, finished=reply.finished)
            )
        return samples

    def warm_up(self) -> None:
        """Run the most memory-hungry case: the longest prompt, with an answer of full length."""
        self._answer(max(self.prompts.tokens.values(), key=len), set(), bool)

    def _answer(self, ids: list[int], eos: set[int], stops: Callable[[bool], bool]) -> Answer:
        prompts, model, device = self.prompts, self.reference.model, self.reference.strategy.device
        return answer(
            model, prompts.tokenizer, ids, device, prompts.max_new_tokens, eos, stops=stops
        )
