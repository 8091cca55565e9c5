"""Draw the README's picture from the folder of `finetune compare --stock-half`.

python benchmarks/loss_picture.py runs/neox-compare docs/loss.svg
"""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from finetune.artifacts.history import read_metrics
from finetune.artifacts.report.charts import STYLE, Chart, plot

RUNS = {"finetune": "fast", "stock bf16": "stock-bf16", "stock fp32": "fp32"}
CHARTS = (
    Chart("Held-out loss", {"eval/loss": ""}),
    Chart("Gradient's cosine with fp32's", {"parity/grad_cosine": ""}),
)


def draw(folder: Path, picture: Path) -> None:
    runs = {title: read_metrics(folder / name) for title, name in RUNS.items()}
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 2.6), layout="constrained")
        for axes, chart in zip(figure.subplots(1, len(CHARTS)), CHARTS, strict=True):
            plot(axes, chart, runs)
            axes.set_title(chart.title)
        figure.axes[0].legend()
        figure.savefig(picture, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("picture", type=Path)
    draw(**vars(parser.parse_args()))
