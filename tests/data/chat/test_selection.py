"""Named templates, and the variables and the date that a template gets."""

import copy
import datetime

import pytest

from finetune.config.schema import DataConfig
from finetune.data.chat.probes import USER
from finetune.data.chat.render import Dialect, Renderer
from finetune.data.load import load_data
from finetune.data.pins import Pins
from finetune.utils.errors import InputError
from tests.data.chat.conversations import TOOLS, Writer, published, stand_in_tokenizer
from tests.data.support import chat, encode, findings, jsonl, marked, write

ECHO = (
    "{{ note | tojson if note is defined }}"
    "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
)


def loaded(tokenizer, *records, pins=None, **config):
    """Return the tokenizer as a run would save it, the data, and the examples as text."""
    tokenizer = copy.deepcopy(tokenizer)
    data = load_data(DataConfig(train=write("d.jsonl", jsonl(*records)), **config), tokenizer, pins)
    assert not data.sources[0]["check"]["failed"]
    return tokenizer, data, [marked(tokenizer, *example[:2]) for example in data.train]


def test_chatml_adds_its_markers_and_stops_at_its_own(tokenizer):
    saved, data, shown = loaded(tokenizer, chat("q", "a", system="s"), chat_template="chatml")
    assert shown == [
        "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n"
        "<|im_start|>assistant\n[a<|im_end|>]\n"
    ]
    assert saved.convert_ids_to_tokens(data.new_tokens) == ["<|im_start|>", "<|im_end|>"]
    assert data.end_tokens == data.new_tokens[1:]
    assert loaded(saved, chat("q", "a"), chat_template="chatml")[1].new_tokens == []


def test_chatml_has_a_place_for_tools(tokenizer):
    writer = Writer()
    record = {"messages": [writer.user(), *writer.call(2, True), writer.answer()], "tools": TOOLS}
    [shown] = loaded(tokenizer, record, chat_template="chatml")[2]
    assert "Count a part." in shown and shown.count('<tool_call>\n{"name": "stock"') == 2


def test_a_file_named_chatml_is_still_that_file(tokenizer):
    shown = loaded(tokenizer, chat("q", "a"), chat_template=write("chatml", ECHO))[2]
    assert shown == ["<s>q</s><s>[a</s>]"]


def test_another_models_template_comes_with_its_tokens(tokenizer, tiny):
    stand_in_tokenizer(published("gemma3")).save_pretrained("donor")
    saved, data, shown = loaded(tokenizer, chat("q", "a"), chat_template="donor")
    assert shown == [
        "<s><start_of_turn>user\nq<end_of_turn>\n<start_of_turn>model\n[a<end_of_turn>]\n"
    ]
    assert saved.convert_ids_to_tokens(data.end_tokens) == ["<end_of_turn>"]
    with pytest.raises(InputError, match=r"data.chat_template: .* has no chat template"):
        loaded(tokenizer, chat("q", "a"), chat_template=str(tiny))


@pytest.mark.parametrize(
    "value", [False, None, 1.5, "{{ 7*7 }} %} '\"\\ \n é \U0001f600", {"a": {"b": [1, None]}}]
)
def test_variables_are_saved_in_the_template_as_defaults(tokenizer, value):
    source = write("t.jinja", "\n" + ECHO)
    saved, _, [shown] = loaded(
        tokenizer, chat("q", "a"), chat_template=source, template_kwargs={"note": value}
    )
    messages = chat("q", "a")["messages"]
    given = saved.apply_chat_template(
        messages, chat_template="\n" + ECHO, tokenize=False, note=value
    )
    assert saved.apply_chat_template(messages, tokenize=False) == given
    assert shown == given.removesuffix("a</s>") + "[a</s>]"
    assert saved.apply_chat_template(messages, tokenize=False, note=3).startswith("\n3<s>")


def test_a_records_variables_win():
    tokenizer, off = stand_in_tokenizer(published("qwen3")), {"enable_thinking": False}
    records = [
        chat("q", "a"),
        chat("q", "a", chat_template_kwargs={"enable_thinking": True, "unset": None}),
        chat("q", "a", chat_template_kwargs='{"enable_thinking": true}'),
    ]
    quiet, *thinking = loaded(tokenizer, *records, template_kwargs=off)[2]
    assert quiet.endswith("<think>\n\n</think>\n\n[a<|im_end|>]\n")
    assert all(text.endswith("[<think>\n\n</think>\n\na<|im_end|>]\n") for text in thinking)
    assert loaded(tokenizer, chat("q", "a", chat_template_kwargs=off))[2] == [quiet]


def test_variables_that_can_have_no_effect_are_reported(tokenizer, caplog):
    record = chat("q", "a", chat_template_kwargs={"effort": "low"})
    _, stats = encode(tokenizer, record, template_kwargs={"enable_thinking": False})
    assert "the plain template does not read enable_thinking" in caplog.text
    assert findings(stats) == {("unread_variable", "effort"): 1}
    with pytest.raises(InputError, match=r"d.jsonl:1: 'chat_template_kwargs' must hold"):
        encode(tokenizer, chat("q", "a", chat_template_kwargs={"messages": []}))
    with pytest.raises(InputError, match="the tokenizer sets eos_token"):
        encode(tokenizer, chat("q", "a"), template_kwargs={"eos_token": "x"})


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}x{% endif %}"])
@pytest.mark.parametrize("layout", ["%d %b %Y", "%A, %B %-d, %Y at %H:%M", "%y%j"])
def test_a_pinned_date_renders_as_the_clock_would(tokenizer, start, layout):
    template, day = start + "{{ strftime_now('" + layout + "') }}", datetime.date(2001, 2, 3)
    expected = Renderer(tokenizer, start + day.strftime(layout)).render([USER], dialect=Dialect())
    assert Renderer(tokenizer, template, day).render([USER], dialect=Dialect()) == expected


def test_the_date_is_pinned_only_if_the_template_asks_for_it(tokenizer):
    dated = stand_in_tokenizer(published("llama3_2"))
    assert loaded(dated, chat("q", "a"))[1].pins.template_date
    pins = Pins(template_date=datetime.date(2001, 2, 3))
    _, data, [shown] = loaded(dated, chat("q", "a"), pins=pins)
    assert "Today Date: 03 Feb 2001" in shown and data.pins == pins
    assert loaded(tokenizer, chat("q", "a"), pins=pins)[1].pins == Pins()
