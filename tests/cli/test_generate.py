import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, BitsAndBytesConfig

from finetune.cli import main
from finetune.cli.answerer import StoredAnswerer
from finetune.cli.generate import Request, generate
from finetune.data.chat.prompt import encode_prompt, render_prompt
from finetune.evaluate.answers import Decoding
from tests.data.support import jsonl, train_sentencepiece, write
from tests.support import DEVICE, load_adapted, load_stock, save_model, tiny_model

ANSWERS = {"red?": "three ladders", "blue?": "é € \x1b[2J ok"}
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    """Train two runs that memorize `ANSWERS`: on raw text, and on chats with new special tokens."""
    folder = tmp_path_factory.mktemp("runs")
    records = [{"prompt": prompt, "completion": text} for prompt, text in ANSWERS.items()]
    (folder / "d.jsonl").write_text(jsonl(*records))
    (folder / "t.jinja").write_text(TEMPLATE)
    keys = [f"model.name={tiny}", f"data.train={folder}/d.jsonl", "data.eval_fraction=0"]
    keys += ["train.steps=60", "train.lr=5e-3", "train.precision=fp32", "train.compile=false"]
    keys += ["attention.backend=sdpa", "wandb.mode=disabled", "eval.prompts=red?", "eval.every=0"]
    chat = ["data.format=chat", f"data.chat_template={folder}/t.jinja"]
    chat += ["data.special_tokens=[<|user|>, <|assistant|>, <|end|>]"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(folder / "cache"))
        for name, more in (("raw", []), ("chat", chat)):
            assert main(["train", "--config=neox", *keys, *more, f"output={folder / name}"]) == 0
    return folder


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(model(torch.tensor([ids], device=DEVICE)).logits[0, -1].argmax().item())
    return ids[-count:]


@pytest.mark.parametrize("form", ["raw", "chat"])
@pytest.mark.parametrize("part", ["", "model", "checkpoints/step-60"])
def test_it_gives_the_trained_answer_and_stops_at_the_eos_token(command, runs, form, part):
    status, out, err = command("generate", runs / form / part, "--prompt=red?", "--json")
    report = json.loads(out)
    assert (status, report["format"], report["finished"]) == (0, form, True), err
    assert report["answer"] == ANSWERS["red?"]
    last = json.loads((runs / form / "samples.jsonl").read_text().splitlines()[-1])
    assert last == {"step": 60, "prompt": "red?", "answer": report["answer"], "finished": True}


def test_it_streams_whole_characters_and_no_control_character(runs):
    pieces = []
    request = Request(runs / "raw", None, None, Decoding(50), "auto", False, None)
    report = generate(request, "blue?", pieces.append)
    assert report["answer"] == ANSWERS["blue?"]
    assert "".join(pieces) == "é € \\x1b[2J ok\n"
    assert len(list(filter(None, pieces))) > 5


def test_the_base_model_answers_the_same_text_with_its_own_tokens(command, runs, tiny, tokenizer):
    arguments = "generate", runs / "chat", "--prompt=red?", "--base", "--max-new-tokens=9"
    base = json.loads(command(*arguments, "--json")[1])["base"]
    ids = tokenizer("<|user|>red?<|end|><|assistant|>")["input_ids"]
    expected = tokenizer.decode(greedy(load_stock(tiny), ids, 9))
    assert base == {"answer": expected, "tokens": 9, "finished": False}
    _, out, err = command(*arguments)
    assert out.startswith("[fine-tuned]\nthree ladders\n[base]\n") and "cut off after 9" in err


