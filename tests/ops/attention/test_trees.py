from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from finetune.data.batch import BatchShape, Example, collate
from finetune.data.prefixes import Merging, merge
from finetune.ops.attention import BACKENDS, AttentionSpec
from finetune.ops.attention.autotune import Autotuner
from finetune.ops.attention.base import tree_mask
from finetune.ops.attention.pytorch import ChunkedEagerAttention, EagerAttention
from tests.support import DEVICE

RUNS = ((1, 300, 2, 40, 3, 150), (1, 300, 2, 40, 4, 9), (1, 300, 5, 200), (1, 20), (6, 130))
IDS = [np.repeat(runs[::2], runs[1::2]).astype(np.int32) for runs in RUNS]
TREE = merge([Example(ids, ids) for ids in IDS], Merging())
SHAPE = BatchShape(1, 512, 500, 1).as_tree(1000)
OPTIONS = [{}, {"window": 3}, {"window": 270, "gqa_groups": 2}, {"softcap": 9.0}, {"sinks": True}]


def cases():
    for name, backend in (BACKENDS | {"chunked": ChunkedEagerAttention}).items():
        marks = [pytest.mark.gpu] if backend.support.min_capability else []
        if name == "flash4" and not find_spec("flash_attn"):
            marks.append(pytest.mark.skip(reason="needs the flash4 extra"))
        for options in OPTIONS if backend.support.trees else ():
            if all(getattr(backend.support, option, True) for option in options):
                yield pytest.param(backend, options, marks=marks, id=f"{name}-{options}")


@pytest.mark.parametrize(("backend", "options"), list(cases()))
def test_a_backend_gives_each_branch_what_it_gets_alone(backend, options):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    spec = AttentionSpec(SHAPE, 2, 64, dtype, DEVICE, **options)
    assert Autotuner(spec, [TREE]).run(backend, timed=False).failure is None


@pytest.mark.parametrize(
    ("capability", "head_dim", "refusal"),
    [((9, 0), 128, ""), ((9, 0), 256, "heads of up to 128"), ((10, 0), 64, "capability 9.0")],
)
def test_flash4_takes_trees_only_where_its_tiles_fit_their_blocks(capability, head_dim, refusal):
    spec = AttentionSpec(SHAPE, 2, head_dim, torch.bfloat16, DEVICE)
    found = BACKENDS["flash4"].support.refusal_on(spec, capability)
    assert refusal in found if refusal else found is None


def test_the_trial_finds_a_backend_that_lets_branches_see_each_other():
    class Leaking(EagerAttention):
        def tree_layout(self, positions, ends):
            return self.layout(positions)

    spec = AttentionSpec(SHAPE, 2, 16, torch.float32, DEVICE)
    assert "wrong output" in Autotuner(spec, [TREE]).run(Leaking, timed=False).failure


@pytest.mark.parametrize("window", [None, 3, 270])
def test_flex_skips_no_visible_block_and_calls_no_partial_one_full(window):
    batch = collate([TREE], SHAPE, DEVICE)
    backend = BACKENDS["flex"](AttentionSpec(SHAPE, 2, 16, torch.float32, DEVICE, window=window))
    ours, index = backend.layout_of(batch), torch.arange(1000, device=DEVICE)
    dense = tree_mask(batch.positions, batch.ends, window, range(1000))[0, 0]
    assert ours.mask_mod(0, 0, index[:, None], index).equal(dense)
    exact = create_block_mask(ours.mask_mod, 1, None, 1000, 1000, DEVICE)
    assert (ours.to_dense() >= exact.to_dense()).all()
    assert window or ours.to_dense().equal(exact.to_dense())
    assert ours.full_kv_num_blocks.equal(exact.full_kv_num_blocks)
    assert ours.full_kv_indices.equal(exact.full_kv_indices)
