"""Where the package keeps its files."""

import os
from pathlib import Path

CACHE_VARIABLE = "FINETUNE_CACHE"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "finetune")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser()


def shipped_folder() -> Path:
    """The one that holds configs/ and data/: inside an installed wheel, else the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "shipped" if (package / "shipped").is_dir() else package.parent
