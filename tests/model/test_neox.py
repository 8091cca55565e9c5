import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.utils import parameters_to_vector as to_vector

from finetune.model import family_of
from finetune.model.load import load_tokenizer
from tests.support import (
    DEVICE,
    PYTHIA,
    SAMPLE,
    assert_matches_stock,
    flat_gradient,
    load_stock,
    make_trainer,
    relative_error,
    save_model,
    series,
    stock_loss,
    tiny_model,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_parallel_residual": False},
        {"rotary_pct": 1.0},
        {"rope_parameters": YARN},
        {"attention_bias": False},
        {"tie_word_embeddings": True},
    ],
    ids=lambda changes: next(iter(changes), "pythia"),
)
def test_packed_rows_give_the_loss_and_gradient_of_examples_run_alone(
    base, tokenizer, tmp_path, changes
):
    folder = save_model(tiny_model(**changes), tokenizer, tmp_path / "model")
    assert assert_matches_stock(base | {"model.name": folder}).engine.shape.packed


@pytest.mark.parametrize(
    "keys",
    [{"attention.backend": "eager"}, {"data.packing": False}, {"memory.checkpointing": True}],
    ids=lambda keys: next(iter(keys)),
)
def test_settings_do_not_change_the_gradient(base, keys):
    trainer = assert_matches_stock(base | keys)
    assert trainer.engine.model.model.is_gradient_checkpointing == ("memory.checkpointing" in keys)


def test_packed_rows_of_real_pythia_match_the_stock_model(base):
    trainer = make_trainer(base | {"model.name": PYTHIA})
    rows, stock = trainer.sampler.rows(1), load_stock(PYTHIA)
    expected = stock_loss(stock, rows)
    expected.backward()
    assert trainer.engine.backward(rows).item() == pytest.approx(expected.item(), abs=1e-4)
    assert relative_error(flat_gradient(trainer.engine.model.model), flat_gradient(stock)) < 0.01


def test_centring_changes_the_weights_and_not_the_function():
    ids = load_tokenizer(PYTHIA)(SAMPLE.read_text()[:900], return_tensors="pt").input_ids.to(DEVICE)
    stock, centred = load_stock(PYTHIA), load_stock(PYTHIA)
    family_of(centred).centre(ids[:, :100])
    with torch.no_grad():
        before, after = (model.double()(ids).logits for model in (stock, centred))
    assert after.mean(-1).abs().max() < 1e-4 < before.mean(-1).abs().mean()
    assert (to_vector(centred.parameters()) - to_vector(stock.parameters())).abs().max() > 10
    assert (before.softmax(-1) - after.softmax(-1)).abs().max() < 1e-3


def test_real_pythia_passes_parity_in_bf16_only_when_centred(base, monkeypatch):
    keys = base | {
        "model.name": PYTHIA,
        "train.precision": "bf16",
        "train.steps": 1,
        "data.max_length": 512,
    }

    def cosine():
        trainer = make_trainer(keys)
        trainer.train()
        return series(trainer.history.records, "parity/grad_cosine")[0]

    assert cosine() >= 0.99
    monkeypatch.setattr("finetune.model.neox.NeoX.centre", lambda *_: "skipped")
    assert cosine() < 0.9


def test_all_blocks_share_one_graph_and_nothing_compiles_after_step_1(base):
    counters.clear()
    keys = {"train.compile": True, "train.micro_batch_size": 2, "data.eval_fraction": 0}
    trainer = assert_matches_stock(base | keys | {"train.steps": 6})
    assert counters["stats"]["unique_graphs"] == 2  # a block, and the loss
    assert not counters["graph_break"]
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    assert trainer.history.failed_checks == 0
