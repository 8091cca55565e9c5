"""The metrics, which each score one answer, and the scoring of a model's answers with one."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from finetune.config.schema import METRICS, split_user_metric
from finetune.evaluate.answers import Answer
from finetune.evaluate.extract import chosen_letter, find_json, last_number
from finetune.evaluate.final_answer import FinalAnswers
from finetune.evaluate.questions import Question
from finetune.evaluate.scored import ScoredAnswer
from finetune.evaluate.user_function import ScoringError
from finetune.evaluate.user_metric import load_function
from finetune.utils.errors import InputError
from finetune.utils.text import quote_short

log = logging.getLogger(__name__)

MAX_PROMPT_CHARACTERS = 2000  # of the end of a prompt, which a `ScoredAnswer` keeps


class BuiltIn(NamedTuple):
    read: Callable[[str], Any]  # gives what is compared, or None if the text has no such thing
    needs: str  # names that thing


BUILT_IN = {
    "exact": BuiltIn(lambda text: text.strip() or None, "text"),
    "number": BuiltIn(last_number, "number"),
    "json": BuiltIn(find_json, "JSON object or array"),
    "choice": BuiltIn(chosen_letter, "option's letter, such as B"),
}


@dataclass(frozen=True)
class Metric:
    name: str
    key: str  # the config key or option that named it, for messages
    score: Callable[[str, Question], float]  # takes the final answer; may raise `ScoringError`

    def check(self, questions: Sequence[Question]) -> None:
        """Refuse references that no answer could match. A user's function needs no reference."""
        if not (metric := BUILT_IN.get(self.name)):
            return
        if unfit := [question for question in questions if metric.read(question.reference) is None]:
            raise InputError(
                f"{self.key}: {self.name} cannot score {len(unfit):,} of the {len(questions):,} "
                f"examples. The answer at {unfit[0].where} has no {metric.needs}: "
                f"{quote_short(unfit[0].reference)}. Mend the data, or choose another metric: "
                f"{', '.join(name for name in METRICS if name != self.name)} or FILE.py:function."
            )


def load_metric(name: str, key: str) -> Metric:
    """Return a built-in metric, or import the function of `FILE.py:function`. Errors name `key`."""
    if name == "json":
        return Metric(name, key, _share_of_fields)
    if name in BUILT_IN:
        read = BUILT_IN[name].read

        def matches(answer: str, question: Question) -> float:
            return float((given := read(answer)) is not None and given == read(question.reference))

        return Metric(name, key, matches)
    if not (file_and_function := split_user_metric(name)):
        raise InputError(
            f"{key}: {quote_short(name)} is no metric. Give {', '.join(METRICS)} or "
            "FILE.py:function."
        )
    return Metric(name, key, load_function(*file_and_function, key))


def score_answers(
    metric: Metric,
    questions: Sequence[Question],
    answers: Sequence[Answer],
    tokenizer: PreTrainedTokenizerBase,
) -> list[ScoredAnswer]:
    """Score what follows each answer's reasoning. An answer that never stopped is scored as it is.

    `tokenizer` is that of the questions. If the user's function fails, one warning says where.
    """
    final_answers, scored = FinalAnswers(tokenizer), []
    for question, answer in zip(questions, answers, strict=True):
        score, error = None, None
        try:
            score = metric.score(final_answers.extract(question.prompt, answer.text), question)
        except ScoringError as failure:
            error = str(failure)
        scored.append(
            ScoredAnswer(
                where=question.where,
                prompt=_prompt_end(question.prompt, tokenizer),
                reference=question.reference,
                answer=answer.text,
                finished=answer.finished,
                score=score,
                error=error,
            )
        )
    if failed := [answer for answer in scored if answer["error"]]:
        log.warning(
            "%s: %s failed on %s of %s answers, which count as wrong. The first is %s, to %s: %s",
            *(metric.key, metric.name, f"{len(failed):,}", f"{len(scored):,}"),
            *(quote_short(failed[0]["answer"]), failed[0]["where"], failed[0]["error"]),
        )
    return scored


def _prompt_end(prompt: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> str:
    text = tokenizer.decode(prompt[-MAX_PROMPT_CHARACTERS:], clean_up_tokenization_spaces=False)
    is_whole = max(len(prompt), len(text)) <= MAX_PROMPT_CHARACTERS
    return text if is_whole else "..." + text[3 - MAX_PROMPT_CHARACTERS :]


def _share_of_fields(answer: str, question: Question) -> float:
    """Return the share of the reference's fields that have the same value in the answer."""
    reference = find_json(question.reference)
    try:
        expected, given = _fields(reference), _fields(find_json(answer, type(reference)))
        right = sum(path in given and _equal(given[path], v) for path, v in expected.items())
    except RecursionError:
        return 0.0
    return right / len(expected)


def _fields(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    """Flatten objects, and arrays that hold objects. Any other array is the value of one field."""
    items: Any
    if isinstance(value, dict) and value:
        items = value.items()
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        items = enumerate(value)
    else:
        return {path: value}
    return {k: v for key, item in items for k, v in _fields(item, (*path, key)).items()}


def _equal(first: Any, second: Any) -> bool:
    """Compare JSON values, in which 1 equals 1.0 but not true."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first == second and isinstance(first, bool) == isinstance(second, bool)
