from dataclasses import replace

import pytest
import torch
from torch.nn.utils import parameters_to_vector as to_vector

from finetune.models import wrap_model
from finetune.models.load import load_tokenizer
from finetune.models.precision import RoundingError, centre, choose_block_precision
from finetune.models.specs import SPECS
from finetune.models.specs.neox import gpt_neox
from finetune.utils.errors import InputError, RunError
from tests.support import (
    DEVICE,
    PYTHIA,
    SAMPLE,
    load_stock,
    make_trainer,
    save_model,
    stock_loss,
    tiny_model,
)

BF16 = {"train.precision": "bf16", "data.max_length": 512}


def check(trainer):
    return trainer.checker.check(trainer.sampler.rows(1))


def block_dtypes(trainer):
    kernels = trainer.runner.model.kernels
    return kernels.attention_dtype, kernels.mlp_dtype


def test_centring_changes_the_weights_and_not_the_function():
    ids = load_tokenizer(PYTHIA)(SAMPLE.read_text()[:900], return_tensors="pt").input_ids.to(DEVICE)
    stock, centred = load_stock(PYTHIA), load_stock(PYTHIA)
    centre(wrap_model(centred), ids[:, :100])
    with torch.no_grad():
        before, after = (model.double()(ids).logits for model in (stock, centred))
    assert after.mean(-1).abs().max() < 1e-4 < before.mean(-1).abs().mean()
    assert (to_vector(centred.parameters()) - to_vector(stock.parameters())).abs().max() > 10
    assert (before.softmax(-1) - after.softmax(-1)).abs().max() < 1e-3


def test_centring_that_changes_the_function_stops_the_run(base, monkeypatch):
    monkeypatch.setitem(SPECS, "gpt_neox", lambda model: replace(gpt_neox(model), rotary_dim=0))
    with pytest.raises(RunError, match="centring changed the loss"):
        make_trainer(base | {"model.name": PYTHIA})


@pytest.mark.pinned_only
def test_each_part_of_the_precision_policy_brings_real_pythia_nearer_to_fp32(
    base, monkeypatch, caplog
):
    keys = base | BF16 | {"model.name": PYTHIA, "train.batch_size": 1}
    with caplog.at_level("INFO"):
        with_policy = check(make_trainer(keys))
    assert "block precision: fp16, as bf16 misplaces" in caplog.text
    assert abs(with_policy.loss_delta) <= 0.005
    keys |= {"train.block_precision": "bf16"}
    centred = check(make_trainer(keys))
    assert centred.grad_cosine >= 0.99
    assert 1 - with_policy.grad_cosine < (1 - centred.grad_cosine) / 3
    monkeypatch.setattr("finetune.training.inspection.centre", lambda *_: "skipped")
    assert check(make_trainer(keys)).grad_cosine < 0.9


@pytest.mark.parametrize(
    ("run", "attention", "mlp", "blocks"),
    [
        ("bf16", 0.004, 0.004, "bf16"),
        ("bf16", 0.02, 0.002, "fp16-attention"),
        ("bf16", 0.02, 0.004, "fp16"),
        ("fp8", 0.02, 0.004, "fp16-attention"),
    ],
)
def test_the_mlps_follow_attention_into_fp16_sooner_unless_they_are_for_fp8(
    monkeypatch, run, attention, mlp, blocks
):
    errors = {"attention": RoundingError(0, attention, 1), "mlp": RoundingError(0, mlp, 1)}
    monkeypatch.setattr("finetune.models.precision._measure_rounding", lambda *a: errors[a[2]])
    assert choose_block_precision(wrap_model(tiny_model()), "auto", run, None)[0] == blocks


