import logging
from dataclasses import replace

import pytest
import torch

from finetune.data.batch import BatchShape
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Autotuner, select_backend, select_fastest
from finetune.ops.attention.base import HALF, BackendSupport
from finetune.ops.attention.pytorch import SdpaAttention
from finetune.utils.errors import InputError
from tests.support import rows_of


class Leaky(SdpaAttention):
    def layout(self, positions):
        return None


class WrongBackward(SdpaAttention):
    def attend(self, q, k, *rest):
        return super().attend(q, 2 * k - k.detach(), *rest)


class NanInPadding(SdpaAttention):
    def attend(self, *arguments):
        output = super().attend(*arguments).clone()
        output[-1, -1] = torch.nan
        return output


class Crashing(SdpaAttention):
    def attend(self, *arguments):
        raise RuntimeError("no kernel image\nand a long trace")


class HalfOnly(SdpaAttention):
    support = BackendSupport(dtypes=HALF)


SPEC = AttentionSpec(BatchShape(2, 32, 20, 2), 2, 16, torch.float32, torch.device("cpu"))
ROWS = rows_of([20, 12], [9, 9])


def select(requested, refusals=None):
    return select_backend(requested, SPEC, ROWS, refusals or {})[0]


@pytest.mark.parametrize(
    ("backend_class", "reason"),
    [
        (Leaky, "wrong output"),
        (WrongBackward, "wrong key gradient"),
        (NanInPadding, "wrong output: relative error nan"),
        (Crashing, "RuntimeError: no kernel image"),
        (HalfOnly, "does not run in float32"),
        (BACKENDS["xformers"], "needs a CUDA GPU"),
    ],
)
def test_a_faulty_backend_stops_the_run_if_named_and_is_passed_over_in_a_list(
    backend_class, reason, monkeypatch, caplog
):
    monkeypatch.setitem(BACKENDS, "flash", backend_class)
    with pytest.raises(InputError, match=f"flash: {reason}"):
        select("flash")
    with caplog.at_level(logging.INFO, "finetune"):
        assert select(["flash", "eager", "sdpa"]) == "eager"
    assert reason in caplog.text


@pytest.mark.parametrize("fastest", ["sdpa", "eager"])
def test_auto_takes_the_fastest_that_is_correct_and_logs_the_table(fastest, monkeypatch, caplog):
    times = {Leaky: 0.1, BACKENDS[fastest]: 1.0}
    monkeypatch.setitem(BACKENDS, "flash", Leaky)
    monkeypatch.setattr(
        Autotuner, "_milliseconds", lambda _, tried, __: times.get(type(tried), 2.0)
    )
    with caplog.at_level(logging.INFO, "finetune"):
        assert select("auto") == fastest
    assert all(f"\n  {name} " in caplog.text for name in BACKENDS)


def test_the_fastest_is_cached_for_its_shape_while_it_stays_correct(monkeypatch, tmp_path):
    def choose(fastest, spec=SPEC):
        backend_class = BACKENDS[fastest]
        monkeypatch.setattr(
            Autotuner, "_milliseconds", lambda _, backend, __: 2 - (type(backend) is backend_class)
        )
        return select_fastest(spec, ROWS, {}).name

    assert choose("sdpa") == choose("eager") == "sdpa"
    for file in (tmp_path / "cache" / "attention").iterdir():
        file.write_bytes(b"\xff\0")
    assert choose("eager") == choose("sdpa") == "eager"
    assert choose("sdpa", replace(SPEC, num_heads=4)) == "sdpa"
    monkeypatch.setitem(BACKENDS, "eager", Leaky)
    assert choose("eager") == "sdpa"


def test_the_model_can_rule_a_backend_out():
    assert select("auto", {"sdpa": "it drops the soft cap"}) == "eager"
