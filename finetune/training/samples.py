"""Generate during a run: answers to `eval.prompts`, and those that `eval.metric` scores.

The parity reference generates them. It shares the weights, and nothing that training uses.
"""

import logging
import time
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedTokenizerBase

from finetune.artifacts.history import Sample
from finetune.evaluate.answers import Answer, Decoding, Detokenizer
from finetune.evaluate.generator import Generator, half_dtypes
from finetune.evaluate.metrics import score_answers
from finetune.evaluate.scored import ScoredAnswer
from finetune.memory.generation import CPU_BUDGET
from finetune.memory.planner import Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.models.vocabulary import end_tokens
from finetune.parity.reference import Reference
from finetune.training.inputs import Prompts
from finetune.training.task import Task
from finetune.utils.device import GIB, fork_rng
from finetune.utils.text import quote_short

log = logging.getLogger(__name__)

LOG_EVERY_S = 30


class SampleGenerator:
    """Generates the sample answers and the task's answers during training.

    All ranks must call its methods together.
    """

    def __init__(
        self, reference: Reference, planner: Planner, prompts: Prompts | None, task: Task | None
    ) -> None:
        self.prompts, self.task = prompts, task
        self._group, model = reference.strategy.group, reference.model
        estimator = planner.estimator.generation
        self._generator = Generator(model, reference.upcaster, self._group, estimator, CPU_BUDGET)
        self._dtypes = [torch.float32]
        if planner.hardware.precision != "fp32":
            self._dtypes = half_dtypes(model, self._group.device)
        self._choice = ""

    def plan_memory(self, planner: Planner, plan: MicroBatchPlan, cuda_graphs: bool) -> float:
        """Set the memory of a batch of answers, and return what that adds to the estimate."""
        if not planner.hardware.on_gpu and not planner.hardware.memory_bytes:
            return 0
        room, spare = planner.room_between_steps(plan, cuda_graphs)
        wanted = 0.0
        if task := self.task:
            rows, longest = self._group.shard(task.prompts)[1], max(map(len, task.prompts))
            sizes = task.max_new_tokens, self._dtypes[0].itemsize, planner.dims.takes_kv_cache
            wanted = planner.estimator.generation.bytes(rows, longest, *sizes)
        own_budget = min(max(wanted, room), room + spare)
        # The ranks must cut the same batches, so all of them take the smallest budget.
        self._generator.budget = -self._group.all_reduce_max(-own_budget)
        return max(self._generator.budget - room, 0)

    def samples(self, step: int, must_stop: Callable[[], bool]) -> list[Sample]:
        """Answer every prompt in fp32. Return no samples if `must_stop` is true after a token."""
        assert self.prompts
        tokens, tokenizer, max_new_tokens = self.prompts
        self._generator.calibrate(list(tokens.values()), [torch.float32])
        answers = self._answers(list(tokens.values()), tokenizer, max_new_tokens, must_stop)
        samples = []
        for prompt, reply in zip(tokens, answers, strict=False):
            log.info("step %d: %s -> %s", step, quote_short(prompt), quote_short(reply.text))
            samples.append(
                Sample(step=step, prompt=prompt, answer=reply.text, finished=reply.finished)
            )
        return samples

    def scored_answers(self, must_stop: Callable[[], bool]) -> list[ScoredAnswer]:
        """Answer and score the task's questions. Return none if `must_stop` is true meanwhile."""
        task, generator = self.task, self._generator
        assert task
        # The weights have changed, and with them perhaps the precision that they need.
        description = generator.calibrate(task.prompts, self._dtypes)
        if self._choice != (choice := f"{generator.dtype} {generator.method}"):
            self._choice = choice
            size = f"a batch takes up to {generator.budget / GIB:.2f} GiB"
            log.info("generation: %s; %s", description, size)
        answers = self._answers(task.prompts, task.tokenizer, task.max_new_tokens, must_stop)
        if not answers:
            return []
        with fork_rng(self._group.device):  # The user's function may draw random numbers.
            return self._group.on_main(
                lambda: score_answers(task.metric, task.questions, answers, task.tokenizer)
            )

    def warm_up(self) -> None:
        """Run the most memory-hungry case: the longest prompts, with answers of full length."""
        if prompts := self.prompts:
            tokens = list(prompts.tokens.values())
            self._generator.warm_up(tokens, prompts.max_new_tokens, [torch.float32])
        if task := self.task:
            self._generator.warm_up(task.prompts, task.max_new_tokens, self._dtypes)

    def _answers(
        self,
        prompts: Sequence[Sequence[int]],
        tokenizer: PreTrainedTokenizerBase,
        max_new_tokens: int,
        must_stop: Callable[[], bool],
    ) -> list[Answer]:
        stop_ids, done, logged = set(end_tokens(self._generator.model)), 0, time.perf_counter()

        def log_progress(count: int) -> None:
            nonlocal done, logged
            if (done := done + count) < len(prompts) and time.perf_counter() > logged + LOG_EVERY_S:
                logged = time.perf_counter()
                log.info("generation: answered %d of %d", done, len(prompts))

        tokens = self._generator.generate(
            prompts, Decoding(max_new_tokens), stop_ids, lambda *_: must_stop(), log_progress
        )
        return [
            Detokenizer(tokenizer, prompt, stop_ids).finish(ids)
            for prompt, ids in zip(prompts, tokens or (), strict=False)
        ]
