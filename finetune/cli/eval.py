"""`finetune eval`: generate answers to held-out examples, score them, and compare with the base."""

import json
import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.cli.answerer import Answerer, StoredAnswerer
from finetune.cli.eval_data import EvalData, ModelFiles, count_trained_on
from finetune.config.schema import METRICS
from finetune.evaluate.answers import Decoding
from finetune.evaluate.metrics import Metric, load_metric, score_answers
from finetune.evaluate.questions import Exchange, Question, choose_exchanges, questions_of
from finetune.evaluate.scored import ScoredAnswer
from finetune.evaluate.statistics import (
    compare_scores,
    count_failures_as_worst,
    format_score,
    summarize_answers,
)
from finetune.evaluate.suggest import max_new_tokens_for, metric_for
from finetune.utils.durable import replace_text
from finetune.utils.errors import InputError
from finetune.utils.text import printable, table, to_jsonl

log = logging.getLogger(__name__)

MAX_LISTED = 20  # examples in each list of the JSON report; `--answers` has them all
MAX_SHOWN = 5  # examples in the text report
SHOWN_CHARACTERS = 150
_OUTCOME = ("answer", "finished", "score", "error")  # the fields that differ between two models

Report = dict[str, Any]


def evaluate(args: Namespace) -> Report:
    """Score the model, and with `--base` its base. All that needs no weights is checked first."""
    metric = load_metric(args.metric, "--metric") if args.metric is not None else None
    files = ModelFiles(args.run, args.base_model)
    if args.base:
        files.base_config()  # This fails early if the base model cannot be loaded.
    if args.data is None:
        found, key = files.held_out(args.overrides), "eval"
    else:
        found, key = files.other_data(args.data, args.overrides), "--data"
    if args.answers:
        _require_replaceable(args.answers, found)
    seed = files.run.config.train.seed if files.run else 0
    tokenizer = found.tokenizer
    exchanges = choose_exchanges(
        found.examples, found.data, tokenizer, args.max_examples, seed, key
    )
    questions = questions_of(exchanges, found.data)
    metric = metric or _default_metric(files, questions)
    metric.check(questions)
    decoding = Decoding(_answer_length(args.max_new_tokens, exchanges))
    overlap = count_trained_on(found, {(e.source, e.start) for e in exchanges})
    if overlap:
        log.warning("%s", _describe_overlap(overlap, len(questions)))

    model = StoredAnswerer(files.path, args.base_model, args.precision)
    scored = _score(model, metric, questions, found, decoding)
    lines: list[Report] = [dict(answer) for answer in scored]
    _write_answers(args.answers, lines)  # They outlive a failure of the base model.
    report: Report = {"source": str(files.path), "data": found.names, "metric": metric.name}
    report |= _summarize(scored)
    report |= {
        "max_new_tokens": decoding.max_new_tokens,
        "too_long": sum(e.answer_tokens > decoding.max_new_tokens for e in exchanges),
        "trained_on": overlap,
        "answers": str(args.answers) if args.answers else None,
        "lowest": _lowest(scored, metric),
    }
    if not args.base:
        return report
    log.info("--base: scoring the base model")
    base = _score(model.open_base(), metric, questions, found, decoding)
    for line, answer in zip(lines, base, strict=True):
        line["base"] = {name: value for name, value in answer.items() if name in _OUTCOME}
    _write_answers(args.answers, lines)
    scores = [[answer["score"] for answer in each] for each in (base, scored)]
    before, after = count_failures_as_worst(*scores)
    by_loss = (after - before).argsort(kind="stable")
    comparison = compare_scores(*scores)
    worse = [lines[index] for index in by_loss[: min(comparison["worsened"], MAX_LISTED)]]
    return report | {"base": _summarize(base), "comparison": comparison, "worse": worse}


