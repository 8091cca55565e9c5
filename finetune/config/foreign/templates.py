"""Translate chat templates, special tokens, and the names of messages' keys and roles."""

from collections.abc import Iterable

from finetune.config.foreign.ledger import Block
from finetune.config.roles import MESSAGE_KEYS, ROLE_ALIASES

CHATML = "<|im_start|>"
# The start of a template's name in axolotl or LLaMA-Factory, and a text that marks that format.
# The first match wins.
MARKERS = {
    ("chatml", "qwen", "smollm", "yi", "falcon_h1", "intern2", "lfm2", "mimo"): CHATML,
    ("llama3", "mllama"): "<|start_header_id|>",
    ("llama4",): "<|header_start|>",
    ("llama2", "mistral", "ministral", "pixtral"): "[INST]",
    ("gemma4",): "<|turn>",
    ("gemma",): "<start_of_turn>",
    ("phi4_mini", "phi_3", "zephyr", "glm4", "olmo"): "<|assistant|>",
    ("phi4",): "<|im_sep|>",
    ("phi",): "<|assistant|>",
    ("deepseek3", "deepseekr1", "deepseek_v3"): "<\uff5cAssistant\uff5c>",
    ("gpt_oss",): "<|channel|>",
    ("cohere", "command_a", "aya"): "<|START_OF_TURN_TOKEN|>",
    ("granite",): "<|start_of_role|>",
    ("alpaca",): "### Response:",
    ("vicuna",): "ASSISTANT:",
    ("default",): "Human: ",
}
NOT_A_CHAT = "no data set is put into a chat template"


def named_template(file: Block, name: str, template: str) -> None:
    """Carry over a template that the other trainer has built in, by way of its turn marker."""
    own = file.translation.facts.chat_template
    marker = next((text for starts, text in MARKERS.items() if template.startswith(starts)), None)
    if "data.chat_template" in file.translation.user:
        file.overridden(name, "data.chat_template")
    elif template == "chatml":
        file.carry(name, {"data.chat_template": "chatml"})
    elif own and marker and marker in own:
        note = "the model's own template has this format; its default system prompt may differ"
        file.carry(name, {"data.chat_template": "auto"}, note)
    elif own is not None and marker == CHATML:
        note = "the model has no template in this format; ChatML has no default system prompt"
        file.carry(name, {"data.chat_template": "chatml"}, note)
    else:
        if own is None:
            used = "the model's own is used, which could not be compared with it"
        elif own:
            used = f"the model's own is used, which {'differs' if marker else 'may differ'}"
        else:
            used = "the model has none, so `plain` is used"
        fix = "data.chat_template takes a Jinja file, or a model that has the template"
        file.drop(name, f"there is no template of this name: {used}. {fix}")


def jinja_template(file: Block, name: str) -> None:
    """Carry over a template that is spelled out, or is in a file."""
    translation, text = file.translation, file.get(name, str)
    if "{" in text and "data.chat_template" not in translation.user:
        if translation.template_text not in (None, text):
            file.drop(name, "a run has one chat template, and an earlier one is used")
            return
        translation.template_text, text = text, str(translation.template_path)
    file.carry(name, {"data.chat_template": text})


def add_tokens(file: Block, name: str, tokens: list[str]) -> None:
    if tokens:
        earlier = file.translation.values.get("data.special_tokens", [])
        file.carry(name, {"data.special_tokens": list(dict.fromkeys(earlier + tokens))})


def role_token(file: Block, name: str, is_chat: bool) -> None:
    """Account for a key such as `eos_token`, which gives a token another role in the tokenizer."""
    translation, token = file.translation, file.get(name, str)
    if token is None:
        return
    known = translation.facts.special_tokens
    template = translation.template_text or translation.facts.chat_template or ""
    if translation["data.chat_template"] == "chatml":
        template = "<|im_end|>"
    if known and known.get(name) == token:
        file.ignore(name, "it is the tokenizer's already")
    elif name == "eos_token" and is_chat and token in template:
        file.ignore(name, "the token with which the chat template ends an answer is a stop token")
    else:
        own = f"is {known.get(name) or 'unset'}" if known else "could not be compared with it"
        file.drop(name, f"the tokenizer keeps its own {name}, which {own}")


def message_key(file: Block, name: str, part: str) -> None:
    """Account for a key that says where a message has its role or its content."""
    _require_known(file, name, [file.get(name, str)], MESSAGE_KEYS[part], f"a message's {part}")


def role_names(file: Block, name: str, role: str) -> None:
    """Account for a key that says what the data calls a role."""
    _require_known(file, name, file.get_list(name), ROLE_ALIASES[role], f"the role {role}")


def fixed_column(file: Block, name: str, *known: str) -> None:
    """Account for a key that names a column which is found by its usual names only."""
    _require_known(file, name, [file.get(name, str)], known, "this")


def _require_known(
    file: Block, name: str, given: Iterable[str], known: tuple[str, ...], what: str
) -> None:
    if name not in file:
        return
    if all(text.lower() in known for text in given):
        file.ignore(name, "this name is recognized without a setting")
    else:
        file.drop(name, f"{what} is read only as {' or '.join(known)}; rename it in the data")
