import copy
import errno
import os
import shutil
from pathlib import Path

import pytest

import finetune.data
from finetune.data.tokenize import cache
from finetune.data.tokenize.encode import ChunkEncoder
from finetune.utils import files
from finetune.utils.errors import InputError, RunError
from tests.data.chat.test_template import HEADED, with_template
from tests.data.support import cache_files, chat, jsonl, load, show, write

DATA = jsonl(chat("send", "red", "two", "more"))


def is_cached(tokenizer, name="d.jsonl", **config):
    return load(tokenizer, name, **config).sources[0]["cached"]


def test_a_second_start_tokenizes_nothing(tokenizer, monkeypatch):
    first = show(tokenizer, write("d.jsonl", DATA))
    monkeypatch.setattr(ChunkEncoder, "__call__", None)
    assert show(tokenizer, shutil.copy("d.jsonl", "moved.jsonl")) == first
    assert is_cached(tokenizer, max_length=16, train_on="all")


def test_the_cache_does_not_outlive_a_change(tokenizer, sentencepiece):
    before = Path(write("d.jsonl", DATA)).stat()
    assert [is_cached(tokenizer), is_cached(tokenizer)] == [False, True]
    other_eos = copy.deepcopy(tokenizer)
    other_eos.eos_token = "<s>"
    for other in (sentencepiece, other_eos, with_template(tokenizer, HEADED)):
        assert not is_cached(other)
    changes = {
        "special_tokens": ["red"],
        "train_on": "last_answer",
        "format": "chat",
        "columns": {"messages": "messages"},
        "encoding": "cp1251",
        "on_error": "skip",
    }
    assert not any(is_cached(tokenizer, **{key: value}) for key, value in changes.items())
    for source in (HEADED + "1", HEADED + "2"):
        assert not is_cached(tokenizer, chat_template=write("t.jinja", source))
    os.utime(write("d.jsonl", DATA.replace("red", "tan")), ns=(0, before.st_mtime_ns))
    assert "[tan</s>]" in show(tokenizer, "d.jsonl")[0]


@pytest.mark.parametrize("module", ["batch.py", "chat/render.py", "io/files.py"])
def test_the_cache_does_not_outlive_a_change_of_the_data_code(tokenizer, monkeypatch, module):
    write("d.jsonl", DATA)
    assert [is_cached(tokenizer), is_cached(tokenizer)] == [False, True]
    edited, read_text = Path(finetune.data.__file__).parent / module, Path.read_text

    def read_with_edit(path, *args, **kwargs):
        return read_text(path, *args, **kwargs) + ("# edited" if path == edited else "")

    monkeypatch.setattr(Path, "read_text", read_with_edit)
    assert not is_cached(tokenizer)


def test_a_damaged_cache_is_built_again(tokenizer, caplog):
    expected = show(tokenizer, write("d.jsonl", DATA))
    [path] = cache_files()
    whole = path.read_bytes()
    for damaged in (b"", whole[:5], whole[:99], whole[:-1], bytes(len(whole)), b"\1" + whole[1:]):
        path.write_bytes(damaged)
        caplog.clear()
        assert show(tokenizer, "d.jsonl") == expected
        assert path.read_bytes() == whole
        assert "built again" in caplog.text


def test_a_full_disk_is_named_and_leaves_no_cache(tokenizer, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache.CacheWriter, "finish", fail)
    with pytest.raises(RunError, match=r"No space left on device. Set FINETUNE_CACHE") as caught:
        load(tokenizer, write("d.jsonl", DATA))
    assert caught.value.exit_status == 1
    assert {path.suffix for path in (files.cache_folder() / "tokens").iterdir()} <= {".lock"}


def test_a_cache_folder_that_cannot_be_made_is_named(tokenizer, monkeypatch):
    monkeypatch.setenv(files.CACHE_VARIABLE, write("d.jsonl", DATA))
    with pytest.raises(InputError, match=r"cannot write the token cache.*FINETUNE_CACHE"):
        load(tokenizer, "d.jsonl")


def test_a_file_that_changes_while_it_is_read_is_not_cached(tokenizer, monkeypatch):
    finish = cache.CacheWriter.finish
    monkeypatch.setattr(
        cache.CacheWriter, "finish", lambda *args: (finish(*args), write("d.jsonl", DATA * 2))
    )
    with pytest.raises(InputError, match="changed while it was read"):
        load(tokenizer, write("d.jsonl", DATA))
    assert not cache_files()
