import logging

import pytest

from finetune.utils.errors import RunError
from finetune.utils.text import redact
from tests.support import snapshot

TOKEN = "hf_" + "aB3" * 12


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"Bearer {TOKEN}.", "Bearer [hidden]."),
        ("wandb_v1_" + "x_9" * 20, "[hidden]"),
        ("https://me:word@example.org/a@b", "https://[hidden]@example.org/a@b"),
        ("key=from-the-environment", "key=[hidden]"),
        ("hf_models/a and me@example.org", "hf_models/a and me@example.org"),
    ],
)
def test_secrets_are_redacted_and_other_text_is_not(monkeypatch, text, shown):
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment\n")
    monkeypatch.setenv("HF_TOKEN", "a")
    assert redact(text) == shown


@pytest.mark.parametrize(
    "argument", [TOKEN, f"HF_TOKEN={TOKEN}", f"wandb.group={TOKEN}", f"train.lr={TOKEN}"]
)
def test_a_secret_in_the_config_is_refused_and_not_repeated(cli, argument):
    status, out, err = cli("train", argument)
    assert (status, snapshot()) == (2, {})
    assert TOKEN[:20] not in out + err


def test_a_secret_in_a_librarys_message_reaches_neither_log_nor_report(cli, during):
    def fail(_):
        print(f"header: {TOKEN}")
        logging.getLogger("finetune").warning("header: %s", TOKEN)
        raise RunError(f"header: {TOKEN}")

    during(2, fail)
    status, _, err = cli("train")
    assert (status, err.count("header: [hidden]")) == (1, 3)
    assert not any(TOKEN.encode() in text for text in (err.encode(), *snapshot().values()))
