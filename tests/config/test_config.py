import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import yaml

from finetune.config import apply_overrides, load_config
from finetune.config.document import mapping_of
from finetune.config.load import MAX_ERROR_CHARACTERS
from finetune.config.schema import BackendName, Source, dotted_keys
from finetune.config.suggest import HINTS
from finetune.ops.attention import BACKENDS
from finetune.utils.errors import InputError
from tests.support import ROOT

MINIMAL = "model:\n  name: m\ndata:\n  train: d.jsonl\n"


def load(text, *overrides, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config("c.yaml", overrides)


def test_only_the_model_and_the_data_are_required():
    config = load(MINIMAL)
    assert (config.data.train, config.data.max_length) == ([Source(path="d.jsonl")], 2048)
    assert config.output == "runs/c"


def test_scalars_are_read_by_the_type_of_their_key():
    config = load(MINIMAL + "  packing: no\n  columns: {prompt: no, text: 007}\ntrain: {lr: 1e-5}")
    assert config.train.lr == 1e-5
    assert config.data.packing is False
    assert (config.data.columns.prompt, config.data.columns.text) == ("no", "007")


def test_overrides_win_and_take_lists_and_null():
    config = load(
        MINIMAL + "train: {steps: 5, lr: 1}",
        "train.lr=2e-5",
        "train.steps=null",
        "attention.backend=[flex, sdpa]",
        "output=a=b: #c",
    )
    assert (config.train.lr, config.train.steps) == (2e-5, None)
    assert config.attention.backend == ["flex", "sdpa"]
    assert config.output == "a=b: #c"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_config_saved_on_windows_reads_the_same(encoding):
    text = MINIMAL + "\n# “first” run\noutput: café \n"
    assert load(text.replace("\n", "\r\n"), encoding=encoding) == load(text)


def test_sources_take_settings_and_aliases_and_survive_being_written_out():
    config = load(
        "model: {name: m}\ndata:\n  eval: e\n  train:\n"
        "  - &first {path: a, weight: 2, columns: {prompt: [no, 1]}}\n"
        "  - {<<: *first, path: b}\n"
    )
    sources = [(s.path, s.weight, s.columns.prompt) for s in config.data.train]
    assert sources == [("a", 2, ("no", "1")), ("b", 2, ("no", "1"))]
    assert load(yaml.safe_dump(config.model_dump(mode="json"))) == config


BILLION_LAUGHS = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
ALIAS_CHAIN = "".join(f"a{n + 1}: &a{n + 1} {{<<: *a{n}}}\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "#" * 2**18, "c.yaml: larger than the limit of 256 KiB"),
        ("a: " + "[" * 100_000, "c.yaml:1: nested deeper than the limit of 20"),
        ("a0: &a0 {}\n" + ALIAS_CHAIN, "c.yaml:20: nested deeper"),
        ("a0: &a0 x\n" + BILLION_LAUGHS, "c.yaml:6: with its aliases written out.*50,000 values"),
    ],
    ids=["size", "nesting", "nesting through aliases", "aliases"],
)
def test_a_config_past_a_limit_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (MINIMAL + "train:\n  step: 3\n", None, "c.yaml:6: unknown key train.step.*train.steps"),
        (MINIMAL + "lr: 3\n", None, "c.yaml:5: unknown key lr.*train.lr"),
        (MINIMAL + "train:\n  lr: fast\n", None, "c.yaml:6: train.lr cannot be 'fast'.*number"),
        (MINIMAL + "data:\n  train: e\n", None, "c.yaml:6: data.train is set twice"),
        (MINIMAL + "\ttrain: 1\n", None, "c.yaml:5: not valid YAML"),
        (MINIMAL + "  eval: [[a]]\n", None, "c.yaml:5: data.eval takes a value or a flat list"),
        (MINIMAL + "  eval: &a [*a]\n", None, r"c.yaml:5: the alias \*a holds itself"),
        (MINIMAL + "  eval:\n  - path: a\n    splt: b", None, "c.yaml:7: unknown key splt.*split"),
        (MINIMAL + "  eval: {split: b}", None, "c.yaml:5: data.eval cannot be.*a path"),
        (MINIMAL + "  eval: {path: a, weight: 2}", None, "no weights"),
        (MINIMAL + "output: a\x07", None, "c.yaml:5: .*control character U.0007"),
        (MINIMAL, "data.train=[{path: a, weight: 0}]", "weight: greater than 0"),
        (MINIMAL, "data.train=[{path: a, weight: 1}, b]", "a weight on every source"),
        (MINIMAL, "data.encoding=base64", "an encoding such as"),
        (MINIMAL.replace(" m", "\xa0m"), None, "c.yaml:2: a no-break space"),
        ("model: m\n", None, "c.yaml:1: model holds.*model.name"),
        ("", None, "model.name is required(.|\n)*data.train is required"),
        (MINIMAL, "train.lr", "not KEY=VALUE"),
        (MINIMAL, "train=3", "train is a section"),
        (MINIMAL, "train.lr=nan", "train.lr cannot be 'nan'"),
        (MINIMAL, "train.micro_batch_size=0", "'auto', or greater than or equal to 1"),
        (MINIMAL, "attention.backend=[flex,fast]", "attention.backend cannot be.*'xformers'"),
        (MINIMAL, "version=2", "version cannot be"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(text, override, message):
    with pytest.raises(InputError, match=message):
        load(text, *filter(None, [override]))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("learning_rate", "train.lr"),
        ("train.learning_rate", "train.lr"),
        ("train.Learning-Rat", "train.lr"),
        ("optimizer.lr", "train.lr"),
        ("num_train_epochs", "train.epochs"),
        ("train.per_device_train_batch_size", "train.batch_size"),
        ("gradient_accumulation_steps", "train.batch_size"),
        ("eval.steps", "eval.every"),
        ("lora_r", "lora.rank"),
        ("lora.r", "lora.rank"),
        ("model.lora_rank", "lora.rank"),
        ("data.sequence_len", "data.max_length"),
        ("tokenizer.max_seq_len", "data.max_length"),
        ("base_model", "model.name"),
        ("train.output_dir", "output"),
        ("lora.modules_to_save", "lora.also_train"),
        ("data.chat_template_kwargs", "data.template_kwargs"),
        ("dataset.source", "data.train"),
        ("train.lrr", "train.lr"),
        ("trian.steps", "train.steps"),
        ("training", "train"),
        ("checkpoints.every", "checkpoint.every"),
        ("weight_decy", "train.weight_decay"),
    ],
)
def test_another_trainers_name_or_a_typo_leads_to_our_key(theirs, ours):
    message = rf"unknown key {theirs}\. (Here it|The nearest) is {ours}(,|\.$)"
    with pytest.raises(InputError, match=message):
        load(MINIMAL, f"{theirs}=1")
    with pytest.raises(InputError, match=f"c.yaml:5: {message}"):
        load(MINIMAL + f"{theirs}: 1")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("neftune_noise_alpha", "A config takes version, model, data"),
        ("train.label_smoothing_factor", "train takes objective, steps"),
        ("lora.use_dora", "lora takes rank, alpha"),
        ("x.y.z", "A config takes"),
        ("x." * 3000, "A config takes"),
        ("resume_from_checkpoint", "The same command resumes"),
    ],
    ids=lambda text: text[:30],
)
def test_an_unrelated_key_gets_no_misleading_suggestion(key, message):
    with pytest.raises(InputError, match=message):
        load(MINIMAL, f"{key}=1")


