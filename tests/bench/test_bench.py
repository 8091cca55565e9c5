import json
import pickle
import re
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from finetune.artifacts.ownership import is_foreign
from finetune.bench import runner, unsloth_peer
from finetune.bench.options import DEFAULTS, PEERS
from finetune.bench.tables import render
from finetune.bench.trainers import PeerTrainer
from finetune.bench.workload import Workload, architecture
from finetune.cli import main
from finetune.models.load import empty_model
from finetune.utils.errors import RunError
from tests.support import DEVICE, load_stock, make_config, save_model, tiny_model

QUICK = ["train.batch_size=2", "train.compile=false", "train.steps=3", "attention.backend=sdpa"]
SMALL = ["--shape=pythia-14m", "data.max_length=64", *QUICK]


def bench(capfd, *arguments):
    assert main(["bench", *arguments, "train.lr=1e-3", "--json"]) == 0
    return json.loads(capfd.readouterr().out)


@pytest.mark.usefixtures("forked_workers")
def test_ours_and_the_peers_train_the_same_model_on_the_same_batches(capfd):
    report = bench(
        capfd, *SMALL, "--layers=2", "--lengths=mixed", "--peers=sdpa,eager", "--attention=32,64"
    )
    ours, *peers = report["results"].values()
    assert list(report["results"]) == ["finetune", "sdpa", "eager"]
    assert ours["parity_checks"] and ours["first_step_s"] > 0
    for peer in peers:
        assert ours["last_loss"] == pytest.approx(peer["last_loss"], abs=0.005)
        assert peer["speed_ratio"] == ours["tokens_per_s"] / peer["tokens_per_s"]
        assert f"{peer['speed_ratio']:.2f}x" in render(report)
    assert [peer["attention"] for peer in peers] == ["sdpa", "eager"]
    assert "pythia-14m (first 2 layers)" in render(report)
    times = report["attention"]["times"]
    timed = {
        (t["rows"], t["length"]) for t in times if t["backend"] == "sdpa" and t["milliseconds"]
    }
    assert timed == {(rows, length) for rows in ("full", "packed") for length in (32, 64)}
    assert all(bool(t["milliseconds"]) != bool(t["failure"]) for t in times)
    assert json.loads(Path("runs/bench/bench.json").read_text()) == report
    assert not any(map(is_foreign, Path("runs/bench").iterdir()))  # A rerun may replace them.
    labels = set(ElementTree.parse("runs/bench/bench.svg").getroot().itertext())
    assert {
        "finetune",
        "transformers SDPA",
        "packed rows",
        f"{ours['tokens_per_s']:,.0f}",
    } <= labels


@pytest.mark.usefixtures("forked_workers")
def test_a_users_model_and_data_are_benchmarked_with_lora(capfd, tokenizer, orders):
    folder = save_model(tiny_model("llama"), tokenizer, "a $x^$ model")
    inputs = f"model.name={folder}", f"data.train={orders}", "data.max_length=256", "lora.rank=4"
    report = bench(capfd, *inputs, *QUICK, "--peers=sdpa,sdpa-bf16", "--attention=none")
    ours, *peers = (result["last_loss"] for result in report["results"].values())
    assert peers == pytest.approx([ours, ours], abs=0.005)
    assert "attention" not in report
    assert "a $x^$ model with LoRA 4" in Path("runs/bench/bench.svg").read_text()


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(runner, "in_new_process", lambda work, *arguments: work(*arguments))
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")


@pytest.mark.usefixtures("in_this_process")
def test_a_peer_runs_a_model_without_sdpa_on_grouped_experts(capfd, tokenizer):
    sizes = {"head_dim": 32, "num_key_value_heads": 1, "num_local_experts": 4, "sliding_window": 16}
    folder = save_model(tiny_model("gpt_oss", num_experts_per_tok=2, **sizes), tokenizer, "moe")
    inputs = f"model.name={folder}", "data.max_length=64", "train.precision=fp32"
    keys = *QUICK, "attention.backend=eager", "--peers=sdpa", "--attention=none"
    report = bench(capfd, *inputs, *keys)
    ours, peer = report["results"].values()
    assert peer["last_loss"] == pytest.approx(ours["last_loss"], abs=0.005)
    assert peer["attention"] in ("eager", "flex_attention")
    assert re.search("attention, (grouped_mm|auto) experts", render(report))  # 5.27 says auto.


@pytest.mark.usefixtures("in_this_process")
def test_a_peer_that_raises_or_dies_does_not_end_the_benchmark(capfd, monkeypatch):
    backward, run_peer = PeerTrainer.backward, runner._run_peer

    def faulty(trainer, *arguments):
        if trainer.peer == PEERS["eager"]:
            raise TypeError("an unexpected argument")
        return backward(trainer, *arguments)

    def dying(peer, *arguments):
        if peer.compiled:
            raise RunError("a worker process was killed")
        return run_peer(peer, *arguments)

    monkeypatch.setattr(PeerTrainer, "backward", faulty)
    monkeypatch.setattr(runner, "_run_peer", dying)
    peers = "--peers=eager,sdpa-compiled,sdpa", "--peer-attention=eager", "--attention=none"
    report = bench(capfd, *SMALL, "--layers=1", "parity.every=0", *peers)
    _, raised, died, last = report["results"].values()
    assert raised == {"failure": "an unexpected argument"}
    assert died == {"failure": "a worker process was killed"}
    assert (last["attention"], last["speed_ratio"] > 0) == ("eager", True)


