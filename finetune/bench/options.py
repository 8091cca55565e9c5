"""What a benchmark can be asked for."""

import argparse

# The published architectures, as hidden size, layers and heads.
SHAPES = {
    "pythia-14m": (128, 6, 4),
    "pythia-70m": (512, 6, 8),
    "pythia-160m": (768, 12, 12),
    "pythia-410m": (1024, 24, 16),
    "pythia-1.4b": (2048, 24, 16),
    "pythia-2.8b": (2560, 32, 32),
    "pythia-6.9b": (4096, 32, 32),
    "pythia-12b": (5120, 36, 40),
    "neox-20b": (6144, 44, 64),
}
WARM_UP_STEPS = 2
DEFAULTS = {
    "model.name": "random",
    "data.train": "random",
    "train.batch_size": 32,
    "train.steps": 8,
}


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", choices=SHAPES, default="pythia-1.4b", help="the model")
    parser.add_argument(
        "--lengths",
        choices=("full", "mixed"),
        default="full",
        help="examples that each fill a row, or of all lengths up to that",
    )
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
