"""Read back the template's date and the Hub's commits that a run's first start pinned."""

import datetime
import json
from pathlib import Path
from typing import Any

from finetune.artifacts.checkpoint.store import STATE, Store
from finetune.config import Config
from finetune.data.pins import Pins


def stored_pins(config: Config) -> Pins | None:
    """Return the pins of the run in `config.output`, or None if a run there would start anew.

    A file that cannot be read is passed over here. Resuming verifies it, and says what is wrong.
    """
    run = Path(config.output).expanduser()
    store = Store(run / "checkpoints")
    try:
        states = [store.path(step) / STATE for step in reversed(store.steps())]
    except (OSError, ValueError):
        return None
    for path in (*states, run / "run.json"):
        try:
            values = json.loads(path.read_bytes())
            if values.get("status", "finished") == "finished":
                return pins_of(values["identity"], run)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
    return None


def pins_of(identity: dict[str, Any], run: Path) -> Pins:
    """A run of format 1 stored none. Its template saw the day on which it wrote its config."""
    if "pins" in identity:
        return Pins.model_validate(identity["pins"])
    if not (config := run / "config.yaml").is_file():
        return Pins()
    return Pins(template_date=datetime.date.fromtimestamp(config.stat().st_mtime))
