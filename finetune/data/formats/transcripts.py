"""Find the prompt in two plain texts that share their start, as those of Anthropic's HH data do."""

import re
from os.path import commonprefix

from finetune.data.formats.messages import Message
from finetune.utils.errors import BadRecord

_OPENING = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_ROLES = {"Human": "user", "Assistant": "assistant"}
# The start of a word, with the space before it, or of a tag. A prompt must not end in either.
_UNFINISHED = re.compile(r"(?: *\w*|<[^\s<>]*)\Z")
_MAX_UNFINISHED = 64  # characters


def is_transcript(text: str) -> bool:
    """Return True for a dialogue whose turns open with `Human:` and `Assistant:`."""
    return bool(_OPENING.match(text)) and "\n\nAssistant:" in text


def transcript_messages(text: str) -> list[Message]:
    parts = _SPEAKER.split(text)[1:]
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[speaker], "content": said.strip()} for speaker, said in turns]


def shared_prompt(chosen: str, rejected: str) -> str:
    """Return the start that both texts share, up to a transcript's last speaker or a whole word."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    if is_transcript(chosen) and is_transcript(rejected):
        speakers = list(_SPEAKER.finditer(shared))
        if not speakers or speakers[-1][1] != "Assistant":
            raise BadRecord(
                "the two sides differ in a Human turn, so they answer different prompts. Mend one."
            )
        return shared[: speakers[-1].end()]
    unfinished = _UNFINISHED.search(shared, max(len(shared) - _MAX_UNFINISHED, 0))
    return shared[: unfinished.start()] if unfinished else shared
