import copy
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoTokenizer

from finetune.artifacts.export.companions import collect_companions
from finetune.artifacts.export.ollama import ollama_files, require_importable
from finetune.artifacts.export.provenance import Provenance
from finetune.artifacts.export.save import TrainedModel, save_trained_model
from finetune.data.chat.template import ChatTemplate
from finetune.utils.errors import InputError
from tests.artifacts.export.ollama_server import serve
from tests.data.chat.conversations import published
from tests.data.support import chat, jsonl, load, train_sentencepiece
from tests.support import SAMPLE, SMOL, load_stock, save_model, tiny_model

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on the PATH")

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
CUSTOM = """\
{% if messages[0].role != 'system' %}<|rules|>File {{ '{{ it }}' }} as \"""JSON\"""
<|done|>{% endif %}
{% for m in messages %}
{{ {'system': '<|rules|>', 'user': '<|ask|>', 'assistant': '<|reply|>'}[m.role] }}
{{- m.content | trim }}<|done|>
{% endfor %}
{% if add_generation_prompt %}<|reply|>{% endif %}"""
AWKWARD = 'Say """\n{{ .Prompt }}\u00a0\\'
QUICK = "train.steps=1", "parity.every=0"


def provenance(**changes):
    stored = json.loads(Path(__file__).with_name("format-2.json").read_text())
    return Provenance.model_validate(stored | {"kind": "model"} | changes)


def with_template(tokenizer, template, adds_bos=False):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    if adds_bos:
        processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


def write(folder, tokenizer, system=None, **changes):
    """Export a random Llama with `tokenizer`, and return its Modelfile."""
    model, origin = tiny_model("llama"), provenance(system_prompt=system, **changes)
    files = collect_companions(model, tokenizer, None, True)
    extras = ollama_files(model.config, tokenizer, files, origin)
    save_trained_model(TrainedModel(model, tokenizer, origin), folder, files=files, extras=extras)
    return (folder / "Modelfile").read_text()


def adds_bos(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())["add_bos_token"]


def test_an_adapter_is_merged_and_gets_the_template_and_stop_tokens(cli, command, tokenizer):
    base = save_model(tiny_model("llama"), tokenizer, Path("base").absolute())
    keys = f"model.name={base}", "lora.rank=2", "data.format=chat", "data.chat_template=chatml"
    assert cli("train", *keys, *QUICK)[0] == 0
    status, out, err = command("export", "run", "--ollama", "--to", "my out")
    assert (status, f"-f '{Path.cwd()}/my out/Modelfile'" in out) == (0, True), err
    assert "OLLAMA_NEW_ENGINE=1" in err
    modelfile = Path("my out/Modelfile").read_text()
    for part in (r'"<|im_end|>\n<|im_start|>assistant\n"', 'stop """<|im_end|>"""', "penalty 1"):
        assert part in modelfile
    assert "temperature 0" in modelfile
    assert "num_ctx" not in modelfile
    merged, stock = load_stock("my out"), load_stock(base)
    assert merged.config.vocab_size > stock.config.vocab_size
    query = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(merged.get_parameter(query), stock.get_parameter(query))

    # A checkpoint is converted and a whole model is copied, with the same result.
    for source in ("run/checkpoints/step-1", "my out"):
        status, out, err = command("export", source, "--ollama", "--to", "again", "--json")
        assert (status, Path(json.loads(out)["modelfile"]).read_text()) == (0, modelfile), err
        shutil.rmtree("again")
    assert "Add --to DIR" in command("export", "my out", "--ollama")[2]
    Path("my out/Modelfile").unlink()
    assert command("export", "my out", "--to", "without")[0] == 0
    Path("my out/config.json").write_text("{")
    assert "is damaged" in command("export", "my out", "--ollama", "--to", "again")[2]


@pytest.mark.parametrize("other", ["Be brief.", "Be long.", ""])
def test_a_system_prompt_is_recorded_only_if_all_examples_have_it(tokenizer, other):
    Path("a.jsonl").write_text(jsonl(chat("a", "b", system="Be brief.")))
    Path("b.jsonl").write_text(jsonl(*(chat("c", "d", system=s) for s in ("Be brief.", other))))
    expected = other if other == "Be brief." else None
    assert load(tokenizer, ["a.jsonl", "b.jsonl"]).system_prompt == expected
    assert load(tokenizer, "a.jsonl", eval="b.jsonl").system_prompt == "Be brief."