def test_a_prompt_can_come_from_standard_input(command, runs, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfred?\r\n")))
    assert command("generate", runs / "raw", "--prompt", "-")[:2] == (0, "three ladders\n")


def test_an_answer_survives_a_terminal_without_its_characters(runs, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["generate", str(runs / "raw"), "--prompt=blue?"]) == 0
    assert written.getvalue().startswith(rb"\xe9 \u20ac")


def test_sampling_with_a_temperature_follows_the_seed(command, tiny):
    def sampled(seed):
        options = "--temperature=1", f"--seed={seed}", "--max-new-tokens=8"
        return command("generate", tiny, "--prompt=red?", *options)[1]

    assert sampled(1) == sampled(1) != sampled(2)


def test_a_model_s_own_template_and_sampling_do_not_override_how_it_was_trained(cli, command, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny, chat_template=TEMPLATE)
    model = tiny_model()
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    save_model(model, tokenizer, "instruct")
    assert cli("train", "model.name=instruct")[0] == 0
    report = json.loads(
        command("generate", "run", "--prompt=a", "--max-new-tokens=30", "--json")[1]
    )
    expected = greedy(load_stock("run/model"), tokenizer("a")["input_ids"], 30)
    assert (report["format"], report["answer"]) == ("raw", tokenizer.decode(expected))
    assert "as the tokenizer has a template" in command("generate", "instruct", "--prompt=a")[2]


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_an_adapter_answers_on_the_weights_that_it_was_trained_on(
    cli, command, tiny, tokenizer, quantization
):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    assert (
        cli("train", "lora.rank=4", "train.lr=3e-3", f"model.quantization={quantization}")[0] == 0
    )
    ids = tokenizer("Note:")["input_ids"]
    plain = expected = greedy(load_adapted(tiny, "run/model"), ids, 20)
    if quantization == "nf4":
        bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = AutoModelForCausalLM.from_pretrained(tiny, quantization_config=bits)
        expected = greedy(PeftModel.from_pretrained(base, "run/model"), ids, 20)
        assert expected != plain
    assert expected != greedy(load_stock(tiny), ids, 20)

    def answered(source):
        options = "--prompt=Note:", "--max-new-tokens=20", "--precision=fp32", "--json"
        return json.loads(command("generate", source, *options)[1])["answer"]

    assert answered("run") == answered("run/checkpoints/step-3") == tokenizer.decode(expected)
    err = command("generate", "run", "--prompt=Note:", "--max-new-tokens=2", "--precision=fp16")[2]
    assert "generation: fp16 on a preallocated" in err and "use fp32" not in err, err
    shutil.copytree("run/model", "foreign", ignore=shutil.ignore_patterns("[fgt]*.json"))
    assert answered("foreign") == tokenizer.decode(plain)


@pytest.mark.gpu
def test_a_model_too_large_for_the_gpu_is_streamed_from_the_host(command, runs, monkeypatch):
    monkeypatch.setattr("finetune.evaluate.standalone.available_bytes", lambda _: 1)
    status, out, err = command("generate", runs / "chat", "--prompt=red?")
    assert (status, out, "a block at a time" in err) == (0, "three ladders\n", True)


@pytest.mark.gpu
def test_a_model_that_was_saved_in_bf16_is_not_upcast_for_a_gpu(command, runs):
    assert command("export", runs / "chat", "--dtype=bf16", "--to=half")[0] == 0
    for precision, dtype in (("auto", torch.bfloat16), ("fp32", torch.float32)):
        model = StoredAnswerer(Path("half"), None, precision)._model
        assert model.get_output_embeddings().weight.dtype == dtype
        status, out, err = command("generate", "half", "--prompt=red?", f"--precision={precision}")
        assert (status, out) == (0, "three ladders\n"), err


@pytest.mark.parametrize("form", ["raw", "chat"])
def test_a_prompt_has_the_tokens_that_training_put_before_its_answer(cli, form):
    tokenizer = train_sentencepiece()
    save_model(tiny_model(), tokenizer, "base")
    data = write("d.jsonl", jsonl({"prompt": "Two red saws?", "completion": " Yes."}))
    keys = "model.name=base", f"data.train={data}", "data.eval_fraction=0"
    keys += ("data.format=chat",) * (form == "chat")
    assert cli("data", *keys, "--dump=dump")[0] == cli("train", *keys)[0] == 0
    ids, labels = json.loads(Path("dump").read_text()).values()
    saved, text = AutoTokenizer.from_pretrained("run/model"), "Two red saws?"
    text = render_prompt(saved, text, None, "") if form == "chat" else text
    assert encode_prompt(saved, text, form, None, "") == ids[: labels.count(-100)]
    assert ids.count(tokenizer.bos_token_id) == 1


def test_a_file_of_prompts_is_answered_in_its_order(command, runs):
    lines = '"blue?"\r\n\r\n{"prompt": "red?"}\r\n"blue?"'
    Path("p.jsonl").write_text(lines, "utf-16")
    status, out, err = command(
        "generate", runs / "chat", "--prompts=p.jsonl", "--base", "--max-new-tokens=20"
    )
    answers = list(map(json.loads, out.splitlines()))
    assert (status, [a["prompt"] for a in answers]) == (0, ["blue?", "red?", "blue?"]), err
    assert all(a["answer"] == ANSWERS[a["prompt"]] != a["base"]["answer"] for a in answers)
    Path("p.jsonl").write_text('"red?"\nred?\n')
    status, _, err = command("generate", runs / "chat", "--prompts=p.jsonl")
    assert (status, "p.jsonl:2: this is no prompt" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt="], "--prompt: it is empty"),
        (["--prompt=\udcff"], "not valid Unicode"),
        (["--prompt=" + "red ladders " * 3000], "2,048 positions"),
        (["--prompt=a", "--system=b"], "--system is for a chat"),
        (["--prompt=a", "--format=chat"], "has no chat template"),
        (["--prompt=a", "--base"], "does not say what it was trained from"),
        (["--prompt", "two", "words"], "'words' is left over"),
    ],
    ids=range(7),
)
def test_a_bad_request_is_refused(command, tiny, arguments, message):
    status, out, err = command("generate", tiny, *arguments)
    assert (status, out, message in err) == (2, "", True), err
