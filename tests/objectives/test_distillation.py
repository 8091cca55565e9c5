"""Distillation computes what two stock models do, and refuses a teacher that cannot teach."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from finetune.data.batch import collate
from finetune.memory import reference as sizes
from finetune.models.decoder import FusedCausalLM
from finetune.training.inputs import load_inputs
from finetune.utils.device import GIB
from tests.memory.test_estimate import peak_bytes
from tests.models.families import family_model
from tests.processes import run_ranks, training
from tests.support import (
    DEVICE,
    PYTHIA,
    assert_as_unbroken,
    curves,
    flat_gradient,
    load_stock,
    make_trainer,
    relative_error,
    rows_of,
    save_model,
    series,
    stock_loss,
    tiny_model,
)

LARGER = {"hidden_size": 128, "num_hidden_layers": 3, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, tokenizer):
    """A wider model of another family than the student's, in bf16, with a padded vocabulary."""
    model = tiny_model("llama", **LARGER, vocab_size=576).bfloat16()
    return save_model(model, tokenizer, tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def base(base, teacher):
    keys = {"train.objective": "distill", "distill.teacher": teacher, "distill.temperature": 2}
    return base | keys | {"train.steps": 2, "train.batch_size": 2, "data.max_length": 192}


def stock_divergence(student, teacher, rows, temperature=2):
    """The mean loss of two stock models over the trained tokens, each example run alone."""
    losses = []
    for example in (example for row in rows for example in row):
        ids, labels = (torch.tensor(part, device=DEVICE).long() for part in example[:2])
        logits = student(ids[None], use_cache=False).logits[0, :-1]
        targets = teacher(ids[None], use_cache=False).logits[0, :-1, : logits.shape[1]].detach()
        p, log_q = (targets / temperature).softmax(-1), (logits / temperature).log_softmax(-1)
        losses.append((p.xlogy(p) - p * log_q[:, : p.shape[1]]).sum(-1)[labels[1:] != -100])
    return temperature**2 * torch.cat(losses).mean()


def assert_exact(trainer):
    parity = trainer.checker.check(trainer.sampler.rows(1))
    assert abs(parity.loss_delta) < 1e-5 and parity.worst_layer_error < 1e-4


def assert_matches_stock(keys):
    """Both the fast path and the parity reference have the stock models' loss and gradient."""
    trainer = make_trainer(keys)
    rows, student = trainer.sampler.rows(1), load_stock(keys["model.name"])
    expected = stock_divergence(student, load_stock(keys["distill.teacher"]), rows)
    expected.backward()
    assert abs(trainer.runner.backward(rows) - expected.item()) < 1e-5
    assert relative_error(flat_gradient(trainer.runner.model.model), flat_gradient(student)) < 1e-4
    assert_exact(trainer)
    return trainer


def assert_same_curves(actual, expected):
    assert len(actual) == len(expected) > 0
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("fast_path", [True, False])
def test_training_and_evaluation_match_the_stock_models(base, fast_path):
    trainer = assert_matches_stock(base | {"train.fast_path": fast_path})
    rows, student = trainer.corpus.eval[:], load_stock(base["model.name"])
    metrics = trainer.runner.evaluate(rows)
    expected = stock_divergence(student, load_stock(base["distill.teacher"]), rows)
    assert metrics["eval/loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert metrics["eval/cross_entropy"] == pytest.approx(
        stock_loss(student, rows).item(), abs=1e-5
    )
    untrained = [[e._replace(labels=0 * e.labels - 100) for e in rows[0]]]  # as on an idle rank
    objective, batch = trainer.runner.objective, collate(untrained, trainer.runner.shape, DEVICE)
    objective.before_forward(batch)
    assert (loss := trainer.runner.model(batch, objective.loss).loss) == 0 and loss.requires_grad
    assert not any(w.requires_grad for w in trainer.runner.objective.teacher.parameters())


def test_windows_soft_caps_and_trained_shared_prefixes(base, tokenizer, orders):
    records = [json.loads(line) for line in orders.read_text().splitlines()]
    lines = (json.dumps(r | {"prompt": records[0]["prompt"] + r["prompt"]}) for r in records)
    Path("prefixed.jsonl").write_text("\n".join(lines))
    models = {
        "model.name": family_model("gemma2", vocab_size=520),
        "distill.teacher": family_model("gemma2", hidden_size=96, final_logit_softcapping=5.0),
    }
    keys = {key: save_model(model, tokenizer, key) for key, model in models.items()}
    keys |= {"data.train": "prefixed.jsonl", "data.train_on": "all", "data.share_prefixes": True}
    trainer = assert_matches_stock(base | keys | {"attention.backend": "eager"})
    assert trainer.runner.step(trainer.sampler.rows(1), 0).shared


def test_a_teacher_with_its_own_blocks_runs_without_its_dropout(base, tokenizer):
    assert_matches_stock(base | {"distill.teacher": save_model(tiny_model("gpt2"), tokenizer, "t")})


def test_only_the_students_experts_are_balanced(base, tokenizer):
    student = save_model(family_model("qwen3-moe"), tokenizer, "student")
    teacher = save_model(family_model("qwen3-moe", hidden_size=96), tokenizer, "teacher")
    assert_exact(make_trainer(base | {"model.name": student, "distill.teacher": teacher}))


def test_lora_with_new_tokens_learns_from_a_4_bit_teacher_that_has_them(base, tiny):
    (tokenizer := AutoTokenizer.from_pretrained(tiny)).add_tokens(["<new>"], special_tokens=True)
    teacher = save_model(tiny_model("llama", **LARGER, vocab_size=576), tokenizer, "teacher")
    keys = {"distill.teacher": teacher, "distill.quantization": "nf4", "lora.rank": 4}
    trainer = make_trainer(base | keys | {"data.special_tokens": "<new>"})
    assert trainer.plan.token_rows and trainer.plan.teacher["storage"] == "nf4 blocks"
    trainer.train_step(1)
    assert_exact(trainer)


def test_the_reference_forms_no_whole_logits_of_a_long_example(base, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_UNCHUNKED_TOKENS", 16)
    monkeypatch.setattr(sizes, "MIN_CHUNK_ELEMENTS", 16 * 576)
    tokens = []

    def record(module, _, output):
        if getattr(module, "out_features", 0) in (512, 576):
            tokens.append(output.shape[1])

    trainer = assert_matches_stock(base)
    with torch.nn.modules.module.register_module_forward_hook(record):
        trainer.checker.check(trainer.sampler.rows(1))
    assert 1 < max(tokens) <= 18
    if DEVICE.type == "cpu":  # The profiler counts the CPU's allocations.
        run, reference = load_inputs(trainer.config).plan().estimator, trainer.checker.reference
        [row], grads = rows_of([64]), trainer.runner.gradients()
        peak = peak_bytes(lambda: reference.differentiate(row, into=grads))
        estimate = sizes.ReferenceEstimator(run, run.teacher).peak(64, offloaded=False)
        assert estimate == pytest.approx(peak, rel=0.15)


@pytest.mark.pinned_only
def test_a_pythia_teacher_gets_the_precision_policy(base):
    tokenizer, student = AutoTokenizer.from_pretrained(PYTHIA), tiny_model(vocab_size=50304)
    keys = {"model.name": save_model(student, tokenizer, "student"), "distill.teacher": PYTHIA}
    keys |= {"train.precision": "bf16", "train.batch_size": 1, "data.max_length": 48}
    trainer = make_trainer(base | keys)
    assert trainer.plan.teacher["block_precision"].startswith("fp16")
    assert trainer.plan.teacher["centring"].startswith("keys moved")
    rows = trainer.sampler.rows(1)
    expected = stock_divergence(load_stock("student"), load_stock(PYTHIA), rows).item()
    parity = trainer.checker.check(rows)
    assert not parity.faults(trainer.config.limits)
    assert parity.reference_loss == pytest.approx(expected, abs=0.002)


def test_parity_finds_a_fault_in_the_teacher_and_names_it(cli, monkeypatch):
    status, out, _ = cli("parity", "--tokens", 64, "--json")
    assert status == 0 and json.loads(out)["stock"]["grad_cosine"] > 0.99
    apply_kernels = FusedCausalLM.apply_kernels

    def spoiled(model, kernels):
        description = apply_kernels(model, kernels)
        for block in model.blocks if model.num_layers == 3 and not kernels.reference_rope else ():
            block.rotate_qkv = None
            block.split_qkv_rope = lambda qkv, _, __, layout: layout.views(qkv)
        return description

    monkeypatch.setattr(FusedCausalLM, "apply_kernels", spoiled)
    status, out, _ = cli("parity", "--tokens", 64, "--json")
    assert status == 3 and json.loads(out)["culprits"] == ["rotary"]


def test_a_run_resumes_exactly_with_the_same_teacher_only(cli, stopped, teacher, tokenizer):
    stopped(1, "parity.every=0")
    other = save_model(tiny_model("llama", **LARGER, vocab_size=576), tokenizer, "other")
    status, _, err = cli("train", f"distill.teacher={other}", "checkpoint.allow_changes=true")
    assert status == 2 and "the teacher has changed" in err
    moved = shutil.copytree(teacher, "moved")
    assert_as_unbroken(cli, f"distill.teacher={moved}", "parity.every=0")
    losses = series(curves(), "eval/loss")
    assert losses[-1] < losses[0]
    assert (
        json.loads(cli("plan", "distill.teacher=run", "--json")[1])["teacher"]["model"]
        == "run/model"
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_match_one_with_another_micro_batch(cli, base, strategy):
    keys = base | {"distill.quantization": "nf4" if strategy == "fsdp" else "none"}
    status, _, err = run_ranks(training(keys, f"distributed.strategy={strategy}"))
    assert status == 0 and "parity holds" in err and "parity failed" not in err, err
    quantization = f"distill.quantization={keys['distill.quantization']}"
    cli("train", quantization, "train.micro_batch_size=2", "parity.every=0", "output=alone")
    assert_same_curves(curves(), curves("alone"))


@pytest.mark.gpu
def test_replayed_graphs_run_the_teacher(base):
    plain, replayed = (make_trainer(base | {"train.cuda_graphs": on}) for on in (False, True))
    for trainer in (plain, replayed):
        trainer.train()
    assert replayed.runner.graphs and not replayed.history.failed_checks
    for key in ("train/loss", "eval/loss", "eval/cross_entropy", "eval/accuracy"):
        expected = series(plain.history.records, key)
        assert series(replayed.history.records, key) == pytest.approx(expected, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_a_compiled_bf16_run_is_captured_and_holds_parity(base, quantization):
    keys = {"train.precision": "bf16", "train.compile": True, "train.cuda_graphs": True}
    trainer = make_trainer(base | keys | {"distill.quantization": quantization})
    trainer.train()
    assert trainer.runner.graphs and not trainer.history.failed_checks
    assert len(series(trainer.history.records, "parity/grad_cosine")) == 2


def test_a_teacher_restricts_packing_and_sharing(cli, tokenizer):
    stateful = save_model(family_model("qwen3.5"), tokenizer, "stateful")
    status, _, err = cli("train", f"distill.teacher={stateful}", "data.share_prefixes=true")
    assert status == 2 and "the teacher has linear attention" in err
    leaky = save_model(tiny_model("bloom"), tokenizer, "leaky")
    keys = "attention.backend=eager", "train.steps=1", "data.eval_fraction=0"
    status, _, err = cli("train", f"distill.teacher={leaky}", *keys)
    assert status == 0 and "a bloom teacher lets packed examples see each other" in err, err
    assert "parity holds" in err and "parity failed" not in err


def test_an_unfit_teacher_is_refused_before_any_weights_load(cli, tiny, tokenizer, monkeypatch):
    def refusal(*keys):
        status, _, err = cli("train", *keys)
        assert status == 2 and "distill.teacher: " in err and "model.name" not in err, err
        return err

    monkeypatch.delattr("finetune.models.load.load_model")
    assert "cannot load the config" in refusal("distill.teacher=./missing/teacher")
    assert "the data adds <new> to the tokenizer" in refusal("data.special_tokens=<new>")
    short = save_model(tiny_model(max_position_embeddings=16), tokenizer, "short")
    assert "Set data.max_length=16" in refusal(f"distill.teacher={short}")
    narrow = save_model(tiny_model(vocab_size=300), tokenizer, "narrow")
    assert "has only 300" in refusal(f"distill.teacher={narrow}")
    (larger := AutoTokenizer.from_pretrained(tiny)).add_tokens(["<more>"])
    other = save_model(tiny_model(vocab_size=576), larger, "other")
    assert "Id 512 is '<more>' to the teacher" in refusal(f"distill.teacher={other}")


def test_the_plan_has_the_teachers_weights_and_suggests_4_bits(cli, base, teacher):
    def plan(*keys):
        return json.loads(cli("plan", *keys, "--json")[1])

    for quantization in ("none", "nf4"):
        trainer = make_trainer(base | {"distill.quantization": quantization, "parity.every": 0})
        size = sum(weight.nbytes for weight in trainer.runner.objective.teacher.parameters())
        assert plan(f"distill.quantization={quantization}")["estimate_gib"]["teacher"] * GIB == size
    large = json.loads((teacher / "config.json").read_text())
    large |= {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 8}
    Path("large").mkdir()
    Path("large/config.json").write_text(json.dumps(large))
    report = plan("distill.teacher=large", "memory.limit_gib=2.8")
    assert not report["fits"] and report["teacher"]["storage"] == "bf16 weights"
    assert report["suggestions"][0]["settings"] == {"distill.quantization": "nf4"}
