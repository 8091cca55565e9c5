"""Render a page from this folder's templates. Every value is escaped but the charts' SVG."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from finetune.utils.durable import replace_text
from finetune.utils.text import printable, redact


def write_html(path: Path, template: str, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader("finetune.artifacts.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    replace_text(path, printable(redact(environment.get_template(template).render(**values))))