def test_the_system_prompt_of_training_reaches_ollama_and_chat(
    cli, command, tokenizer, monkeypatch
):
    save_model(tiny_model("llama"), tokenizer, "base")
    Path("d.jsonl").write_text(jsonl(*(chat(f"q{i}", "a", system="Be brief.") for i in range(9))))
    assert cli("train", "model.name=base", "data.train=d.jsonl", *QUICK)[0] == 0
    assert command("export", "run/checkpoints/step-1", "--ollama", "--to", "out")[0] == 0
    assert 'SYSTEM """Be brief."""' in Path("out/Modelfile").read_text()

    def first_turn(*arguments):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"q1")))
        out = command("chat", "run", "--json", "--max-new-tokens", 2, *arguments)[1]
        return json.loads(out)["turns"][0]

    assert first_turn() == first_turn("--system", "Be brief.") != first_turn("--system", "No.")


def test_another_family_is_refused_before_its_weights_are_read(cli, command, tiny):
    shutil.copytree(tiny, "base")
    assert cli("train", "model.name=base", "lora.rank=2", *QUICK)[0] == 0
    Path("base/model.safetensors").unlink()
    for source in ("run", "run/checkpoints/step-1"):
        status, _, err = command("export", source, "--ollama", "--to", "new/out")
        assert (status, "cannot import a GPTNeoXForCausalLM" in err) == (2, True), err
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("model_type", "said"),
    [
        ("qwen3", "cannot import a Qwen3ForCausalLM"),
        ("mixtral", "cannot load a MixtralForCausalLM"),
        ("phi3", "without LongRoPE"),
        ("gemma4", "would ignore the template"),
    ],
)
def test_a_family_that_would_not_work_is_refused(model_type, said):
    with pytest.raises(InputError, match=said):
        require_importable(AutoConfig.for_model(model_type))


def test_a_multimodal_model_is_taken_with_a_warning(tokenizer, caplog):
    require_importable(config := AutoConfig.for_model("gemma3"))
    files = collect_companions(tiny_model(), tokenizer, None, False)
    ollama_files(config, tokenizer, files, provenance(prompt_format="raw"))
    assert "not been tested for a Gemma3ForConditionalGeneration" in caplog.text


@pytest.mark.parametrize("tokenizer_adds", [False, True])
@pytest.mark.parametrize("template_adds", [False, True])
def test_a_prompt_gets_the_bos_of_training(tokenizer, tmp_path, tokenizer_adds, template_adds):
    template = "{{ bos_token }}" * template_adds + TURNS
    modelfile = write(tmp_path / "out", with_template(tokenizer, template, tokenizer_adds))
    assert adds_bos(tmp_path / "out") + ('"<s>' in modelfile) == template_adds


def test_the_system_prompt_and_long_rows_are_carried_over(tokenizer, tmp_path):
    tokenizer = with_template(tokenizer, TURNS)
    modelfile = write(tmp_path / "a", tokenizer, 'Be "brief".', settings={"data.max_length": 9000})
    assert 'SYSTEM """Be "brief"."""\n' in modelfile
    assert "PARAMETER num_ctx 9000\n" in modelfile
    modelfile = write(tmp_path / "b", tokenizer, AWKWARD)
    assert ("SYSTEM" in modelfile, modelfile.count('"""')) == (False, 4)
    assert r'or .System "Say \"\"\"\n{{ .Prompt }}\U000000a0\\"' in modelfile


def test_sentencepiece_needs_its_own_file_and_a_list_of_added_tokens(caplog):
    tokenizer, model = with_template(train_sentencepiece(), TURNS), tiny_model("llama")
    tokenizer.add_tokens(["<new>"], True)
    files = collect_companions(model, tokenizer, None, True)
    with pytest.raises(InputError, match=r"has no tokenizer\.model"):
        ollama_files(model.config, tokenizer, files, provenance())
    added = ollama_files(model.config, tokenizer, files | {"tokenizer.model": b""}, provenance())
    assert json.loads(added["added_tokens.json"]) == {"<new>": 512}
    assert "a space after each special token" in caplog.text


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("ollama"), OLLAMA_NEW_ENGINE="1") as server:
        yield server


