"""Find the part of an answer that is scored: what follows the reasoning, without template tags."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from finetune.data.chat.markers import TAG
from finetune.data.chat.probes import ANSWER, ASSISTANT, THOUGHT, USER
from finetune.data.chat.reasoning import INLINE
from finetune.data.chat.template import ChatTemplate
from finetune.data.formats.messages import REASONING, Message
from finetune.data.formats.records import Chat
from finetune.utils.errors import BadRecord

PROMPT_END_TOKENS = 16  # enough to hold a tag with which the prompt opens the reasoning


class FinalAnswers:
    """Knows `<think>` blocks, and whatever the tokenizer's chat template puts around an answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._blocks = {INLINE.open_tag: INLINE.close_tag}  # the tags around reasoning
        self._before = self._after = ""  # the text around an answer, such as a channel's header
        if tokenizer.chat_template:
            self._probe(ChatTemplate(tokenizer, tokenizer.chat_template))

    def extract(self, prompt: Sequence[int], text: str) -> str:
        """Return the final answer in `text`, or "" if its reasoning never ended."""
        last_ids = prompt[-PROMPT_END_TOKENS:]
        prompt_end = self._tokenizer.decode(last_ids, clean_up_tokenization_spaces=False).rstrip()
        text = text.strip().removesuffix(self._after)
        for opening, closing in self._blocks.items():
            if closing in text:
                text = text.rpartition(closing)[2]
            elif text.startswith(opening) or prompt_end.endswith(opening):
                return ""
        return (text.rpartition(self._before)[2] if self._before else text).strip()

    def _probe(self, template: ChatTemplate) -> None:
        before, _, after = _trained_text(template, ASSISTANT).partition(ANSWER)
        if block := template.answers.block:
            self._blocks[block.open_tag] = block.close_tag
            before = before.rpartition(block.close_tag)[2]
        else:  # The reasoning may be a message or a channel of its own.
            reasoned = _trained_text(template, ASSISTANT | {REASONING: THOUGHT})
            opening, _, rest = map(str.strip, reasoned.partition(THOUGHT))
            if opening and ANSWER in rest and (closing := re.match(TAG, rest)):
                self._blocks[opening] = closing[0]
        for stop in (*template.end_tokens, template.markers.eos):
            after = after.removesuffix(stop or "")
        self._before, self._after = before.strip(), after.strip()


def _trained_text(template: ChatTemplate, answer: Message) -> str:
    """Return what the model generates to give `answer`, or "" if the template refuses the probe."""
    try:
        return template.split(Chat([USER, answer], [False, True]), [])[0][1]
    except BadRecord:
        return ""
