"""The options of `accelerate launch`: which give a warning, and which do not."""

import logging
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from accelerate.commands import launch
from accelerate.utils import launch as launch_utils

from finetune.config import apply_overrides
from finetune.config.schema import dotted_keys
from finetune.distributed import Group, launcher
from finetune.entrypoint import QUIET_DEFAULTS
from tests.processes import ACCELERATE, ONE, free_port, run
from tests.support import ROOT

REQUIRED = {"model.name": "m", "data.train": "d"}
FSDP = "--use_fsdp --num_processes=2"
FP8 = "--mixed_precision=fp8"
PARALLEL = f"{FSDP} --fsdp_version=2 --use_parallelism_config --parallelism_config"
# What `accelerate config` writes if its questions about FSDP2 get the usual answers.
FSDP_FILE = {
    "distributed_type": "FSDP",
    "mixed_precision": "no",
    "num_processes": 2,
    "fsdp_config": {
        "fsdp_version": 2,
        "fsdp_reshard_after_forward": True,
        "fsdp_offload_params": False,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        "fsdp_cpu_ram_efficient_loading": True,
        "fsdp_activation_checkpointing": False,
    },
}
SCRIPT = f"""
from finetune.config import apply_overrides
from finetune.distributed import join_group
from finetune.distributed.launcher import check_launcher_options
check_launcher_options(apply_overrides({REQUIRED}), join_group())
"""


def config(*overrides):
    return apply_overrides(REQUIRED, overrides)


def named_options(text):
    return set(re.findall(r"--(\w+)=", text))


@pytest.fixture
def warning(monkeypatch, caplog):
    """`warning(flags, *overrides)` returns the log of a run with the launcher's environment.

    Accelerate's own code builds that environment, but starts no process.
    """
    monkeypatch.setattr("os.environ", os.environ.copy())
    monkeypatch.setattr(launch, "default_config_file", "absent.yaml")
    monkeypatch.setattr(launch, "is_bf16_available", lambda _: True)
    monkeypatch.setattr(launch_utils, "is_fp8_available", lambda: True)
    monkeypatch.setattr(launch_utils, "is_port_in_use", lambda _: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)

    def check(flags, *overrides, device="cpu", rank=0, variables=()):
        words = [*flags.split(), "train.py"]
        args = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))[0]
        if args.use_fsdp or args.multi_gpu:
            environment, world_size = launch_utils.prepare_multi_gpu_env(args), args.num_processes
        else:
            environment, world_size = launch_utils.prepare_simple_launcher_cmd_env(args)[1], 1
        parent = SimpleNamespace(cmdline=lambda: ["python", "/bin/accelerate", "launch", *words])
        caplog.clear()
        with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "finetune"):
            patch.setattr("os.environ", environment | dict(variables))
            patch.setattr("psutil.Process", lambda _: parent)
            group = Group(torch.device(device), rank, world_size)
            launcher.check_launcher_options(config(*overrides), group)
        assert len(caplog.messages) <= 1
        return "".join(caplog.messages)

    return check


@pytest.mark.parametrize(
    "flags",
    ["", " ".join(QUIET_DEFAULTS), "--multi_gpu --num_processes=2", FSDP, f"{PARALLEL}_tp_size=1"],
)
def test_the_launchers_defaults_give_no_warning(warning, flags):
    assert not warning(flags, "train.precision=bf16", "train.compile=true")


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--mixed_precision bf16", "train.precision", "bf16"),
        (FP8, "train.precision", "fp8"),
        ("--gradient_accumulation_steps 4", "train.batch_size", "8 train.micro_batch_size=2"),
        ("--gradient-clipping=0.5", "train.max_grad_norm", "0.5"),
        ("--dynamo_backend=inductor", "train.compile", "true"),
        ("--dynamo_use_fullgraph", "train.compile", "true"),
        ("--dynamo_use_regional_compilation", "train.compile", "true"),
        (f"{FSDP} --fsdp_activation_checkpointing=true", "memory.checkpointing", "true"),
        (f"{FSDP} --fsdp_activation_checkpointing_offload=true", "memory.offload", "all"),
        ("--fsdp_activation_checkpointing=true", "memory.checkpointing", "true"),
        ("--offload_optimizer_device=cpu", "memory.offload", "optimizer"),
    ],
)
def test_an_option_is_named_with_our_key_until_the_key_agrees(warning, flags, key, value):
    option = re.findall(r"--([\w-]+)", flags)[-1].replace("-", "_")
    text = warning(flags)
    assert (named_options(text), f"set {key}" in text) == ({option}, True)
    assert not warning(flags, *f"{key}={value}".split())


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--num_processes=2", "started only 1"),
        ("--zero_stage=3", "distributed.strategy"),
        ("--debug", "no key"),
        ("--dynamo_backend=cudagraphs", "with inductor"),
        ("--dynamo_mode=max-autotune", "no key"),
        ("--dynamo_use_dynamic", "static shapes"),
        (f"{FSDP} --fsdp_sharding_strategy=NO_SHARD", "distributed.strategy"),
        (f"{FSDP} --fsdp_reshard_after_forward=false", "distributed.strategy"),
        (f"{FSDP} --fsdp_offload_params=true", "but not weights"),
        (f"{FSDP} --fsdp_auto_wrap_policy=SIZE_BASED_WRAP", "each transformer block"),
        (f"{FSDP} --fsdp_transformer_layer_cls_to_wrap=MLP", "each transformer block"),
        (f"{FSDP} --fsdp_min_num_params=2000", "each transformer block"),
        (f"{FSDP} --fsdp_backward_prefetch=NO_PREFETCH", "default prefetching"),
        (f"{FSDP} --fsdp_forward_prefetch=true", "default prefetching"),
        (f"{FSDP} --fsdp_use_orig_params=false", "no key"),
        (f"{FSDP} --fsdp_cpu_ram_efficient_loading=false", "Rank 0 loads"),
        (f"{FSDP} --fsdp_sync_module_states=false", "Rank 0 loads"),
        (f"{FSDP} --fsdp_state_dict_type=FULL_STATE_DICT", "saved whole"),
        (f"{PARALLEL}_dp_replicate_size=2", "distributed.strategy"),
        *[(f"{PARALLEL}_{kind}_size=2", "no tensor, context") for kind in ("tp", "cp", "sp")],
        *[(f"{FP8} --fp8_{option}", "torchao") for option in ("backend=te", "margin=1")],
    ],
)
def test_an_option_that_no_setting_matches_is_named_with_what_happens(warning, flags, advice):
    text = warning(flags, "train.precision=fp8", "train.compile=true")
    assert (named_options(text), advice in text) == ({re.findall(r"--(\w+)", flags)[-1]}, True)


