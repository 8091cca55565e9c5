import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.utils import files
from finetune.utils.errors import InputError
from finetune.utils.files import find_encoding, read_text

ASCII = "Please send four red ladders to the mill.\n"


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 64)


def decode(content, named=None):
    return content.decode(find_encoding(io.BytesIO(content), named))


@pytest.mark.parametrize("named", [None, "cp1251"])
@pytest.mark.parametrize("text", ["°C ±5 µm\n", "cafÃ© â€™\n", "┌─┐\n", "# coding: cp1252 é\n", ""])
def test_valid_utf8_is_read_as_utf8_however_odd_it_looks(text, named):
    assert decode(text.encode(), named) == text


@pytest.mark.parametrize("named", [None, "cp1251"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_sample_may_end_inside_a_character(small_sample, encoding, named):
    for offset in range(len(ASCII)):
        text = ASCII[:offset] + "é 日本 😀😀 " * 10
        assert decode(text.encode(encoding), named) == text


@pytest.mark.parametrize(
    ("encoding", "named"), [("utf-8", None), ("utf-8", "cp1251"), ("cp1252", None)]
)
def test_the_first_non_ascii_byte_may_come_late(small_sample, encoding, named):
    text = ASCII * 20 + "Bring them to the café.\n" + ASCII
    assert decode(text.encode(encoding), named) == text


@pytest.mark.parametrize("named", [None, "cp1251", "utf-16-le"])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_any_valid_utf8_is_read_as_utf8(text, named):
    assert decode(text.encode(), named) == text


@pytest.mark.parametrize("text", ["é" * 99, "日本語" * 99, "😀" * 99])
def test_a_sample_of_utf8_without_ascii_ends_on_a_whole_character(small_sample, text):
    for offset in range(4):
        assert decode(f"{ASCII[:offset]}{text}".encode(), "cp1251") == ASCII[:offset] + text


@pytest.mark.parametrize("named", [None, "utf-16-le"])
def test_utf_16_without_a_bom_may_be_ascii_throughout(small_sample, named):
    assert decode((ASCII * 20).encode("utf-16-le"), named) == ASCII * 20


def test_only_a_sample_is_read():
    file = io.BytesIO("é".encode() * 2 * files.SAMPLE_BYTES)
    find_encoding(file)
    assert file.tell() < 2 * files.SAMPLE_BYTES


@pytest.mark.parametrize(
    ("text", "named"), [("£5\n", "cp1252"), ("да\n", "koi8_r"), ("日本語の文です\n", "utf-16-le")]
)
def test_a_named_encoding_is_used_however_odd_the_text_looks(text, named):
    assert decode(text.encode(named), named) == text


@pytest.mark.parametrize("damage", [b"\xe9", b"\0"])
def test_utf8_with_a_damaged_byte_is_an_error_that_names_the_line(damage):
    Path("a.txt").write_bytes(f"{ASCII}Für den Müller.\n".encode() + damage + ASCII.encode())
    with pytest.raises(InputError, match=r"a.txt:3: not UTF-8 text"):
        read_text(Path("a.txt"))


def test_read_text_warns_of_a_guess(caplog):
    Path("a.txt").write_bytes("Bring them to the café.\n".encode("cp1252"))
    assert read_text(Path("a.txt")) == "Bring them to the café.\n"
    assert "a.txt: not UTF-8, so it was read as Windows-1252" in caplog.text


def test_read_text_normalizes_line_endings_and_enforces_its_limit():
    Path("a.txt").write_bytes("\ufeffa\r\nb\r".encode())
    assert read_text(Path("a.txt")) == "a\nb\n"
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(Path("a.txt"), 4)
