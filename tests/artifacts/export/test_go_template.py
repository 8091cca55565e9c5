import pytest

from finetune.artifacts.export.go_template import quote, translate
from finetune.data.chat.template import ChatTemplate
from finetune.utils.errors import InputError
from tests.data.chat.conversations import published, stand_in_tokenizer
from tests.data.support import chat

TURNS = "{%% for m in messages %%}<|{{ m.role }}|>%s<|end|>{%% endfor %%}<|assistant|>"
SYSTEM = {"role": "system", "content": "\tSay {{ .Prompt }} "}


def jinja(source):
    return ChatTemplate(stand_in_tokenizer(source), source)


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "gemma3", "phi3", "cohere", "gemma"])
def test_a_published_template_gives_the_same_prompts(name):
    template, limits = translate(original := jinja(published(name)))
    assert all("no tools" in limit for limit in limits)
    assert (template.with_system is None) == (name == "gemma")
    for count in (1, 3, 9):
        messages = chat(*(f" text {i}\n" for i in range(count)))["messages"]
        for opening in ([], [SYSTEM])[: 1 + bool(template.with_system)]:
            assert template.render(opening + messages) == original.prompt(opening + messages)


def test_a_system_message_may_move_to_the_last_question():
    source = (
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>"
        "{{ messages[0].content + '/' if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}<|end|>{% endfor %}<|assistant|>"
    )
    template, limits = translate(jinja(source))
    messages = [{"role": "system", "content": "S"}, *chat("a", "b", "c")["messages"]]
    expected = "<|user|>a<|end|><|assistant|>b<|end|><|user|>S/c<|end|><|assistant|>"
    assert (template.render(messages), limits) == (expected, [])


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (TURNS % "{{ loop.index }}. {{ m.content }}", ["after the first turn", "3. Yes", "5. Yes"]),
        (published("qwen3"), ["after an answer with reasoning", "I recall it."]),
        (published("qwen2_5"), ["has no tools"]),
    ],
    ids=["numbered turns", "reasoning", "tools"],
)
def test_what_cannot_be_expressed_is_named(source, said):
    _, limits = translate(jinja(source))
    assert any(all(part in limit for part in said) for limit in limits), limits


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{{ m.content | tojson }}", "for a single message, training has"),
        ("{{ m.content }}{{ m.content if m.role == 'user' }}", "each message once"),
    ],
)
def test_a_template_that_changes_a_single_message_is_refused(content, said):
    with pytest.raises(InputError, match=said):
        translate(jinja(TURNS % content))


def test_a_literal_holds_nothing_that_ends_or_changes_a_modelfiles_value():
    assert quote('"""\n\\ é\u00a0\r') == r'"\"\"\"\n\\ é\U000000a0\U0000000d"'