def test_auto_settings_agree_with_what_the_device_runs(warning):
    flags = "--mixed_precision=bf16 --dynamo_backend=inductor"
    assert not warning(flags, device="cuda")
    assert named_options(warning(flags)) == {"mixed_precision", "dynamo_backend"}
    assert "dynamo_backend" in warning(flags, "train.fast_path=false", device="cuda")


def test_use_fsdp_is_ignored_only_under_ddp(warning):
    assert not warning(f"{PARALLEL}_dp_shard_size=2", "distributed.strategy=fsdp")
    assert named_options(warning(FSDP, "distributed.strategy=ddp")) == {"use_fsdp"}


def test_only_the_main_process_warns(warning):
    assert not warning(f"{FSDP} --mixed_precision=fp16", rank=1)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (FSDP_FILE, set()),
        (FSDP_FILE | {"fsdp_config": {"ignored_modules": "lm_head"}}, {"fsdp_ignored_modules"}),
        (FSDP_FILE | {"fsdp_config": {"fsdp_offload_params": None}}, set()),
        (
            {
                "distributed_type": "NO",
                "mixed_precision": "fp8",
                "fp8_config": {"backend": "AO", "amax_history_length": 16, "fp8_format": "HYBRID"},
            },
            {"fp8_amax_history_length"},
        ),
    ],
)
def test_a_config_file_is_checked_as_flags_are(warning, content, expected):
    Path("launch.yaml").write_text(yaml.safe_dump(content))
    assert named_options(warning("--config_file launch.yaml", "train.precision=fp8")) == expected


@pytest.mark.parametrize("text", ["maybe", "nan", "1e999", "9" * 5000, "\udcff"], ids=range(5))
def test_a_malformed_option_is_named_like_any_other(warning, text):
    variables = {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": text, "FSDP_OFFLOAD_PARAMS": text}
    logged = warning("", variables=variables)
    assert named_options(logged) == {"gradient_accumulation_steps", "fsdp_offload_params"}
    assert len(logged) < 500


@pytest.mark.parametrize("name", ["USE_CPU", "USE_FSDP", "USE_DEEPSPEED", "DEBUG_MODE"])
def test_a_malformed_switch_is_refused(cli, monkeypatch, name):
    monkeypatch.setenv(f"ACCELERATE_{name}", "maybe")
    status, _, err = cli("train")
    assert (status, f"ACCELERATE_{name} must be true or false" in err) == (2, True)


@pytest.mark.parametrize("name", ["train", "parity"])
def test_a_command_warns_once_and_goes_on(cli, monkeypatch, name):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    status, _, err = cli(name, "train.steps=1")
    assert (status, err.count("--mixed_precision=fp16: set train.precision")) == (0, 1)


def test_the_advice_names_real_keys_and_the_docs_list_every_option():
    table = launcher._expected_values(config(), Group(torch.device("cpu")))
    assert set(re.findall(r"\b[a-z]+\.[a-z_]+", " ".join(table))) <= set(dotted_keys())
    page = (ROOT / "docs" / "accelerate.md").read_text()
    options = [option for options in table.values() for option in options]
    assert not [name for name in options if f"--{name}" not in page and "fp8_" not in name]


def test_the_real_launcher_with_flags():
    Path("check.py").write_text(SCRIPT)
    flags = ["--mixed_precision", "fp16", "--gradient_accumulation_steps", "4"]
    status, _, err = run(
        [*ONE, *flags, "check.py"], {"HF_HOME": "home", "CUDA_VISIBLE_DEVICES": ""}
    )
    assert status == 0, err
    assert named_options(err) == {"mixed_precision", "gradient_accumulation_steps"}


def test_the_real_launcher_with_a_config_file():
    Path("check.py").write_text(SCRIPT)
    fsdp = FSDP_FILE["fsdp_config"] | {"fsdp_cpu_ram_efficient_loading": False}
    content = {"num_processes": 1, "main_process_port": free_port(), "fsdp_config": fsdp}
    content["dynamo_config"] = {"dynamo_backend": "INDUCTOR"}
    Path("launch.yaml").write_text(yaml.safe_dump(FSDP_FILE | content))
    flags = ["--config_file=launch.yaml", "--gradient_clipping=0.3"]
    status, _, err = run([*ACCELERATE, *flags, "check.py"])
    assert status == 0, err
    expected = {"dynamo_backend", "fsdp_cpu_ram_efficient_loading", "gradient_clipping"}
    assert named_options(err) == expected