def _default_metric(files: ModelFiles, questions: Sequence[Question]) -> Metric:
    if files.run and (name := files.run.config.eval.metric):
        log.info("metric: %s, the run's eval.metric", name)
        try:
            return load_metric(name, "eval.metric")
        except InputError as error:
            raise InputError(f"{error}\nOr pass --metric FILE.py:function.") from None
    if not (name := metric_for([question.reference for question in questions])):
        raise InputError(
            "--metric: the reference answers look like free-form text, so no metric is obvious. "
            f"Give {', '.join(METRICS)} or FILE.py:function."
        )
    log.info("metric: %s, which suits the reference answers; --metric sets another", name)
    return load_metric(name, "--metric")


def _answer_length(requested: int | None, exchanges: Sequence[Exchange]) -> int:
    if not requested:
        length = max_new_tokens_for(exchanges)
        log.info("answers: up to %d tokens, going by the references; see --max-new-tokens", length)
        return length
    if too_long := sum(exchange.answer_tokens > requested for exchange in exchanges):
        log.warning(
            "--max-new-tokens: %s of the %s reference answers do not fit in %d tokens",
            *(f"{too_long:,}", f"{len(exchanges):,}", requested),
        )
    return requested


def _score(
    model: Answerer,
    metric: Metric,
    questions: Sequence[Question],
    found: EvalData,
    decoding: Decoding,
) -> list[ScoredAnswer]:
    """Generate and score the answers, and free the model's memory."""
    # A model from elsewhere may not list the tokens with which its template ends an answer.
    vocab = model.tokenizer.get_vocab()
    stops = found.tokenizer.convert_ids_to_tokens(found.data.end_tokens)
    model.stop_ids |= {vocab[token] for token in stops if token in vocab}
    answers = model.answers(_prompts_for(model, questions, found.tokenizer), decoding)
    model.close()
    return score_answers(metric, questions, answers, found.tokenizer)


