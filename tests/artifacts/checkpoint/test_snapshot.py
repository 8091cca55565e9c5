from contextlib import contextmanager
from types import SimpleNamespace

import torch

from finetune.artifacts.checkpoint.saver import HostSnapshot
from finetune.artifacts.checkpoint.tensors import ModelState


def test_the_copy_is_awaited_on_the_ranks_own_gpu(monkeypatch):
    """CUDA is mocked, as the fault would need a second GPU to show."""
    current, awaited_on = [torch.device("cuda", 0)], []

    @contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    event = SimpleNamespace(synchronize=lambda: awaited_on.append(current[-1]))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: object())
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    rank_device, optimizer = torch.device("cuda", 3), SimpleNamespace(register_step_pre_hook=bool)
    snapshot = HostSnapshot(ModelState({}, optimizer, SimpleNamespace(device=rank_device)))
    snapshot.allocate({"weights": {}})
    list(snapshot.chunks_of("weights"))
    snapshot.release()
    assert awaited_on == [rank_device, rank_device]
