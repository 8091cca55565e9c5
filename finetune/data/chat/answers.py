"""Work out the text that a model must generate after the generation prompt to give one answer."""

import json
import re
from functools import cached_property, lru_cache
from os.path import commonprefix

from finetune.data.chat import reasoning
from finetune.data.chat.markers import TAG, Markers
from finetune.data.chat.probes import ANSWER, ASSISTANT, CALLER, QUESTION, THOUGHT, TOOLS, USER
from finetune.data.chat.reasoning import BlockState, ThinkingBlock, find_thinking_block
from finetune.data.chat.render import TEMPLATE_FIX, Options, Renderer
from finetune.data.findings import Finding
from finetune.data.formats.messages import REASONING, Message
from finetune.utils.errors import BadRecord


def no_whitespace(text: str) -> str:
    """Remove all whitespace, which templates trim and add freely."""
    return "".join(text.split())


def contains_text(rendering: str, text: str) -> bool:
    """Return True if `rendering` contains `text` or its JSON escape, ignoring whitespace."""
    if text in rendering:
        return True
    quoted = (json.dumps(text, ensure_ascii=ascii_only)[1:-1] for ascii_only in (False, True))
    return any(no_whitespace(form) in no_whitespace(rendering) for form in (text, *quoted))


class AnswerRenderer:
    """Takes each answer from a rendering in which it is the last message.

    Many templates strip the reasoning of earlier answers. What a template strips from the last
    answer too is put back.
    """

    def __init__(self, renderer: Renderer, markers: Markers) -> None:
        self._renderer, self._markers = renderer, markers
        self._shows_reasoning = lru_cache(maxsize=256)(self._probe_shows_reasoning)

    @cached_property
    def block(self) -> ThinkingBlock | None:
        return find_thinking_block(self._renderer, self._markers)

    def complete(
        self, messages: list[Message], prompt: str, options: Options, findings: list[Finding]
    ) -> tuple[str, str]:
        """Return the text that follows `prompt` to give the last message, and its stop token or "".

        Reasoning that cannot be trained as given is reported in `findings`.
        """
        *history, answer = messages
        block, thought, content = self.block, answer.get(REASONING), answer["content"]
        thinking_off = self._block_prefix(prompt)[1] is BlockState.CLOSED
        is_native = (
            thought
            and not thinking_off
            and self._shows_reasoning(json.dumps(options.variables), "tool_calls" in answer)
        )
        shown = answer if is_native else reasoning.without_reasoning(answer)
        text, stop = self._render_whole(history, shown, prompt, options)

        if block and block.close_tag in content:
            if text.count(block.close_tag) > content.count(block.close_tag):
                text = block.without_empty(text)  # the content brings its own block
            if thinking_off and block.close_tag in block.without_empty(content):
                findings.append(Finding("reasoning_after_closed_block", self._thinking_switch))
        if thought and not (is_native and contains_text(text, thought)):
            if thinking_off:
                findings.append(Finding("thinking_is_off", self._thinking_switch))
            elif block:
                text = block.wrap(thought) + block.without_empty(text)
            else:
                findings.append(Finding("no_place_for_reasoning"))
        return block.continuation(prompt, text) if block else text, stop

    def is_same(self, prompt: str, rendered: str, expected: str) -> bool:
        """Return True if two answers differ only in whitespace or in an empty thinking block."""
        if rendered == expected or no_whitespace(rendered) == no_whitespace(expected):
            return True
        if not self.block or self._block_prefix(prompt)[1] is not BlockState.ABSENT:
            return False
        return no_whitespace(rendered) == no_whitespace(self.block.without_empty(expected))

    @cached_property
    def _thinking_switch(self) -> str:
        return reasoning.find_thinking_switch(self._renderer, self.block) if self.block else ""

    def _probe_shows_reasoning(self, variables: str, with_calls: bool) -> bool:
        answer = (CALLER if with_calls else ASSISTANT) | {REASONING: THOUGHT}
        options = Options(TOOLS if with_calls else None, json.loads(variables))
        return THOUGHT in self._renderer.probe([USER, answer], options)

    def _block_prefix(self, prompt: str) -> tuple[str, BlockState]:
        return self.block.block_prefix(prompt) if self.block else ("", BlockState.ABSENT)

    def _render_whole(
        self, history: list[Message], answer: Message, prompt: str, options: Options
    ) -> tuple[str, str]:
        """Return the answer's text and stop token, with any content that the template strips."""
        content = answer["content"]
        text, stop = self._render_answer(history, answer, prompt, options)
        if contains_text(text, content):
            return text, stop
        # The template strips some of the content, usually its reasoning, so render a placeholder.
        stand_in = answer | {"content": ANSWER}
        if ANSWER not in self._render_answer(history, stand_in, prompt, options)[0]:
            raise BadRecord(f"the chat template leaves an answer's text out. {TEMPLATE_FIX}")
        return self._render_answer(history, stand_in, prompt, options, content)

    def _render_answer(
        self,
        history: list[Message],
        answer: Message,
        prompt: str,
        options: Options,
        content: str = ANSWER,
    ) -> tuple[str, str]:
        """Render `answer` from after its role's header, with `content` for its placeholder."""
        render, header = self._renderer.render, prompt.removesuffix(self._block_prefix(prompt)[0])
        rendering = render([*history, answer], options).replace(ANSWER, content)
        if not rendering.startswith(header):
            # The template rewrites this history once it has an answer. An answer renders the same
            # after any question, so a probe's question stands in for the history.
            rendering = render([USER, answer], options).partition(QUESTION)[2]
            rendering = rendering.replace(ANSWER, content)
            prompt = render([USER], options, generation_prompt=True).partition(QUESTION)[2]
            header = prompt.removesuffix(self._block_prefix(prompt)[0])
            if not rendering.startswith(header):
                other = render([USER, ASSISTANT], options).partition(QUESTION)[2]
                header = _common_prefix(rendering, header, other)
        return self._markers.cut_at_stop(rendering[len(header) :])


def _common_prefix(first: str, *others: str) -> str:
    """Return the longest common prefix that does not end inside a tag."""
    end = len(commonprefix([first, *others]))  # noqa: RUF071
    split = (tag.start() for tag in re.finditer(TAG, first) if tag.start() < end < tag.end())
    return first[: next(split, end)]