def _prompts_for(
    model: Answerer, questions: Sequence[Question], tokenizer: PreTrainedTokenizerBase
) -> list[list[int]]:
    """Return the prompts in the model's tokens. A base model spells new tokens out at length."""
    prompts = model.translate([question.prompt for question in questions], tokenizer)
    if (limit := model.max_positions) and (count := sum(len(ids) >= limit for ids in prompts)):
        log.warning("%d prompts fill this model's %d positions, and lose their start", count, limit)
        return [ids[-(limit * 3 // 4) :] if len(ids) >= limit else ids for ids in prompts]
    return prompts


def _summarize(scored: Sequence[ScoredAnswer]) -> Report:
    errors = [answer for answer in scored if answer["error"]][:MAX_LISTED]
    return summarize_answers(scored) | {"errors": errors}


def _lowest(scored: Sequence[ScoredAnswer], metric: Metric) -> list[ScoredAnswer]:
    """Return the worst answers. Full marks are 1, or for a user's function any higher score."""
    scores = {i: answer["score"] for i, answer in enumerate(scored) if answer["score"] is not None}
    full_marks = 1 if metric.name in METRICS else max([1.0, *scores.values()])
    short = sorted((i for i in scores if scores[i] < full_marks), key=scores.__getitem__)
    return [scored[index] for index in short[:MAX_LISTED]]


def _require_replaceable(path: Path, found: EvalData) -> None:
    """Refuse a path that cannot be written, and any file but an empty one or earlier answers."""
    try:
        folder = Path(os.path.realpath(path)).parent
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            raise InputError(f"--answers {path}: cannot write in {folder}. Give another place.")
        if not path.exists():
            return
        if any(path.samefile(file.path) for file in found.data.files):
            raise InputError(f"--answers {path}: that is one of the data files. Give another name.")
        if path.is_file():
            with path.open("rb") as file:
                if all(map(_is_answer_line, file)):
                    return
    except OSError as error:
        raise InputError(f"--answers {path}: {error.strerror}. Give a file to write.") from None
    raise InputError(
        f"--answers {path}: it exists, and holds no earlier answers. Give another name."
    )


def _is_answer_line(line: bytes) -> bool:
    try:
        return json.loads(line).keys() - {"base"} == ScoredAnswer.__required_keys__
    except (ValueError, AttributeError, RecursionError):
        return False


def _write_answers(path: Path | None, lines: Sequence[Report]) -> None:
    if path:
        replace_text(Path(os.path.realpath(path)), to_jsonl(lines))


def render(report: Report) -> str:
    metric = report["metric"]
    models = (
        {"base": report["base"], "fine-tuned": report} if "base" in report else {"model": report}
    )
    rows = [("", "score", "95% interval", "never stopped")]
    for name, result in models.items():
        score, low, high = (
            format_score(value, metric) for value in (result["score"], *result["interval"].values())
        )
        rows.append((name, score, f"{low} to {high}", f"{result['unfinished']:,}"))
    title = f"{metric}, on {report['examples']:,} examples of {', '.join(report['data'])}:"
    parts = [f"{title}\n{table(rows)}"]
    if "base" in report:
        parts.append(_describe_comparison(report["comparison"], metric))
    if examples := (report.get("worse") or report["lowest"])[:MAX_SHOWN]:
        worse = report["comparison"]["worsened"] if report.get("worse") else None
        parts.append(f"Got worse ({len(examples)} of {worse:,}):" if worse else "Lowest scores:")
        parts += [_describe_example(example, metric) for example in examples]
    if notes := _notes(report, models):
        parts.append("\n".join(notes))
    return printable("\n\n".join(parts))


def _describe_comparison(comparison: Report, metric: str) -> str:
    difference, low, high = (
        ("+" if value > 0 else "") + format_score(value, metric).removesuffix("%")
        for value in (comparison["difference"], *comparison["interval"].values())
    )
    unit = " points" if metric in METRICS else ""
    return f"Difference: {difference}{unit} (95% interval: {low} to {high}).\n{comparison['text']}"


def _describe_example(example: Report, metric: str) -> str:
    rows = [(name, _ends(example[name])) for name in ("prompt", "reference")]
    answers = {"answer": example}
    if "base" in example:
        answers = {"base": example["base"], "fine-tuned": example}
    for name, answer in answers.items():
        score = "failed" if answer["score"] is None else format_score(answer["score"], metric)
        stop = "" if answer["finished"] else ", never stopped"
        rows.append((name, f"{_ends(answer['answer'])} ({score}{stop})"))
    return f"{example['where']}\n{table(rows)}"


def _ends(text: str) -> str:
    """Quote `text` on one line, without its middle if it is long."""
    half = SHOWN_CHARACTERS // 2
    return repr(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}")


def _notes(report: Report, models: dict[str, Report]) -> list[str]:
    total, limit, notes = report["examples"], report["max_new_tokens"], []
    if unfinished := report["unfinished"]:
        advice = (
            f"Raise --max-new-tokens: {report['too_long']:,} of the references are longer too."
            if 2 * report["too_long"] >= unfinished
            else "If they were on their way to an answer, raise --max-new-tokens. If they ramble, "
            "the model has not learned to stop: train it for longer, or at a higher train.lr."
        )
        notes.append(
            f"{unfinished:,} of {total:,} answers never stopped within {limit:,} tokens, and "
            f"were scored as far as they got. {advice}"
        )
    has_gain = "base" in report and report["comparison"]["difference"] > 0
    if has_gain and 2 * report["base"]["unfinished"] > total:
        notes.append(
            "Most of the base model's answers never stopped. Part of the gain may be that "
            "training taught the answers' form, and not the task."
        )
    for name, result in models.items():
        if result["failed"]:
            first = result["errors"][0]
            notes.append(
                f"{report['metric']} failed on {result['failed']:,} of {total:,} {name} answers, "
                f"which count as wrong. First, on {first['where']}: {first['error']}"
            )
    if report["trained_on"]:
        notes.append(f"{_describe_overlap(report['trained_on'], total)}.")
    if report["answers"]:
        notes.append(f"Every answer is in {report['answers']}.")
    return notes


def _describe_overlap(count: int, total: int) -> str:
    return (
        f"{count:,} of the {total:,} examples are in the run's training set, so the score looks "
        "better than it is"
    )
