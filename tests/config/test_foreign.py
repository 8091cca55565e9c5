"""The translators, without a model or data. tests/cli/test_init_from.py has those."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml

from finetune.config import load_config
from finetune.config.foreign import unmatched
from finetune.config.foreign.ledger import Facts
from finetune.config.foreign.translate import Request, read_foreign
from finetune.config.schema import dotted_values
from finetune.utils.errors import InputError

AXOLOTL = {"base_model": "org/m", "datasets": [{"path": "org/d", "type": "chat_template"}]}
FACTORY = {"model_name_or_path": "org/m", "stage": "sft", "dataset": "mine"}
TRL = {"model_name_or_path": "org/m", "dataset_name": "org/d"}
LAYERS = tuple(f"layers.{n}.{name}" for n in (0, 1) for name in ("attn.q", "attn.v", "mlp.up"))


class Result:
    def __init__(self, settings, *overrides, name="theirs.yaml", options=None, **facts):
        text = settings if isinstance(settings, str) else yaml.safe_dump(settings, sort_keys=False)
        Path(name).write_text(text)
        request = Request(read_foreign(Path(name)), options or {}, overrides, Path("ours.yaml"))
        self.translation, self.config = request.translate(Facts(**facts))
        self.values = dotted_values(self.config)
        self.entries = {entry.key: entry for entry in self.translation.entries}
        self.loud = {key for key, entry in self.entries.items() if entry.changes_result}

    def has(self, expected):
        assert {key: self.values[key] for key in expected} == expected
        return self


@pytest.fixture(autouse=True)
def index(isolated):
    def write(**datasets):
        Path("data/dataset_info.json").write_text(json.dumps(datasets))

    Path("data").mkdir()
    write(mine={"file_name": "mine.json"}, other={"hf_hub_url": "org/other"})
    return write


def with_dataset(**settings):
    return AXOLOTL | {"datasets": [AXOLOTL["datasets"][0] | settings]}


def leaves(value, path=""):
    if isinstance(value, dict):
        return [leaf for k, v in value.items() for leaf in leaves(v, f"{path}.{k}".lstrip("."))]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [leaf for i, item in enumerate(value) for leaf in leaves(item, f"{path}[{i}]")]
    return [path]


def test_every_key_is_accounted_for_once_however_deep():
    settings = with_dataset(roles={"user": ["human"], "critic": ["c"]}, novelty=1, split="train")
    settings |= {"special_tokens": {"pad_token": "<p>", "sep_token": "<s>"}, "trl": {"kl": 1}}
    settings |= {"wandb_name": None, "lora_r": 4, "invented": True, "flash_attention": True}
    result = Result(settings)
    given = [entry.key for entry in result.translation.entries if not entry.is_default]
    assert sorted(given) == sorted(leaves(settings))
    unknown = {"datasets[0].roles.critic", "datasets[0].novelty", "special_tokens.sep_token"}
    assert result.loud == unknown | {"trl.kl", "invented"}


def test_each_trainer_s_own_defaults_are_written():
    common = {"train.seed": 42, "data.eval_fraction": 0, "data.packing": False}
    common |= {"wandb.mode": "disabled"}
    axolotl = Result(AXOLOTL).has(common | {"data.max_length": 512, "data.overlong": "drop"})
    axolotl.has({"train.batch_size": 1, "train.warmup_ratio": 0.03, "train.schedule": "cosine"})
    Result(AXOLOTL, steps=5000).has({"train.warmup_ratio": None, "train.warmup_steps": 100})
    common |= {"train.epochs": 3, "train.schedule": "linear", "train.batch_size": 8}
    factory = Result(FACTORY).has(common | {"train.lr": 5e-5, "lora.rank": 8, "lora.alpha": 16})
    trl = Result(TRL).has(common | {"train.lr": 2e-5, "lora.rank": 0, "data.max_length": 1024})
    trainers = [result.translation.trainer for result in (axolotl, factory, trl)]
    assert trainers == ["axolotl", "LLaMA-Factory", "TRL"]


@pytest.mark.parametrize("objective", ["sft", "dpo", "kto"])
def test_the_installed_trl_s_defaults_are_known_and_are_those_assumed(objective):
    import trl

    defaults = {}
    for kind in (getattr(trl, f"{objective.upper()}Config"), trl.ModelConfig):
        fields = [f for f in dataclasses.fields(kind) if f.default is not dataclasses.MISSING]
        defaults |= {field.name: field.default for field in fields if field.init}
    given = TRL | {"use_peft": True}
    facts = {"columns": ("messages",), "default_lora_targets": ["q"]}
    spelled_out = Result(defaults | given, f"train.objective={objective}", **facts)
    assert not spelled_out.loud
    left_unset = Result(given, f"train.objective={objective}", **facts)
    assert spelled_out.values == left_unset.values | {"checkpoint.every": 500}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (TRL | {"warmup_steps": 0.1}, {"train.warmup_ratio": 0.1, "train.warmup_steps": 0}),
        (TRL | {"warmup_steps": 7, "warmup_ratio": 0.1}, {"train.warmup_steps": 7}),
        (TRL | {"warmup_steps": 7, "lr_scheduler_type": "constant"}, {"train.warmup_steps": 0}),
        (
            TRL | {"warmup_steps": 7, "lr_scheduler_type": "constant_with_warmup"},
            {"train.warmup_steps": 7, "train.schedule": "constant"},
        ),
        (TRL | {"max_steps": 9, "save_steps": 0.5}, {"train.steps": 9, "checkpoint.every": 5}),
        (
            TRL | {"max_steps": -1, "save_strategy": "no"},
            {"train.steps": None, "checkpoint.every": 0},
        ),
        (TRL | {"optim": "paged_adamw_8bit"}, {"train.optimizer_state": "8bit"}),
        (TRL | {"adam_beta2": 0.95, "learning_rate": "2e-4"}, {"train.betas": [0.9, 0.95]}),
        (TRL | {"report_to": ["wandb"], "env": {"WANDB_PROJECT": "p"}}, {"wandb.project": "p"}),
        (TRL | {"model_revision": "v2"}, {"model.revision": "v2"}),
        (
            TRL | {"use_peft": True, "load_in_4bit": True, "use_rslora": True},
            {"model.quantization": "nf4", "lora.alpha": 128, "lora.dropout": 0.05},
        ),
        (
            TRL | {"dataset_config": "en", "eval_strategy": "steps", "eval_steps": 5},
            {"data.eval": [{"path": "org/d", "subset": "en", "split": "test"}], "eval.every": 5},
        ),
        (
            TRL | {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 1.5},
            {"train.objective": "simpo", "preference.beta": 0.1, "preference.margin": 1.5},
        ),
        (
            TRL | {"desirable_weight": 2},
            {"train.objective": "kto", "train.shuffle": False, "train.lr": 1e-6},
        ),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2}, {"preference.beta": 0.2}),
        (AXOLOTL | {"rl": "dpo", "rl_beta": 0.2, "trl": {"beta": 0.3}}, {"preference.beta": 0.3}),
        (AXOLOTL | {"train_on_inputs": True}, {"data.train_on": "all"}),
        (AXOLOTL | {"wandb_project": "p"}, {"wandb.project": "p", "wandb.mode": "auto"}),
        (
            AXOLOTL | {"tokens": ["<a>"], "special_tokens": {"additional_special_tokens": ["<b>"]}},
            {"data.special_tokens": ["<a>", "<b>"]},
        ),
        (
            AXOLOTL | {"adapter": "lora", "lora_model_dir": "first", "lora_r": 4},
            {"model.adapter": "first", "lora.rank": 0},
        ),
        (
            AXOLOTL | {"val_set_size": 0.1, "early_stopping_patience": 2},
            {"data.eval_fraction": 0.1, "eval.patience": 2},
        ),
        (
            with_dataset(type="completion", field="body"),
            {"data.format": "text", "data.columns.text": "body", "data.overlong": "auto"},
        ),
        (
            with_dataset(
                type={"field_instruction": "q", "field_output": "a", "format": "{instruction}"}
            ),
            {"data.format": "completion", "data.columns.prompt": "q"},
        ),
        (
            with_dataset(type="chatml.intel") | {"rl": "dpo"},
            {"data.chat_template": "chatml", "data.columns.prompt": "question"},
        ),
        (
            with_dataset(path="json", data_files=["a.jsonl", "b.jsonl"]),
            {"data.train": ["a.jsonl", "b.jsonl"]},
        ),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, {"preference.beta": 0.1}),
        (FACTORY | {"finetuning_type": "full", "lora_rank": 4}, {"lora.rank": 0}),
        (FACTORY | {"mask_history": True}, {"data.train_on": "last_answer"}),
        (
            FACTORY
            | {"quantization_bit": 4, "lora_target": "q, v", "additional_target": "lm_head"},
            {
                "model.quantization": "nf4",
                "lora.targets": ["q", "v"],
                "lora.also_train": ["lm_head"],
            },
        ),
    ],
)
def test_a_setting_keeps_its_meaning(settings, expected):
    facts = {"columns": ("messages",), "default_lora_targets": ["q"], "chat_template": "{{ x }}"}
    assert not Result(settings, **facts).has(expected).loud


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (AXOLOTL | {"peft_use_dora": True}, "peft_use_dora"),
        (AXOLOTL | {"rl": "ipo"}, "rl"),
        (AXOLOTL | {"rl": "simpo"}, "cpo_alpha"),
        (AXOLOTL | {"optimizer": "muon"}, "optimizer"),
        (AXOLOTL | {"lr_scheduler": "one_cycle"}, "lr_scheduler"),
        (AXOLOTL | {"plugins": ["mine.Plugin"]}, "plugins"),
        (AXOLOTL | {"special_tokens": {"eos_token": "<x>"}}, "special_tokens.eos_token"),
        (with_dataset(type="alpaca"), "datasets[0].type"),
        (with_dataset(roles_to_train=["user"]), "datasets[0].roles_to_train"),
        (with_dataset(roles={"user": ["client"]}), "datasets[0].roles.user"),
        (with_dataset(data_files="a.json"), "datasets[0].data_files"),
        (with_dataset(split="train[:10%]"), "datasets[0].split"),
        (FACTORY | {"stage": "dpo", "pref_loss": "hinge"}, "pref_loss"),
        (FACTORY | {"quantization_bit": 8}, "quantization_bit"),
        (FACTORY | {"lora_target": "q,lm_head"}, "lora_target"),
        (FACTORY | {"lora_alpha": 0.5}, "lora_alpha"),
        (FACTORY | {"dataset": "absent"}, "dataset"),
        (FACTORY | {"packing": True}, "packing"),
        (TRL | {"loss_type": ["sigmoid", "sft"]}, "loss_type"),
        (TRL | {"beta": 0.1, "disable_dropout": False}, "disable_dropout"),
        (TRL | {"beta": 0.1, "use_peft": True}, "lora_target_modules"),
        (TRL, "assistant_only_loss"),
    ],
)
def test_what_changes_the_result_and_is_lacking_is_loud(settings, key):
    assert Result(settings, chat_template="{{ x }}").loud == {key}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (AXOLOTL | {"rl": "grpo"}, "theirs.yaml:5: rl: grpo asks for GRPO"),
        (AXOLOTL | {"reward_model": True}, "a reward model"),
        (FACTORY | {"stage": "ppo"}, "asks for PPO"),
        (FACTORY | {"finetuning_type": "freeze"}, "Pass lora.rank=16"),
        (FACTORY | {"adapter_name_or_path": "a,b"}, "--merge"),
        (FACTORY | {"do_train": False}, "does not train"),
        (TRL | {"num_generations": 8}, "online reinforcement learning"),
        (TRL | {"cpo_alpha": 1}, "asks for CPO"),
        (TRL | {"learning_rate": "fast"}, "theirs.yaml:3: learning_rate: fast .* a valid number"),
        (TRL | {"learning_rate": -1}, "theirs.yaml:3: .* train.lr cannot be -1"),
        (TRL | {"eval_strategy": "often"}, "Expected: no, steps or epoch"),
        (TRL | {"gradient_accumulation_steps": 0}, "greater than 0"),
        (with_dataset(split="train[a]"), "Expected: a split such as"),
        (AXOLOTL | {"datasets": ["org/d"]}, "datasets: .* a valid dictionary"),
        ({"base_model": "org/m"}, "names no data. Pass --data"),
        ({"dataset_name": "org/d"}, "names no model. Pass --model"),
        ({"model": {"name": "m"}, "data": {"train": "d"}}, "is a finetune config"),
        ({"services": 1}, "not a config of axolotl"),
        ("", "no `key: value` lines"),
    ],
)
def test_a_method_that_is_lacking_or_a_bad_value_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Result(settings)


def test_the_batch_is_the_product_over_devices():
    sizes = {"micro_batch_size": 2, "gradient_accumulation_steps": 3}
    assert Result(AXOLOTL | sizes, gpus=4).has({"train.batch_size": 24}).translation.devices == 4
    stated = sizes | {"dp_shard_size": 2, "sample_packing": True}
    packed = Result(AXOLOTL | stated, gpus=4).has({"train.batch_size": 12, "data.packing": True})
    assert packed.translation.examples_per_step is None


def test_intervals_follow_the_steps_or_say_that_they_could_not():
    settings = AXOLOTL | {"val_set_size": 0.1, "evals_per_epoch": 4, "save_steps": 0.1}
    Result(settings, steps=90, steps_per_epoch=30).has({"eval.every": 8, "checkpoint.every": 9})
    unknown = Result(settings).entries
    assert {unknown[key].status for key in ("evals_per_epoch", "save_steps")} == {"not_carried"}


def test_slices_and_limits_become_a_sample_of_the_same_size():
    Result(with_dataset(split="train[10%:30%]"), records=(500,)).has({"data.max_examples": 100})
    Result(with_dataset(split="train[:40]")).has({"data.max_examples": 40})
    limited = FACTORY | {"max_samples": 100, "val_size": 20}
    Result(limited, records=(400,)).has({"data.max_examples": 80, "data.eval_fraction": 0.05})
    Result(limited, records=(50,)).has({"data.max_examples": None, "data.eval_fraction": 0.4})
    mixed = Result(FACTORY | {"dataset": "mine,other", "max_samples": 100}, records=(50, 900))
    assert "max_samples" in mixed.has({"data.max_examples": 150}).loud


def test_a_held_out_slice_of_the_training_split_is_not_trained_on():
    held_out = {"test_datasets": with_dataset(split="train[90%:]")["datasets"]}
    result = Result(with_dataset(split="train[:90%]") | held_out, records=(200,))
    result.has({"data.eval": None, "data.eval_fraction": 0.1, "data.max_examples": 180})


def test_a_folder_s_files_are_assigned_to_splits_by_their_names():
    for name in ("train.jsonl", "test.jsonl", "README.md"):
        Path("data", name).touch()
    result = Result(TRL | {"dataset_name": "data", "eval_strategy": "epoch"})
    result.has({"data.train": ["data/train.jsonl"], "data.eval": ["data/test.jsonl"]})


def test_the_handbook_s_mixer():
    mixer = {"dataset_mixer": {"org/d": 0.5}, "dataset_splits": ["train_sft", "test_sft"]}
    result = Result({"model_name_or_path": "m", "eval_strategy": "epoch"} | mixer, records=(60,))
    assert [s.split for s in result.config.data.train + result.config.data.eval] == mixer[
        "dataset_splits"
    ]
    result.has({"data.max_examples": 30})


def test_dataset_info_gives_each_source_its_columns(index):
    index(
        qa={"file_name": "qa.csv", "columns": {"prompt": "q", "query": "c", "response": "a"}},
        talk={"hf_hub_url": "org/t", "formatting": "sharegpt", "tags": {"user_tag": "client"}},
        pictures={"file_name": "p.json", "columns": {"images": "i"}},
    )
    result = Result(FACTORY | {"dataset": "qa, talk"})
    qa, talk = result.config.data.train
    assert (qa.path, qa.columns.prompt, qa.columns.completion) == ("data/qa.csv", ("q", "c"), "a")
    assert (talk.path, talk.format, talk.columns.messages) == ("org/t", "chat", "conversations")
    assert result.loud == {"dataset_info.talk.tags.user_tag"}
    with pytest.raises(InputError, match="training on images"):
        Result(FACTORY | {"dataset": "pictures"})


@pytest.mark.parametrize(
    ("name", "own", "chosen", "is_loud"),
    [
        ("llama3", "<|start_header_id|>", "auto", False),
        ("llama3", "<|im_start|>", "auto", True),
        ("qwen", "", "chatml", False),
        ("qwen3_nothink", "<|im_start|>", "auto", False),
        ("vicuna", "", "auto", True),
        ("qwen", None, "auto", True),
    ],
)
def test_a_template_s_name_is_compared_with_the_model_s_template(name, own, chosen, is_loud):
    result = Result(FACTORY | {"template": name}, chat_template=own)
    assert bool(result.has({"data.chat_template": chosen}).loud) == is_loud


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (r"layers\.\d+\.attn\.(q|v)", ["q", "v"]),
        (r".*1\.mlp.*", ["1.mlp.up"]),
        (["q", "absent"], ["q"]),
        ("all-linear", None),
        (None, ["v"]),
    ],
)
def test_lora_targets_are_the_layers_that_peft_would_take(theirs, ours):
    settings = TRL | {"beta": 0.1, "use_peft": True, "lora_target_modules": theirs}
    result = Result(settings, linear_layers=LAYERS, default_lora_targets=["v"])
    assert not result.has({"lora.targets": ours}).loud


def test_trl_s_script_is_told_from_its_keys_its_data_or_its_name():
    def objective(settings, *overrides, **more):
        return Result(TRL | settings, *overrides, **more).config.train.objective

    assert objective({"beta": 0.1}) == objective({}, data_objective="dpo") == "dpo"
    assert objective({"beta": 0.1}, name="orpo.yaml") == "orpo"
    assert objective({"output_dir": "out/m-dpo"}, data_objective="sft") == "sft"
    assert objective({"beta": 0.1}, data_objective="kto") == "kto"
    assert objective({"cpo_alpha": 1}, "train.objective=simpo") == "simpo"


def test_trl_trains_every_turn_of_a_chat_but_only_a_completion():
    Result(TRL, columns=("messages",)).has({"data.train_on": "all"})
    Result(TRL, columns=("prompt", "completion")).has({"data.train_on": "answers"})
    Result(TRL | {"assistant_only_loss": True}, columns=("messages",)).has(
        {"data.train_on": "answers"}
    )


def test_the_command_line_wins_also_over_a_key_that_would_displace_it():
    settings = with_dataset(split="train[:5]", field_messages="turns")
    settings |= {"max_steps": 9, "warmup_ratio": 0.1, "chat_template_kwargs": {"a": 1}}
    overrides = "train.epochs=2", "train.warmup_steps=3", "data.template_kwargs.b=2"
    result = Result(settings, *overrides, options={"model.name": "mine", "data.train": "my.jsonl"})
    result.has({"model.name": "mine", "data.train": ["my.jsonl"], "data.max_examples": None})
    result.has({"train.steps": None, "train.warmup_ratio": None, "data.columns.messages": "turns"})
    result.has({"data.template_kwargs": {"a": 1, "b": 2}})
    overridden = {key for key, entry in result.entries.items() if entry.status == "overridden"}
    expected = {"base_model", "datasets[0].path", "datasets[0].split", "max_steps", "warmup_ratio"}
    assert overridden == expected


def test_other_data_or_another_model_does_not_get_names_that_it_lacks():
    settings = with_dataset(field_messages="turns")
    settings |= {"adapter": "lora", "lora_target_modules": ["q_proj"]}
    facts = {"columns": ("question", "answer"), "linear_layers": LAYERS}
    result = Result(settings, options={"data.train": "my.jsonl"}, **facts)
    result.has({"data.format": "chat", "data.columns.messages": None, "lora.targets": None})
    assert result.entries["datasets[0].field_messages"].status == "overridden"
    assert result.loud == {"lora_target_modules"}


def test_a_repeated_key_takes_its_last_value_and_credentials_are_not_shown():
    text = yaml.safe_dump(FACTORY) + "seed: 1\nseed: 2\nhf_hub_token: abc123\nx: {api_key: abc123}"
    result = Result(text).has({"train.seed": 2})
    assert [e.status for e in result.translation.entries if e.key == "seed"] == [
        "carried",
        "no_effect",
    ]
    assert "abc123" not in str(result.translation.entries)


def test_an_output_folder_that_is_in_use_is_left_alone():
    Result(TRL | {"output_dir": "new"}).has({"output": "new"})
    Result(TRL | {"output_dir": "data"}).has({"output": "runs/ours"})


def test_a_feature_that_is_turned_off_is_no_loss():
    assert unmatched.explain("use_dora", False, "")[0] == "none"
    assert unmatched.explain("mix_strategy", "concat", "")[0] == "none"
    assert unmatched.explain("mix_strategy", "interleave_over", "")[0] == "result"


@pytest.mark.parametrize("settings", [AXOLOTL, FACTORY, TRL, {"use_dora": True}])
def test_training_on_another_trainer_s_config_points_to_init(settings):
    Path("theirs.yaml").write_text(yaml.safe_dump(settings))
    with pytest.raises(InputError, match="`finetune init --from FILE` translates"):
        load_config("theirs.yaml")