@needs_ollama
@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "gemma3", "custom"])
def test_ollama_renders_the_prompts_of_training(ollama, tokenizer, tmp_path, name):
    source = CUSTOM if name == "custom" else published(name)
    tokenizer, original = with_template(tokenizer, source), ChatTemplate(tokenizer, source)
    for index, default in enumerate((None, 'Be "brief".\n\tOr "not"', AWKWARD)):
        write(tmp_path / str(index), tokenizer, default)
        ollama.create("rendered", tmp_path / str(index))
        for system, count in ((None, 1), (None, 5), (" Mine. ", 3)):
            messages = chat(*(f" {{{{ text {i} }}}}\n" for i in range(count)))["messages"]
            given, seen = (
                [{"role": "system", "content": text}] if text else []
                for text in (system, system or default)
            )
            assert ollama.prompt("rendered", given + messages) == original.prompt(seen + messages)
    assert "ToolMessagesAreNot" in ollama.prompt("rendered", [{"role": "tool", "content": "4"}])


@needs_ollama
@pytest.mark.parametrize("template", ["{{ bos_token }}" + TURNS, TURNS, None])
def test_ollama_adds_no_bos_that_training_had_not(ollama, tokenizer, tmp_path, template):
    tokenizer = with_template(tokenizer, template, adds_bos=True)
    write(tmp_path / "out", tokenizer, prompt_format="chat" if template else "raw")
    ollama.create("bos", tmp_path / "out")
    messages = chat("Two ladders", "Done", "Four tarpaulins")["messages"]
    expected = tokenizer("Four tarpaulins")
    if template:
        expected = tokenizer.apply_chat_template(messages)
    reply = ollama.post("chat", "bos", messages=messages)
    assert reply["prompt_eval_count"] == len(expected["input_ids"])


@needs_ollama
@pytest.mark.pinned_only
def test_ollama_has_our_tokens_and_answers_for_a_real_run(ollama, cli, command, monkeypatch):
    Path("custom.jinja").write_text(CUSTOM)
    keys = f"model.name={SMOL}-Instruct", "data.format=chat", "data.chat_template=custom.jinja"
    keys += ("data.special_tokens=['<|rules|>', '<|ask|>', '<|reply|>', '<|done|>']",)
    keys += "lora.rank=8", "train.lr=2e-3", "train.steps=20", "train.batch_size=1"
    assert cli("train", *keys, "parity.every=0")[0] == 0
    assert command("export", "run", "--ollama", "--to", "out")[0] == 0
    ollama.create("smol", Path("out"))
    tokenizer = AutoTokenizer.from_pretrained("run/model")

    orders = [json.loads(line)["prompt"] for line in SAMPLE.read_text().splitlines()[-3:]]
    lines = [order.replace("\n", " ") for order in orders]
    lines[0] = lines[0].replace("Note:", 'Note: It\'s "urgent" ($5).')
    Path("lines.txt").write_text("\n".join(lines))
    with Path("lines.txt").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        status, out, err = command("chat", "run", "--json", "--precision", "fp32")
    assert status == 0, err
    messages = []
    for turn in json.loads(out)["turns"]:
        messages.append({"role": "user", "content": turn["prompt"]})
        reply = ollama.post("chat", "smol", 256, messages=messages)
        assert (reply["message"]["content"], reply["done_reason"]) == (turn["answer"], "stop")
        assert reply["prompt_eval_count"] == turn["prompt_tokens"]
        # Only this endpoint returns tokens, so it is given the prompt through an empty template.
        text = ollama.prompt("smol", messages)
        tokens = ollama.post("generate", "smol", prompt=text, template="{{ .Prompt }}")["context"]
        ours = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert tokens[: turn["prompt_tokens"]] == ours
        messages.append(reply["message"])
    assert len(messages) == 6
