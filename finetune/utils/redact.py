"""Keep keys and tokens out of what a run prints and stores."""

import os
import re

VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
SHORTEST = 8  # a shorter value is no key, and would match ordinary text
HIDDEN = "[hidden]"
# The Hub's tokens, W&B's keys, and the login in a URL.
_KEYS = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}|(?<=://)[^/\s@]+(?=@)")


def redact(text: str) -> str:
    for variable in VARIABLES:
        if len(secret := os.environ.get(variable, "").strip()) >= SHORTEST:
            text = text.replace(secret, HIDDEN)
    return _KEYS.sub(HIDDEN, text)
