"""The report of `finetune compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.artifacts.report.charts import Records
from finetune.artifacts.report.page import write_page
from finetune.artifacts.report.summary import describe_path
from finetune.config import Config


def comparison_table(report: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        ("", "held-out loss in fp32", "parity", "tokens/s", "reserved GiB", "rows at once", "path")
    ]
    for name, run in report["runs"].items():
        parity, memory = run.get("parity"), run.get("memory")
        rows.append(
            (
                name,
                f"{run['held_out_loss']:.4f}",
                f"passed {parity['checks'] - parity['failed']} of {parity['checks']}"
                if parity
                else "-",
                f"{run['tokens_per_s']:,.0f}",
                f"{memory['reserved_gib']:.2f}" if memory else "-",
                str(run["choices"]["micro_batch_size"]),
                describe_path(run["choices"]),
            )
        )
    return rows


def write_comparison_report(
    path: Path, config: Config, report: dict[str, Any], curves: Mapping[str, Records]
) -> None:
    """The first run is the fast path, whose choices are shown."""
    fast = next(iter(report["runs"].values()))
    write_page(
        path,
        config,
        title=f"Comparison {path.parent.name}",
        verdict=report["verdict"],
        tone="good" if report["passed"] and not fast.get("got_worse") else "bad",
        figures=comparison_table(report),
        runs=curves,
        choices=fast["choices"],
    )
