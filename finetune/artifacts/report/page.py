"""Fill in the page. Every value is escaped, except the charts, which hold no user's text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from finetune.artifacts.history import Sample
from finetune.artifacts.ownership import is_foreign
from finetune.artifacts.report.charts import Records, draw_charts
from finetune.config import Config
from finetune.utils.durable import replace_text
from finetune.utils.errors import RunError
from finetune.utils.redact import redact
from finetune.utils.text import printable


def write_page(
    path: Path,
    config: Config,
    *,
    title: str,
    verdict: str,
    tone: Literal["good", "bad", "neutral"],
    figures: Sequence[Sequence[str]],
    runs: Mapping[str, Records],
    choices: Mapping[str, Any],
    samples: Sequence[Sample] = (),
) -> None:
    """`figures` is a table whose first column has labels. A first row without one is its head."""
    environment = Environment(
        loader=PackageLoader("finetune.artifacts.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        title=title,
        config=config,
        verdict=verdict,
        tone=tone,
        figures=figures,
        charts=draw_charts(runs, config.limits),
        choices=choices,
        samples=samples,
        settings=yaml.safe_dump(
            config.model_dump(mode="json"), sort_keys=False, allow_unicode=True
        ),
    )
    if is_foreign(path):
        raise RunError(f"cannot write {path}: a file of yours has that name.")
    replace_text(path, printable(redact(page)))
