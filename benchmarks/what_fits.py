"""Print the table in docs/measurements.md of the most exact method that fits each model and GPU.

python benchmarks/what_fits.py
"""

from dataclasses import replace
from typing import Any

from finetune.bench.options import DEFAULTS, SHAPES
from finetune.bench.workload import architecture
from finetune.cli.plan import worst_case_planner
from finetune.config import apply_overrides, with_values
from finetune.memory.fit import BF16, EIGHT_BIT, LORA, OFFLOAD, QLORA
from finetune.memory.planner import Hardware
from finetune.utils.device import GIB

SIZES_GIB = (16, 24, 48, 80)
USABLE = 0.92  # a "48 GB" L40S has 44.4 GiB
METHODS: dict[str, dict[str, Any]] = {
    "full": {},
    "full, offload": OFFLOAD,
    "bf16": BF16,
    "bf16, 8-bit": BF16 | EIGHT_BIT,
    "bf16, offload": BF16 | OFFLOAD,
    "LoRA": LORA,
    "QLoRA": QLORA,
    "QLoRA, offload": QLORA | OFFLOAD,
}


def row(shape: str) -> list[str]:
    config = apply_overrides(DEFAULTS | {"memory.offload": "none"})
    planner = worst_case_planner(
        config, architecture(shape, config), Hardware(None, True, "bf16", 1)
    )
    methods = {name: with_values(config, keys) for name, keys in METHODS.items()}
    cells = []
    for size in SIZES_GIB:
        gpu = planner.hardware._replace(memory_bytes=int(USABLE * size * GIB))
        fitting = (n for n, c in methods.items() if replace(planner, config=c, hardware=gpu).fits)
        cells.append(next(fitting, "none"))
    return [shape, *cells]


if __name__ == "__main__":
    print("| model | " + " | ".join(f"{size} GiB" for size in SIZES_GIB) + " |")
    print("|---" * (1 + len(SIZES_GIB)) + "|")
    for name in list(SHAPES)[list(SHAPES).index("pythia-410m") :]:
        print("| " + " | ".join(row(name)) + " |")
