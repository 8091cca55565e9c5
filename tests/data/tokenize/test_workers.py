import os

import pytest

from finetune.data.tokenize import chunks, workers
from finetune.utils.errors import InputError, RunError
from tests.data.support import WORDS, cache_files, chat, jsonl, load, show, write


@pytest.fixture
def in_workers(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 200)
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)


def test_workers_give_what_one_process_gives(tokenizer, request):
    write("set/a.jsonl", jsonl(*(chat(WORDS, str(number)) for number in range(200))))
    write("set/b.txt", WORDS * 3000)
    alone = show(tokenizer, "set")
    cache_files()[0].unlink()
    request.getfixturevalue("in_workers")
    assert show(tokenizer, "set") == alone


def test_the_first_broken_record_is_the_one_named(tokenizer, in_workers):
    valid = jsonl(chat("send", "red", "two", "more"))
    write("set/a.jsonl", valid * 50 + "{\n" + valid * 3 + "{\n")
    write("set/b.json", "[{")
    with pytest.raises(InputError, match=r"set/a.jsonl:51: "):
        load(tokenizer, "set")


def test_work_runs_in_other_processes_and_a_killed_one_is_reported(in_workers):
    assert os.getpid() not in workers.map_in_order(lambda _: os.getpid(), range(20))
    with pytest.raises(RunError, match="was killed"):
        list(workers.map_in_order(lambda _: os._exit(1), range(20)))