@pytest.mark.pinned_only
def test_pythia_70m_needs_fp16_blocks_and_gets_them(base, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(SAMPLE.read_text()[:900])
    keys = base | BF16 | {"model.name": "EleutherAI/pythia-70m", "data.train": text}
    with_policy, in_bf16 = (
        check(make_trainer(keys | {"train.block_precision": blocks})) for blocks in ("auto", "bf16")
    )
    assert with_policy.grad_cosine >= 0.99 > in_bf16.grad_cosine


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
@pytest.mark.pinned_only
def test_fp16_blocks_keep_parity_when_weight_decay_undoes_the_centring(base, precision):
    keys = {"model.name": PYTHIA, "train.precision": precision, "train.batch_size": 2}
    decay = {"train.lr": 1e-4, "train.weight_decay": 300, "train.steps": 6}
    trainer = make_trainer(base | keys | decay | {"parity.every": 6})
    # Decay shrinks the weights that make the keys' offset, but not the bias that cancels it.
    weight = trainer.runner.model.model.gpt_neox.layers[-1].attention.query_key_value.weight
    before = weight.norm().item()
    trainer.train()
    assert weight.norm().item() < 0.92 * before
    assert trainer.history.failed_checks == 0
    assert trainer.history.records[-1]["parity/grad_cosine"] >= 0.999


def test_a_model_that_does_not_need_fp16_stays_in_bf16(base):
    assert block_dtypes(make_trainer(base | BF16)) == (torch.bfloat16, torch.bfloat16)


@pytest.mark.parametrize(
    ("sharp_layer", "huge", "expected"),
    [
        (0, None, (torch.float16, torch.bfloat16)),  # no MLP comes before the first attention
        (1, None, (torch.float16, torch.float16)),
        (1, "mlp.dense_h_to_4h", (torch.float16, torch.bfloat16)),
        (1, "attention.dense", (torch.bfloat16, torch.bfloat16)),
    ],
)
@pytest.mark.pinned_only
def test_a_sublayer_gets_fp16_if_it_needs_it_and_would_not_overflow(
    base, tokenizer, tmp_path, caplog, sharp_layer, huge, expected
):
    model = tiny_model()
    with torch.no_grad():
        model.gpt_neox.layers[sharp_layer].attention.query_key_value.weight *= 10
        model.gpt_neox.layers[0].mlp.dense_4h_to_h.weight *= 30
        if huge:
            model.gpt_neox.layers[1].get_submodule(huge).bias += 1e5
    folder = save_model(model, tokenizer, tmp_path / "model")
    with caplog.at_level("INFO"):
        assert block_dtypes(make_trainer(base | BF16 | {"model.name": folder})) == expected
    assert ("would overflow fp16" in caplog.text) == bool(huge)


@pytest.mark.parametrize("keys", [{}, BF16 | {"train.fast_path": False}])
def test_a_block_precision_that_cannot_be_had_is_refused(base, keys):
    with pytest.raises(InputError, match=r"train\.block_precision"):
        make_trainer(base | keys | {"train.block_precision": "fp16"})


@pytest.mark.pinned_only
def test_the_export_is_no_worse_than_the_original_in_half_precision(base, cli):
    keys = BF16 | {"model.name": PYTHIA, "train.lr": 0, "train.steps": 1, "parity.every": 0}
    keys |= {"train.batch_size": 1, "data.eval_fraction": 0, "checkpoint.keep": 0}
    assert cli("train", *(f"{key}={value}" for key, value in keys.items()))[0] == 0
    rows = make_trainer(base | keys).corpus.train[:2]
    ids = torch.tensor(rows[0][0].input_ids[None], device=DEVICE).long()

    def log_probs(model):
        return model(ids).logits[0].double().log_softmax(-1)

    def divergence(name, dtype):
        """Return the KL divergence from fp32, in which errors cannot cancel as in a mean loss."""
        half = log_probs(load_stock(name, dtype, "sdpa"))
        return torch.nn.functional.kl_div(half, in_fp32, reduction="batchmean", log_target=True)

    with torch.no_grad():
        exact, same = (stock_loss(load_stock(name), rows).item() for name in (PYTHIA, "run/model"))
        assert same == pytest.approx(exact, abs=1e-4)
        in_fp32 = log_probs(load_stock(PYTHIA))
        for dtype in (torch.bfloat16, torch.float16):
            assert divergence("run/model", dtype) < divergence(PYTHIA, dtype) / 2, dtype
