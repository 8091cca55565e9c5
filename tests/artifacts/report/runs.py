"""Histories and run folders with chosen scores and losses, made without training."""

import json
from pathlib import Path

from finetune.artifacts.history import History
from finetune.artifacts.report.summary import summarize
from finetune.artifacts.run_record import write_record
from finetune.config import apply_overrides
from finetune.utils.text import to_jsonl
from tests.support import ROOT

STORED = ROOT / "tests/artifacts/checkpoint"
RECORD = json.loads((STORED / "format-2/run.json").read_text())
MARKUP = '</div><script>alert(1)</script><img src=x> & {{ 7 * 7 }} $x^$ "é"'


def answers(scores, unfinished=0, question="question"):
    return [
        {
            "where": f"/data/sums.jsonl:{line}",
            "prompt": f"{question} {line}",
            "reference": f"reference {line}",
            "answer": f"answer {line} with {score}",
            "finished": line > unfinished,
            "score": score,
            "error": "KeyError: 'total'" if score is None else None,
        }
        for line, score in enumerate(scores, 1)
    ]


def right(count, total=60):
    return [1.0] * count + [0.0] * (total - count)


def history(before=None, after=None, losses=(2.0, 1.0), metric="number", **keys):
    """Return a history with a step for each loss after the first. `keys` go to `answers`."""
    records = [{"step": step, "eval/loss": loss} for step, loss in enumerate(losses)]
    for record in records[1:]:
        record |= {"train/loss": record["eval/loss"], "train/lr": 1e-4, "train/grad_norm": 1.0}
    made = History(records, step=len(losses) - 1)
    if after is not None:
        sides = {"before": answers(before, **keys), "after": answers(after, **keys)}
        made.task = {"metric": metric, "step": made.step, **sides}
        for record, scores in ((records[0], before), (records[-1], after)):
            if scores:
                record["eval/score"] = sum(filter(None, scores)) / len(scores)
    return made


def summary_of(made, status="finished"):
    stored = {key: RECORD["summary"][key] for key in ("choices", "data")}
    return {"status": status, **summarize(made), **stored}


def config_with(*overrides):
    return apply_overrides({"model.name": "model", "data.train": "data.jsonl"}, overrides)


def write_run(name, made, *overrides, status="finished", **identity):
    Path(name).mkdir(parents=True)
    Path(name, "metrics.jsonl").write_text(to_jsonl(made.records))
    summary = None if status == "started" else summary_of(made, status)
    settings = config_with(*overrides).model_dump(mode="json", exclude={"output"})
    write_record(Path(name), status, summary, settings, RECORD["identity"] | identity)
