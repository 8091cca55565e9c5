"""Name the best of several runs, and say how far that can be trusted."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from finetune.artifacts.report.regression import MIN_RISE, scored_nothing
from finetune.artifacts.report.results import Result
from finetune.artifacts.report.task import Json
from finetune.artifacts.report.verdict import Tone, Verdict
from finetune.evaluate.statistics import compare_scores, format_p_value, format_score

SCORE, LOSS = "eval/score", "eval/loss"


class Ranking(NamedTuple):
    order: list[Result]  # the finished runs that have a held-out figure, the best first
    metric: str  # SCORE or LOSS
    caveats: list[str]  # why the runs' figures are not comparable
    lead: Json | None  # of the best run over the next

    @property
    def best(self) -> Result | None:
        return self.order[0] if self.order else None


def rank(results: Sequence[Result]) -> Ranking:
    """Rank by the final task score if all runs have the same metric, and else by held-out loss.

    The loss also decides between equal scores.
    """
    runs = [
        run for run in results if run.status == "finished" and (run.task or _loss(run) < math.inf)
    ]
    metrics = {run.task and run.task["metric"] for run in runs}
    if len(metrics) == 1 and None not in metrics:
        order = sorted(runs, key=lambda run: (-_task(run)["after"]["score"], _loss(run)))
        metric, caveats = SCORE, _why_scores_differ(runs)
    else:
        order = sorted((run for run in runs if _loss(run) < math.inf), key=_loss)
        metric, caveats = LOSS, _why_losses_differ(order)
        if len(metrics) > 1:
            caveats.append("The runs differ in eval.metric, so their scores are not comparable.")
    return Ranking(order, metric, caveats, _lead(order, metric) if len(order) > 1 else None)


def _task(run: Result) -> Json:
    assert run.task
    return run.task


def _loss(run: Result) -> float:
    return math.inf if (loss := run.last(LOSS)) is None else loss


def _differ(runs: Sequence[Result], trait: Callable[[Result], Any]) -> bool:
    return any(trait(run) != trait(runs[0]) for run in runs)


def _why_scores_differ(runs: Sequence[Result]) -> list[str]:
    if not _differ(runs, _scored_examples):
        return []
    return [
        "The scores are not comparable, as the runs were scored on different examples or prompts. "
        "Score them on one file with `finetune eval RUN --data FILE`."
    ]


def _scored_examples(run: Result) -> str:
    return _task(run)["examples_digest"]


def _why_losses_differ(runs: Sequence[Result]) -> list[str]:
    caveats = []
    if _differ(runs, _loss_function):
        caveats.append(
            "The losses are not comparable, as the runs differ in their objective or its "
            "settings. Compare them by eval.metric."
        )
    if _differ(runs, lambda run: run.identity.get("rows")) and _differ(runs, _held_out_tokens):
        caveats.append(
            "The losses are not comparable, as the runs held out different examples or tokens. "
            "Give them one data.eval, and compare different tokenizers by eval.metric."
        )
    return caveats


def _loss_function(run: Result) -> Any:
    config = run.config
    weights = config.preference.desirable_weight, config.preference.undesirable_weight
    distillation = config.distill.teacher, config.distill.temperature
    return config.train.objective, config.beta, config.margin, weights, distillation


def _held_out_tokens(run: Result) -> Any:
    """Return what decides the held-out tokens. The seed draws them if no file is named."""
    data = run.config.data
    digests = [source["tokens"] for source in run.identity.get("sources", ())]
    counts = [(source["examples"], source["tokens"]) for source in run.summary.get("data", ())]
    if data.eval:
        return digests[len(data.train) :], counts[len(data.train) :], data.train_on
    draw = run.config.train.seed, data.eval_fraction, data.max_examples
    return digests, counts, data.train_on, draw


def _lead(order: Sequence[Result], metric: str) -> Json:
    """Compare the best run with the next. The `outcome` is `better`, `noise` or `untested`."""
    best, second = order[:2]
    lead: Json = {"over": second.name, "outcome": "untested"}
    if metric == LOSS:
        difference = _loss(second) - _loss(best)
        return (
            lead
            | {"difference": difference}
            | ({"outcome": "noise"} if difference < MIN_RISE else {})
        )
    if _differ([best, second], _scored_examples):
        return lead | {
            "difference": _task(best)["after"]["score"] - _task(second)["after"]["score"]
        }
    comparison = compare_scores(_task(second)["scores"], _task(best)["scores"])
    return lead | {key: value for key, value in comparison.items() if key != "text"}


def judge(ranking: Ranking, results: Sequence[Result]) -> Verdict:
    """Put a ranking of `results` into words."""
    if not (best := ranking.best):
        is_pending = any(run.status in ("waiting", "started", "stopped") for run in results)
        if any(run.status == "finished" for run in results):
            fix = "Set data.eval or data.eval_fraction."
            return Verdict("neutral", "No finished run has a held-out figure", [fix])
        return Verdict("neutral" if is_pending else "bad", "No run has finished", [])
    statements = [*ranking.caveats, _describe_best(ranking), *_describe_lead(ranking)]
    statements += _describe_earlier_peak(ranking)
    if warning := best.summary.get("warning"):
        first_sentence = warning.partition(". ")[0].removesuffix(".")
        statements.append(f"Even this run has a warning. {first_sentence}.")
    if failed := best.summary.get("parity", {}).get("failed"):
        statements.append(f"It failed {failed} of its parity checks.")
    if left_out := len(results) - len(ranking.order):
        statements.append(
            f"Not ranked: {left_out} of {len(results)} runs, which did not finish or have no "
            "held-out figure."
        )
    tone: Tone = "neutral"
    if failed or best.summary.get("got_worse") or (best.task and scored_nothing(best.task)):
        tone = "bad"
    elif ranking.lead and ranking.lead["outcome"] == "better" and not (ranking.caveats or warning):
        tone = "good"
    return Verdict(tone, best.name, statements)


def _describe_best(ranking: Ranking) -> str:
    best = ranking.order[0]
    if ranking.metric == LOSS:
        return f"It has the lowest final held-out loss, {_loss(best):.4f}."
    task = _task(best)
    score = format_score(task["after"]["score"], task["metric"])
    before = task["before"] and format_score(task["before"]["score"], task["metric"])
    return f"It has the highest final score, {score}" + (
        f" ({before} before training)." if before else "."
    )


def _describe_earlier_peak(ranking: Ranking) -> list[str]:
    """Name the best earlier evaluation of any ranked run, if it beats the winner's last one."""
    metric, sign = ranking.metric, 1 if ranking.metric == SCORE else -1
    earlier = [
        (sign * record[metric], record["step"], run)
        for run in ranking.order
        for record in run.records[:-1]
        if record["step"] and record.get(metric) is not None
    ]
    if ranking.caveats or not earlier or (final := ranking.order[0].last(metric)) is None:
        return []
    value, step, run = max(earlier, key=lambda entry: entry[:2])
    if value - sign * final <= (0 if metric == SCORE else MIN_RISE):
        return []
    figure = format_score(value, _task(run)["metric"]) if metric == SCORE else f"{-value:.4f}"
    statement = f"{run.name} did better before its end: {figure} at step {step:,}"
    if run.config.keeps_best:
        return [f"{statement}, which `finetune export --best` takes."]
    return [f"{statement}. checkpoint.keep_best=true would keep such a step."]


def _describe_lead(ranking: Ranking) -> list[str]:
    if not (lead := ranking.lead) or ("p_value" not in lead and ranking.caveats):
        return []
    subject = f"Its lead over {lead['over']}"
    if ranking.metric == LOSS:
        doubt = "is small enough to be noise"
        if lead["outcome"] != "noise":
            doubt = "was not tested for noise, which needs eval.metric"
        return [f"{subject}, {lead['difference']:.4f}, {doubt}."]
    if not lead["difference"]:
        return [f"{lead['over']} has the same score, so the held-out loss decided."]
    chance = format_p_value(lead["p_value"])
    counts = f"better on {lead['improved']:,} examples and worse on {lead['worsened']:,} ({chance})"
    finding = "may be noise" if lead["outcome"] == "noise" else "is more than chance explains"
    return [f"{subject} {finding}: it is {counts}."]