def test_every_hint_names_a_key_that_exists():
    named = {m[1] for hint in HINTS.values() if (m := re.match(r"Here it is (\w+(\.\w+)*)", hint))}
    assert len(named) > 30
    unknown = {key for key in named - set(dotted_keys()) if not mapping_of(key)}
    assert not unknown


@pytest.mark.parametrize("name", ["~nosuchuser/x.yaml", "x" * 5000], ids=["user", "length"])
def test_an_impossible_path_is_a_missing_config(command, name):
    status, _, err = command("train", "--config", name)
    assert (status, "no such user" in err if name[0] == "~" else "no such file" in err) == (2, True)


def test_a_path_comes_before_configs_which_comes_before_the_shipped_ones():
    assert load_config("neox.yaml").model.name == "EleutherAI/pythia-14m"
    Path("configs").mkdir()
    Path("configs/neox.yaml").write_text(MINIMAL.replace(": m", ": folder"))
    assert load_config("neox.yaml").model.name == "folder"
    Path("neox.yaml").write_text(MINIMAL)
    assert load_config("neox.yaml").model.name == "m"


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_a_shipped_config_finds_its_data_from_any_folder(name):
    assert Path(load_config(name).data.train[0].path).is_file()


def test_a_typo_is_answered_before_torch_is_imported():
    code = (
        "import sys; from finetune.cli import main; "
        "print(main(['train', '--config', 'neox.yaml', 'train.lrr=1']), "
        "main(['eval', 'run', 'eval.metric=json']), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2 2 False\n"


def test_the_schema_names_every_backend():
    assert set(get_args(BackendName)) == set(BACKENDS)


def test_the_docs_list_exactly_the_keys_of_the_schema():
    page = (ROOT / "docs" / "config.md").read_text()
    assert re.findall(r"^\| `([a-z_.]+)` \|", page, re.MULTILINE) == dotted_keys()


@pytest.mark.parametrize(
    ("ratio", "steps", "expected"), [(0.07, 100, 7), (0.01, 101, 2), (0, 9, 0), (1, 9, 9)]
)
def test_a_warmup_ratio_is_rounded_up(ratio, steps, expected):
    assert load(MINIMAL, f"train.warmup_ratio={ratio}").train.num_warmup_steps(steps) == expected


def test_a_warmup_ratio_is_refused_beside_warmup_steps():
    text = MINIMAL + "train:\n  warmup_steps: 5\n"
    assert load(text).train.num_warmup_steps(100) == 5
    with pytest.raises(InputError, match=r"is 5 \(c\.yaml:6\)\. Set train\.warmup_steps=0"):
        load(text, "train.warmup_ratio=0.1")
    config = load(text, "train.warmup_ratio=0.1", "train.warmup_steps=0")
    assert config.train.num_warmup_steps(100) == 10


def test_a_local_folder_has_no_revision():
    assert load(MINIMAL, "model.revision=1.10").model.revision == "1.10"
    Path("m").mkdir()
    with pytest.raises(InputError, match=r"m is a local folder\. Set model\.revision=null"):
        load(MINIMAL, "model.revision=main")


@pytest.mark.parametrize(
    ("values", "ending"),
    [
        ({"data.train": [{"prompt": "a", "completion": "b"}] * 2000}, "not permitted."),
        ({"data.train": [{"path": "a", f"key{n}": 1} for n in range(2000)]}, "not permitted."),
        ({"eval.prompts": [[[[["x" * 100] * 6] * 6] * 6] * 6] * 6}, "a valid string."),
        ({"train." + "x\n" * 5000: 1}, "fast_path."),
        (dict.fromkeys(dotted_keys()[:-1], "\0" * 200) | {"output": []}, "a valid string."),
    ],
)
def test_an_error_is_short_whatever_the_value(values, ending):
    with pytest.raises(InputError) as raised:
        apply_overrides({"model.name": "m", "data.train": "d"} | values)
    assert len(str(raised.value)) <= MAX_ERROR_CHARACTERS
    assert str(raised.value).endswith(ending)