@pytest.mark.usefixtures("in_this_process")
def test_unsloth_is_given_our_weights_and_adapters(tmp_path):
    keys = {"model.name": "random", "data.train": "random", "lora.rank": 4, "lora.alpha": 12}
    config, workload = make_config(keys), Workload("pythia-14m", "full", 1)
    saved = pickle.loads(runner._save_for_unsloth(config, workload, tmp_path))
    ours, theirs = (
        workload.model(config, DEVICE).bfloat16(),
        load_stock(saved.folder, torch.bfloat16),
    )
    assert all(map(torch.equal, ours.parameters(), theirs.cpu().parameters()))
    assert saved.lora_targets == ["dense", "dense_4h_to_h", "dense_h_to_4h", "query_key_value"]
    assert saved.lora_alpha == 12


@pytest.mark.parametrize(
    ("quantization", "fits", "expected"),
    [
        ("none", True, [(False, False)]),
        ("none", False, [(False, False), (False, True)]),
        ("nf4", True, [(True, True)]),
    ],
)
def test_unsloth_checkpoints_in_4_bits_or_when_out_of_memory(
    monkeypatch, tmp_path, quantization, fits, expected
):
    peers = []

    def run(work, peer, *_):
        if work is runner._save_for_unsloth:
            return b""
        peers.append(peer)
        return {"tokens_per_s": 1} if fits or peer.checkpointing else {"failure": "out of memory"}

    monkeypatch.setattr(runner, "in_new_process", run)
    monkeypatch.setattr(runner, "find_spec", bool)
    keys = {"model.quantization": quantization, "output": str(tmp_path)}
    config = make_config(DEFAULTS | keys)
    assert runner._result_or_failure(PEERS["unsloth"], config, None) == {"tokens_per_s": 1}
    assert [(peer.nf4, peer.checkpointing) for peer in peers] == expected


def test_a_copy_for_unsloth_that_has_no_room_is_not_made(monkeypatch, tmp_path):
    monkeypatch.setattr(unsloth_peer, "free_host_bytes", lambda: 2**20)
    with pytest.raises(RunError, match="Keep fewer --layers"):
        unsloth_peer.save_model(make_config(DEFAULTS), Workload("pythia-14m", "full"), tmp_path)


@pytest.mark.gpu
@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("limit", [0.01, 1])
def test_the_peers_have_a_memory_limit_of_their_own(capfd, limit):
    keys = "--peers=sdpa", "--attention=none", "parity.every=0", f"--peer-limit-gib={limit}"
    report = bench(capfd, *SMALL, "--layers=1", *keys)
    peer = report["results"]["sdpa"]
    if limit < 1:
        assert peer == {"failure": "out of memory"}
    else:
        assert f"{peer['reserved_gib']:.2f} of 1 GiB reserved" in render(report)


@pytest.mark.skipif(bool(find_spec("unsloth")), reason="needs a machine without Unsloth")
def test_a_missing_unsloth_is_refused_by_name_and_listed_otherwise(capfd):
    assert main(["bench", *SMALL, "--peers=unsloth"]) == 2
    assert "unsloth is not installed" in capfd.readouterr().err
    result = runner._result_or_failure(PEERS["unsloth"], None, None)
    assert result == {"failure": "unsloth is not installed"}


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        ("llama-3.1-70b", 70_553_706_496),
        ("gemma-3-1b", 999_885_952),
        ("gemma-4-e2b", 4_628_569_344),
        ("phi-4-mini", 3_836_021_760),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-1.7b", 1_720_574_976),
        ("qwen3-4b", 4_022_468_096),
        ("qwen3.5-0.8b", 752_393_024),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("gpt-oss-20b", 20_914_757_184),
        ("olmo-2-1b", 1_484_916_736),
    ],
)
def test_a_shape_has_the_published_size_and_can_keep_its_first_layers(shape, weights):
    config = make_config({"model.name": "m", "data.train": "d"})
    whole = empty_model(architecture(shape, config))
    assert whole.num_parameters() == weights

    def shapes(layers):
        return [(name, weight.shape) for name, weight in layers.named_parameters()]

    count = 20 if shape == "gemma-4-e2b" else 4  # Its layers from 15 on share keys and values.
    first = empty_model(architecture(shape, config, count)).model.layers
    assert shapes(first) == shapes(whole.model.layers[:count])


@pytest.mark.usefixtures("forked_workers")
def test_a_benchmark_that_fails_parity_says_so(capfd):
    alone = "--peers=none", "--attention=none", "train.precision=bf16", "parity.max_loss_delta=0"
    assert main(["bench", *SMALL, *alone]) == 3
    assert "parity FAILED" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.steps=2"], "train.steps"),
        (["--layers=7"], "Give 1 to 6"),
        (["--layers=0"], "Give 1 to 6"),
        (["data.train=my.jsonl"], "Give model.name too"),
        (["model.name=some/model"], "it only tokenizes"),
        (["--peers=liger"], "Leave liger out"),  # Even if installed, Liger has no NeoX.
    ],
)
@pytest.mark.usefixtures("forked_workers")
def test_what_cannot_be_timed_is_refused(capfd, arguments, message):
    assert main(["bench", *SMALL, *arguments]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    "option",
    [
        "--peers=sdpa,other",
        "--attention=8",
        "--attention=²",
        "--peer-limit-gib=0",
        "--peer-limit-gib=nan",
    ],
)
def test_a_bad_option_is_refused(capfd, option):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", option])
    assert " is not " in capfd.readouterr().err
