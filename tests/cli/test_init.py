import copy
import json
import shutil
from pathlib import Path

import pytest

from finetune.cli.init import learning_rate
from finetune.config import apply_overrides, load_config
from tests.support import SAMPLE, save_model, tiny_model


@pytest.fixture
def init(command, tiny, orders):
    return lambda *arguments: command("init", "--model", tiny, "--data", orders, *arguments)


def test_the_config_trains_as_it_says_and_every_key_has_a_comment(init, command):
    status, out, _ = init("--json")
    assert status == 0
    lines = Path("finetune.yaml").read_text().splitlines()
    assert all("#" in line for line in lines if line and not line.endswith(":"))
    quick = "wandb.mode=disabled", "train.compile=false", "attention.backend=sdpa", "--json"
    status, summary, err = command("train", "--config=finetune.yaml", *quick)
    assert (status, json.loads(summary)["steps"]) == (0, json.loads(out)["steps"]), err
    assert Path("runs/finetune/model").is_dir()


def test_the_sample_data_is_found_outside_a_checkout_unless_the_user_has_that_file(init, orders):
    _, _, err = init("--data=data/orders.jsonl")
    assert "the package's sample" in err and str(SAMPLE) in Path("finetune.yaml").read_text()
    Path("data").mkdir()
    shutil.copy(orders, "data/orders.jsonl")
    assert "24 examples" in init("--data=data/orders.jsonl", "--to=own.yaml")[2]


def test_max_length_and_batch_size_suit_the_model_and_the_data(init, tokenizer):
    save_model(tiny_model(max_position_embeddings=512), tokenizer, "short")
    assert init("--to=small.yaml")[0] == 0
    assert init("--to=large.yaml", "--model=short", f"--data={SAMPLE}")[0] == 0
    small, large = load_config("small.yaml"), load_config("large.yaml")
    assert (small.data.max_length, small.train.batch_size) == (256, 1)
    assert (large.data.max_length, large.train.batch_size > 1) == (512, True)


def test_the_user_s_values_survive_the_round_trip_through_yaml(init, orders):
    name = "no: #1 'é'.jsonl"
    shutil.copy(orders, name)
    prompts = ["a: b\n# c", "null", "\x85 [x]"]
    keys = "lora.rank=8", "train.batch_size=5", f"eval.prompts={json.dumps(prompts)}"
    assert init("--data", name, *keys, "data.columns.prompt=prompt", "train.eps=1e-10")[0] == 0
    config = load_config("finetune.yaml")
    assert (config.data.train[0].path, config.eval.prompts) == (name, prompts)
    assert (config.lora.rank, config.train.batch_size, config.train.lr) == (8, 5, 5e-4)
    assert (config.data.columns.prompt, config.train.eps) == ("prompt", 1e-10)


def test_a_model_that_does_not_fit_gets_a_memory_option_that_makes_it_fit(init, command, tokenizer):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    config = tiny_model().config
    config.update(sizes | {"num_attention_heads": 16})
    save_model(config, tokenizer, "large")
    status, out, _ = init("--model=large", "memory.limit_gib=9")
    assert (status, "had to change" in out) == (0, True)
    assert "# to fit in memory" in Path("finetune.yaml").read_text()
    assert command("plan", "--config=finetune.yaml")[0] == 0
    assert "does NOT fit" in init("--model=large", "memory.limit_gib=0.1", "--to=no.yaml")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--to=mine.yaml"], "exists already"),
        (["--to=absent/a.yaml"], "there is no folder"),
        (["--data=mine.yaml"], "cannot read"),
        (["--model=./absent"], "cannot load the config"),
        (["train.lrr=1"], "The nearest is train.lr"),
    ],
)
def test_bad_input_writes_nothing(init, arguments, message):
    Path("mine.yaml").write_text("mine")
    status, _, err = init(*arguments)
    assert (status, message in err) == (2, True), err
    assert [path.read_text() for path in Path().glob("*.yaml")] == ["mine"]


def test_a_chat_model_gets_its_prompts_in_its_template(init, tokenizer):
    tuned = copy.copy(tokenizer)
    tuned.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    save_model(tiny_model(), tuned, "tuned")
    for name, arguments in {"chat": [], "completion": ["data.format=completion"]}.items():
        assert init(f"--to={name}.yaml", "--model=tuned", *arguments)[0] == 0
        assert load_config(f"{name}.yaml").data.format == name
    assert init()[0] == 0 and load_config("finetune.yaml").data.format == "auto"


def test_a_model_that_is_published_in_4_bits_gets_adapters(init, tokenizer):
    model = tiny_model()
    model.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    model.config.save_pretrained("four-bit")
    tokenizer.save_pretrained("four-bit")
    status, _, err = init("--model=four-bit")
    assert status == 0, err
    assert load_config("finetune.yaml").lora.rank == 16


def test_json_answers_get_their_metric_and_the_hint_leads_on_to_eval(init):
    status, out, _ = init("data.eval_fraction=0.2")
    config = load_config("finetune.yaml")
    assert (status, config.eval.metric) == (0, "json")
    assert 48 <= config.eval.max_new_tokens < 128
    assert out.index("finetune train --config") < out.index("finetune eval runs/finetune --base")
    steps = json.loads(init("data.eval_fraction=0.2", "--to=again.yaml", "--json")[1])["steps"]
    assert 3 <= steps / config.eval.every <= 4


def test_free_form_answers_get_a_comment_and_no_held_out_data_gets_no_metric(init):
    answer = " It depends on the weather, and on what the neighbours have to say about it."
    records = ({"prompt": f"Question {n}?", "completion": answer} for n in range(20))
    Path("prose.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    out = init("--data=prose.jsonl")[1]
    assert "finetune eval" not in out and load_config("finetune.yaml").eval.metric is None
    assert "score.py:f" in Path("finetune.yaml").read_text()
    assert init("data.eval_fraction=0", "--to=all.yaml")[0] == 0
    assert "metric" not in Path("all.yaml").read_text()


def test_a_warmup_ratio_and_a_template_variable_are_written(init):
    keys = "train.warmup_ratio=0.1", "data.format=chat", "data.template_kwargs.style=brief"
    assert init(*keys)[0] == 0
    config = load_config("finetune.yaml")
    assert (config.train.warmup_ratio, config.train.warmup_steps) == (0.1, 0)
    assert config.data.template_kwargs == {"style": "brief"}


@pytest.mark.parametrize("objective", ["sft", "dpo", "simpo", "orpo", "kto"])
@pytest.mark.parametrize("weights", [10**7, 10**9, 10**11])
def test_lora_gets_ten_times_the_rate(objective, weights):
    keys = {"model.name": "m", "data.train": "d", "train.objective": objective}
    full, lora = (learning_rate(apply_overrides(keys | {"lora.rank": r}), weights) for r in (0, 8))
    assert lora == pytest.approx(10 * full)


def test_lora_that_is_chosen_to_fit_the_memory_gets_its_rate(init, tokenizer):
    config = tiny_model().config
    config.update({"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24})
    config.update({"num_attention_heads": 16})
    save_model(config, tokenizer, "large")
    assert init("--model=large", "memory.limit_gib=5", "memory.offload=none")[0] == 0
    written = load_config("finetune.yaml")
    assert (written.lora.rank > 0, written.train.lr) == (True, 2e-4)
