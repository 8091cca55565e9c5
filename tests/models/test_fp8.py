import pytest
import torch

from finetune.config.schema import FP8_LIMITS, ParityLimits
from finetune.utils.errors import InputError
from tests.support import PYTHIA, make_config, make_trainer, save_model, series, tiny_model

pytest.importorskip("torchao")

FP8 = {"train.precision": "fp8"}


@pytest.fixture
def anywhere(monkeypatch):
    """A CPU casts alike, and sums in fp32."""
    monkeypatch.setattr("finetune.utils.device.missing_for_fp8", lambda _: None)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["gpt_neox", "llama"])
@pytest.mark.pinned_only
def test_it_trains_within_its_own_limits(base, tokenizer, anywhere, kind, compiled):
    name = save_model(tiny_model(kind), tokenizer, "model")
    keys = {"model.name": name, "train.block_precision": "fp8", "train.compile": compiled}
    trainer = make_trainer(base | FP8 | keys)
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train()
    records = trainer.history.records
    assert trainer.history.failed_checks == 0
    assert all(0.98 < cosine < 0.9995 for cosine in series(records, "parity/grad_cosine"))
    first, last = series(records, "eval/loss")
    assert last < first - 0.1


@pytest.mark.pinned_only
def test_a_limit_that_it_cannot_meet_is_put_down_to_precision(cli, anywhere):
    keys = "train.precision=fp8", "train.block_precision=fp8", "parity.min_grad_cosine=0.9999"
    status, out, _ = cli("parity", *keys, "--tokens=100")
    assert (status, "Culprit: precision" in out) == (3, True)


def test_its_limits_are_its_own_unless_the_config_names_one(base):
    assert make_config(base).limits == ParityLimits(0.01, 0.99, 0.1, 0.5)
    named = make_config(base | FP8 | {"parity.min_grad_cosine": 0.99})
    assert named.limits == FP8_LIMITS._replace(min_grad_cosine=0.99) != FP8_LIMITS


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora.rank": 4}, "matrices that are trained.*set model.quantization=fp8"),
        ({"train.fast_path": False}, "a model on the fast path"),
        ({"data.max_length": 100}, "multiples of 16"),
        ({"model.name": PYTHIA}, "no matmul is left for fp8"),
    ],
)
def test_a_run_that_it_would_not_reach_is_refused(base, anywhere, keys, message):
    with pytest.raises(InputError, match=message):
        make_trainer(base | FP8 | keys)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cpu_refuses_it(cli):
    status, _, err = cli("train", "train.precision=fp8")
    assert (status, "fp8 needs an Ada or Hopper GPU" in err) == (2, True)
