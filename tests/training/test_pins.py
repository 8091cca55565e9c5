"""Training, a resume, `finetune data`, `generate` and the export agree on the template."""

import datetime
import json
from pathlib import Path
from types import SimpleNamespace

from transformers import AutoTokenizer, GenerationConfig

from finetune.evaluate.generator import Generator
from tests.support import assert_as_unbroken

TEMPLATE = (
    "{{ strftime_now('%d %b %Y') }} {{ tone }}"
    "{% for m in messages %}<s>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<s>' if add_generation_prompt }}"
)
KEYS = (
    *("data.format=chat", "data.chat_template=t.jinja", "data.special_tokens=<|end|>"),
    *("data.template_kwargs={tone: '1e5'}", "parity.every=0"),
)


def test_all_agree_on_the_date_the_variables_and_the_stop_tokens(
    cli, stopped, command, monkeypatch
):
    def set_day(day):
        clock = SimpleNamespace(date=SimpleNamespace(today=lambda: datetime.date(2001, 2, day)))
        monkeypatch.setattr("finetune.data.load.datetime", clock)

    def previewed(*keys):
        return json.loads(cli("data", *KEYS, *keys, "--json")[1])

    Path("t.jinja").write_text(TEMPLATE)
    set_day(3)
    stopped(2, *KEYS)
    set_day(4)
    assert previewed("output=new")["samples"][0][0]["text"].startswith("04 Feb 2001 1e5<s>")
    assert previewed()["samples"][0][0]["text"].startswith("03 Feb 2001 1e5<s>")
    assert command("train", "--config=run/config.yaml")[0] == 0
    set_day(3)
    assert_as_unbroken(cli, *KEYS)

    tokenizer, asked = AutoTokenizer.from_pretrained("run/model"), []
    generate = Generator.generate
    monkeypatch.setattr(Generator, "generate", lambda *a: asked.append(a) or generate(*a))
    assert command("generate", "run", "--prompt=q", "--max-new-tokens=1")[0] == 0
    [(_, [prompt], _, stops, _)] = asked
    assert tokenizer.decode(prompt) == "03 Feb 2001 1e5<s>q<|end|><s>"
    messages = [{"role": "user", "content": "q"}]
    served = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert served.endswith(" 1e5<s>q<|end|><s>")
    exported = GenerationConfig.from_pretrained("run/model").eos_token_id
    assert (
        stops == set(exported) == set(tokenizer.convert_tokens_to_ids(previewed()["stop_tokens"]))
    )
