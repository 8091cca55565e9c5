"""A chat template's thinking block: the tags, such as <think>, between which the model reasons."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from finetune.data.chat.markers import TAG, Markers
from finetune.data.chat.probes import ANSWER, ASSISTANT, QUESTION, THOUGHT, USER
from finetune.data.chat.render import Options, Renderer
from finetune.data.formats.messages import REASONING, Message

_TAG_NAME = r"[\w:|-]*(?:think|thought|reason)[\w:|-]*"
_MAX_PREFIX_CHARACTERS = 200


class BlockState(Enum):
    """The state in which a generation prompt leaves the thinking block."""

    ABSENT = "absent"
    OPEN = "open"
    CLOSED = "closed"  # which is how a template turns thinking off


@dataclass(frozen=True)
class ThinkingBlock:
    """A block's opening and closing tags, each with the whitespace that the template gives it."""

    opening: str
    closing: str

    @property
    def open_tag(self) -> str:
        return self.opening.strip()

    @property
    def close_tag(self) -> str:
        return self.closing.strip()

    @cached_property
    def _empty(self) -> str:
        return rf"(?:{re.escape(self.open_tag)}\s*)?{re.escape(self.close_tag)}\s*"

    def wrap(self, reasoning: str) -> str:
        return self.opening + reasoning.strip() + self.closing

    def without_empty(self, text: str) -> str:
        """Remove the block from the start of `text` if it holds no reasoning."""
        return re.sub(rf"\A\s*{self._empty}", "", text)

    def block_prefix(self, prompt: str) -> tuple[str, BlockState]:
        """Return the part of the block with which `prompt` ends, and the state that this leaves."""
        end = prompt[-_MAX_PREFIX_CHARACTERS:]
        if match := re.search(rf"{self._empty}\Z", end):
            return match[0], BlockState.CLOSED
        if match := re.search(rf"{re.escape(self.open_tag)}\s*\Z", end):
            return match[0], BlockState.OPEN
        return "", BlockState.ABSENT

    def continuation(self, prompt: str, turn: str) -> str:
        """Return what the model must generate after `prompt` so that its turn reads `turn`.

        `turn` starts after the role's header. The prompt may have written the start of the block
        already. If it leaves the block open and `turn` has none, it is closed before the answer.
        """
        prefix, state = self.block_prefix(prompt)
        if turn.startswith(prefix):
            return turn[len(prefix) :]
        if state is BlockState.CLOSED:
            return self.without_empty(turn)
        if (opened := turn.lstrip()).startswith(self.open_tag):
            return opened[len(self.open_tag) :].removeprefix(prefix[len(self.open_tag) :])
        return turn if self.close_tag in turn else self.closing + turn


INLINE = ThinkingBlock("<think>\n", "\n</think>\n\n")


def inline_reasoning(message: Message, block: ThinkingBlock | None) -> Message:
    """Move a message's reasoning to the start of its content, in the template's block if any."""
    if REASONING not in message:
        return message
    content = (block or INLINE).wrap(message[REASONING]) + message["content"]
    return without_reasoning(message) | {"content": content}


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != REASONING}


def find_thinking_block(renderer: Renderer, markers: Markers) -> ThinkingBlock | None:
    """Find the block's tags around rendered reasoning, in the generation prompt, or in the source.

    Return None if there are none. The template may still render reasoning as a message or channel.
    """
    tag = f"(?:{markers.pattern.pattern}|{TAG})"
    exchange = renderer.probe([USER, ASSISTANT])
    if renderer.dialect.reasoning_key:
        before, _, after = renderer.probe_reasoning().partition(THOUGHT)
        starts = [match.start() for match in re.finditer(tag, before)]
        if starts and (closing := re.match(rf"\s*{tag}\s*", after)):
            block = ThinkingBlock(before[starts[-1] :], closing[0])
            opens_any_answer = exchange.partition(ANSWER)[0].endswith(block.opening)
            ends_any_turn = exchange.partition(QUESTION)[2].lstrip().startswith(block.close_tag)
            is_usable = not (opens_any_answer or ends_any_turn or QUESTION in block.opening)
            return block if is_usable else None
    for variables in renderer.thinking_variants:
        prompt = renderer.probe([USER], Options(None, variables), generation_prompt=True)
        header = prompt.rpartition(QUESTION)[2]
        if match := re.search(rf"({tag}{_TAG_NAME}\s*)({tag}\s*)\Z", header, re.IGNORECASE):
            return ThinkingBlock(match[1], match[2])
        opened = re.search(rf"{tag}\s*\Z", header)
        if opened and (closing_tag := _closing_tag(opened[0].strip(), renderer, markers)):
            return ThinkingBlock(opened[0], closing_tag)
    if match := re.search(rf"([<\[])/({_TAG_NAME})([>\]])", renderer.text, re.IGNORECASE):
        return ThinkingBlock("".join(match.groups()), match[0])
    return None


def _closing_tag(opening: str, renderer: Renderer, markers: Markers) -> str | None:
    """Return the tag that closes `opening`, or None if `opening` starts no thinking block."""
    if "/" in opening:
        return None
    ending = re.sub("(?i)begin|start", lambda word: "END" if word[0].isupper() else "end", opening)
    guess = ending if ending != opening else f"{opening[0]}/{opening[1:]}"
    before, _, after = renderer.probe([USER, ASSISTANT]).partition(ANSWER)
    if not re.search(_TAG_NAME, opening, re.IGNORECASE):
        # A tag of any other name counts if the template has its closing tag, but not after answers.
        is_known = guess in renderer.text and guess not in after
        return guess if is_known and opening not in before.partition(QUESTION)[0] else None
    if written := re.search(rf"{re.escape(opening)}\s*({TAG})\s*\Z", before):
        return written[1]
    named = (t for t in re.findall(TAG, renderer.text) if re.search(_TAG_NAME, t, re.IGNORECASE))
    known = (tag for tag in (guess, *named) if tag in renderer.text or markers.pattern.match(tag))
    return next((tag for tag in known if tag != opening), guess)


def find_thinking_switch(renderer: Renderer, block: ThinkingBlock) -> str:
    """Return the variable that keeps the prompt from closing the block, or "" if none does."""

    def is_closed(name: str, value: bool) -> bool:
        prompt = renderer.probe([USER], Options(None, {name: value}), generation_prompt=True)
        return block.block_prefix(prompt)[1] is BlockState.CLOSED

    names = (name for variables in renderer.thinking_variants for name in variables)
    return next((n for n in names if is_closed(n, False) and not is_closed(n, True)), "")
