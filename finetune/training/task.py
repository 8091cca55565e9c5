"""The held-out questions that `eval.metric` scores, and their scores in a run's history."""

import logging
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from finetune.artifacts.history import History, Metrics, TaskResults
from finetune.artifacts.run_folder import resolved_settings
from finetune.config import Config
from finetune.evaluate.metrics import Metric, load_metric
from finetune.evaluate.questions import Question, choose_exchanges, questions_of
from finetune.evaluate.scored import ScoredAnswer
from finetune.evaluate.statistics import format_score, summarize_answers
from finetune.training.inputs import Inputs
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

KEY = "eval.metric"
SETTINGS = ("metric", "max_examples", "max_new_tokens")  # Scores compare only if these agree.
MAX_SHARE_TOO_LONG = 0.05


class Task(NamedTuple):
    name: str
    metric: Metric
    questions: list[Question]
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int

    @property
    def prompts(self) -> list[list[int]]:
        return [question.prompt for question in self.questions]


def load_task(inputs: Inputs) -> Task | None:
    """Return the run's task, after checking that the metric can score its held-out examples."""
    config, tokenizer = inputs.config, inputs.tokenizer
    needs = {KEY: config.eval.metric, "eval.patience": config.eval.patience}
    needs["checkpoint.keep_best"] = config.checkpoint.keep_best
    if not inputs.corpus.eval and (key := next((key for key in needs if needs[key]), None)):
        raise InputError(
            f"{key} needs held-out data. Set data.eval or data.eval_fraction."
        ).shared()
    if not (name := config.eval.metric):
        return None
    with inputs.group.sharing_errors():
        metric, limit = load_metric(name, KEY), config.eval.max_examples
        examples, seed = inputs.corpus.eval.examples, config.train.seed
        exchanges = choose_exchanges(examples, inputs.data, tokenizer, limit, seed, KEY)
        questions = questions_of(exchanges, inputs.data)
        metric.check(questions)
    log.info("%s: %s, on %d held-out examples", KEY, name, len(questions))
    too_long = [e.answer_tokens for e in exchanges if e.answer_tokens > config.eval.max_new_tokens]
    if len(too_long) > MAX_SHARE_TOO_LONG * len(questions):
        log.warning(
            "eval.max_new_tokens: %d of the %d reference answers do not fit in %d tokens. "
            "Set it to %d",
            *(len(too_long), len(questions), config.eval.max_new_tokens, max(too_long)),
        )
    return Task(name, metric, questions, tokenizer, config.eval.max_new_tokens)


def record_scores(history: History, name: str, step: int, answers: list[ScoredAnswer]) -> Metrics:
    """Keep an evaluation's answers in `history`, log its score, and return its metrics."""
    results = history.task or TaskResults(metric=name, step=0, before=[], after=[])
    results["after" if step else "before"], results["step"] = answers, step
    history.task = results
    summary = summarize_answers(answers)
    unfinished = summary["unfinished"]
    note = f"; {unfinished} of {len(answers)} answers never stopped" if unfinished else ""
    log.info("step %d: score %s%s", step, format_score(summary["score"], name), note)
    return {"eval/score": summary["score"], "eval/unfinished": unfinished / len(answers)}


def set_aside_other_scores(history: History, before: Config, config: Config) -> None:
    """Rename the scores of a resumed run that now scores differently, so that none is compared."""
    old, new = (resolved_settings(each)["eval"] for each in (before, config))
    changed = [name for name in SETTINGS if old[name] != new[name]]
    if not (history.task and changed):
        return
    history.task = None
    for record in history.records:
        if "eval/score" in record:
            record["eval/earlier_score"] = record.pop("eval/score")
    log.warning(
        "eval.%s has changed, so the scores so far are kept as eval/earlier_score, and no longer "
        "decide the best step",
        changed[0],
    )
