import json
import math
from pathlib import Path

import pytest
import yaml

from finetune.config import load_config
from finetune.training.loop import Trainer
from tests.support import SAMPLE

QUICK = "train.compile=false", "attention.backend=sdpa", "parity.every=0", "checkpoint.keep=0"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


@pytest.fixture
def records():
    return [json.loads(line) for line in SAMPLE.read_text().splitlines()[:48]]


@pytest.fixture
def translate(command):
    def run(settings, *arguments):
        Path("theirs.yaml").write_text(
            yaml.safe_dump(json.loads(json.dumps(settings, default=str)))
        )
        status, out, err = command("init", "--from=theirs.yaml", *arguments)
        assert status == 0, err
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def train(command, monkeypatch):
    """Train the written config, and return the number of examples in each step."""
    sizes, train_step = [], Trainer.train_step

    def counting(trainer, step):
        sizes.append(sum(map(len, trainer.sampler.rows(step))))
        return train_step(trainer, step)

    def run():
        monkeypatch.setattr(Trainer, "train_step", counting)
        status, _, err = command("train", "--config=finetune.yaml", *QUICK)
        assert status == 0, err
        return sizes

    return run


def write(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_axolotl_s_short_chats_are_packed_with_as_many_examples_a_step(
    translate, train, tiny, records
):
    turns = [
        [
            {"from": "human", "value": r["prompt"] * (6 if n == 0 else 1)},
            {"from": "gpt", "value": "ok"},
        ]
        for n, r in enumerate(records)
    ]
    write("chats.jsonl", ({"talk": messages} for messages in turns))
    settings = {
        "base_model": tiny,
        "datasets": [{"path": "chats.jsonl", "type": "chat_template", "field_messages": "talk"}],
        "chat_template_jinja": TEMPLATE,
        "sequence_len": 2048,
        "micro_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "learning_rate": 1e-3,
        "adapter": "lora",
        "lora_r": 4,
        "lora_target_modules": r".*attention\.(dense|query_key_value)",
        "saves_per_epoch": 2,
    }
    report = translate(settings, "--json")
    config = load_config("finetune.yaml")
    assert (report["trainer"], report["not_checked"], config.data.packing) == ("axolotl", [], True)
    assert (config.lora.targets, config.checkpoint.every) == (["query_key_value", "dense"], 2)
    assert Path(config.data.chat_template).read_text() == TEMPLATE
    sizes = train()
    assert (sum(sizes), len(sizes), report["steps"], report["examples_per_step"]) == (48, 4, 4, 12)


def test_llama_factory_s_pairs_train_with_its_batch(translate, train, tiny, records):
    pairs = ({"q": r["prompt"], "good": r["completion"], "bad": "no"} for r in records)
    write("data/pairs.jsonl", pairs)
    columns = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    info = {"pairs": {"file_name": "pairs.jsonl", "ranking": True, "columns": columns}}
    Path("data/dataset_info.json").write_text(json.dumps(info))
    settings = {"model_name_or_path": tiny, "stage": "dpo", "dataset": "pairs", "template": "qwen"}
    settings |= {"max_samples": 20, "val_size": 4, "num_train_epochs": 1}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    report = translate(settings, "data.packing=false", "eval.metric=null", "--json")
    assert not [setting for setting in report["settings"] if setting["changes_result"]]
    assert train() == [2 * 4] * 4


def test_trl_s_steps_are_those_of_its_own_trainer(translate, train, tiny, records):
    import datasets
    import trl

    write("data/train.jsonl", records[:22])
    write("data/test.jsonl", records[22:26])
    arguments = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    arguments |= {"num_train_epochs": 1, "eval_strategy": "steps", "eval_steps": 0.5, "bf16": False}
    out = translate({"model_name_or_path": tiny, "dataset_name": "data"} | arguments)
    config = load_config("finetune.yaml")
    assert (config.eval.metric, config.eval.every) == ("json", 2)
    assert "finetune eval runs/finetune --base" in out
    theirs = trl.SFTTrainer(
        str(tiny),
        trl.SFTConfig("theirs", use_cpu=True, **arguments),
        train_dataset=datasets.Dataset.from_list(records[:22]),
        eval_dataset=datasets.Dataset.from_list(records[22:26]),
    )
    batches = [len(batch["input_ids"]) for batch in theirs.get_train_dataloader()]
    expected = [sum(batches[2 * n : 2 * n + 2]) for n in range(math.ceil(len(batches) / 2))]
    assert train() == expected == [6, 6, 6, 4]


def test_a_metric_does_not_take_over_the_choice_of_the_best_step(translate, tiny, orders):
    settings = {"model_name_or_path": tiny, "dataset_name": orders, "eval_strategy": "epoch"}
    out = translate(settings | {"load_best_model_at_end": True})
    config = load_config("finetune.yaml")
    assert (config.eval.metric, config.checkpoint.keep_best) == (None, True)
    assert "--base --metric json" in out


def test_what_is_lost_or_out_of_reach_is_in_the_terminal_the_json_and_the_file(translate):
    odd = "a\x1b[2J\nlora: {rank: 1}\u2028b: 1\x85"
    settings = {
        "base_model": "./absent",
        "datasets": [{"path": "no.jsonl", "type": "chat_template"}],
    }
    settings |= {"peft_use_dora": True, "hub_model_id": "me/m", "tf32": True, odd: odd}
    out = translate(settings)
    report = translate(settings, "--json", "--to=again.yaml")
    assert {s["key"] for s in report["settings"] if s["changes_result"]} == {"peft_use_dora", odd}
    assert (report["steps"], len(report["not_checked"])) == (None, 2)
    for text in (out, Path("finetune.yaml").read_text()):
        quiet, loud = text.split("NOT CARRIED OVER, AND THE RESULT CAN DIFFER")
        assert all(word in quiet for word in ("a config of axolotl", "hub_model_id", "tf32"))
        assert all(word in loud for word in ("no DoRA", "NOT CHECKED", "no.jsonl", "./absent"))
        assert "\x1b" not in text
    assert load_config("finetune.yaml").lora.rank == 0


def test_a_refusal_writes_nothing_and_no_file_is_written_over(command, tiny, records):
    write("pairs.jsonl", ({"prompt": r["prompt"], "chosen": "a", "rejected": "b"} for r in records))
    start = f"model_name_or_path: {tiny}\ndataset_name: pairs.jsonl\n"
    Path("reward.yaml").write_text(start)
    Path("chat.yaml").write_text(start + f"chat_template: {json.dumps(TEMPLATE)}")
    Path("finetune.jinja").write_text("mine")
    cases = {
        "reward.yaml": "a reward model",
        "chat.yaml": "exists already",
        "no.yaml": "cannot read",
    }
    for name, message in cases.items():
        status, _, err = command("init", "--from", name)
        assert (status, message in err) == (2, True), err
    assert not Path("finetune.yaml").exists() and Path("finetune.jinja").read_text() == "mine"
