import pytest

from finetune.memory import reference as sizes
from finetune.training.inputs import load_inputs
from tests.memory.test_estimate import peak_bytes
from tests.support import DEVICE, make_trainer, rows_of, save_model, tiny_model

LLAMA = {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 448}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the profiler counts the CPU's allocations")
@pytest.mark.parametrize("keys", [{}, {"lora.rank": 2, "model.quantization": "nf4"}], ids=str)
def test_the_estimate_is_what_the_reference_allocates(base, tokenizer, tmp_path, monkeypatch, keys):
    model = tiny_model("llama", hidden_size=128, **LLAMA)
    trainer = make_trainer(
        base | keys | {"model.name": save_model(model, tokenizer, tmp_path / "m")}
    )
    estimator = sizes.ReferenceEstimator(load_inputs(trainer.config).plan().estimator)
    monkeypatch.setattr(sizes, "MAX_UNCHUNKED_TOKENS", 64)
    monkeypatch.setattr(sizes, "MIN_CHUNK_ELEMENTS", 2**16)
    reference = trainer.checker.reference
    _, grads = reference.differentiate(rows_of([65])[0])
    for tokens in (64, 320):
        [row] = rows_of([tokens])
        peak = peak_bytes(lambda row=row: reference.differentiate(row, into=grads))
        assert estimator.peak(tokens, offloaded=False) == pytest.approx(peak, rel=0.1)
