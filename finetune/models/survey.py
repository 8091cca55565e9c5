"""Find out, by running a model on a few tokens, which parts of the fast path reproduce it.

The same survey runs twice: on a dummy, for the packing and the memory plan, and then on the real
weights. Everything here is in fp32 and without gradients; `training.proof` checks the rest.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.data.batch import BatchShape
from finetune.models.attention import BoundBackend, MaskStandIn, recording_layers, use_backends
from finetune.models.causal_lm import AttentionLayer
from finetune.models.dummy import skip_experts, with_short_chunks
from finetune.models.hf_compat import (
    default_attention,
    has_standard_loss,
    is_linear,
    is_stateful,
    own_attention_function,
    set_attention,
    without_router_logits,
)
from finetune.models.linear_attention import LinearAttention
from finetune.models.load import empty_model, filled_model
from finetune.models.lora import features
from finetune.ops.attention.pytorch import EagerAttention
from finetune.ops.kernels.cross_entropy import LogitTransform
from finetune.utils.device import fork_rng, without_tf32
from finetune.utils.errors import InputError, first_line

EXAMPLES = ((5, 6, 7, 8), (9, 10, 11, 12), (13, 14, 15, 16))
# These are shares of the logits' range. The first is for other kernels on the same tokens. The
# second is for the same kernels, and is not zero because a mixture of experts rounds a token
# differently depending on which other tokens go to the same expert.
TOLERANCE, LEAK_TOLERANCE = 1e-3, 2e-5
# The logits that reveal a head's scale and its soft cap, and the range in which both are checked.
TINY_LOGIT, HUGE_LOGIT, MAX_LOGIT = 2.0**-14, 2.0**30, 100.0
STRIDE = 7919  # A prime, with which a dummy's linear layer picks distinct inputs.


@dataclass(frozen=True)
class Survey:
    attention: Mapping[str, AttentionLayer]  # by module path; empty if the backends are left out
    logit_transform: LogitTransform | None  # None if the chunked loss is left out
    packs: bool  # Packed examples get the logits that they get alone.
    left_out: Mapping[str, str] = field(default_factory=dict)  # each failed part, with the reason
    runs_trees: bool = False  # The branches of a prefix tree get the logits that they get alone.
    # Its tokens meet only in `attention` and in Gated DeltaNet layers, so it can use our KV cache.
    takes_kv_cache: bool = False


_of_dummies: dict[tuple[str, bool], Survey] = {}


def survey_architecture(architecture: PreTrainedConfig, fast_path: bool) -> Survey:
    """Survey a dummy of the model, which needs no weights."""
    key = architecture.to_json_string(use_diff=False), fast_path
    if key not in _of_dummies:
        cpu = torch.device("cpu")
        with fork_rng(cpu):
            try:
                _of_dummies[key] = survey(dummy_model(architecture), cpu, fast_path)
            except InputError:
                raise
            except Exception:  # Some models run only on a GPU, where the real one is surveyed.
                _of_dummies[key] = Survey({}, None, packs=True)
    return _of_dummies[key]


class ChunkedParts(NamedTuple):
    """Which parts of a model the parity reference can run in chunks."""

    attention: bool
    loss: bool


_chunked_parts: dict[str, ChunkedParts] = {}


def chunked_parts(architecture: PreTrainedConfig) -> ChunkedParts:
    if (key := architecture.to_json_string(use_diff=False)) not in _chunked_parts:
        survey, model = survey_architecture(architecture, True), empty_model(architecture)
        layers = [model.get_submodule(path) for path in survey.attention]
        _chunked_parts[key] = ChunkedParts(
            bool(layers) and all(own_attention_function(layer, "eager") for layer in layers),
            survey.logit_transform is not None and has_standard_loss(model),
        )
    return _chunked_parts[key]


@torch.no_grad()
def survey(
    model: PreTrainedModel, device: torch.device, fast_path: bool, max_seqlen: int = 0
) -> Survey:
    """Compare the stock model with each part of the fast path, and leave the model as it was."""
    with fork_rng(device), without_tf32(), torch.autocast(device.type, enabled=False):
        run = partial(_run, model.eval(), device)
        expected, transform = run([*EXAMPLES, (*EXAMPLES[0][:-1], EXAMPLES[1][-1])])
        if TOLERANCE < _error(expected[-1, :-1], expected[0, :-1]) < math.inf:
            raise InputError(
                f"model.name: this {model.config.model_type} model is not causal: a token's logits "
                "depend on the tokens after it. Give a causal language model."
            ).shared()
        expected = expected[:-1]
        if not fast_path:
            with _with_attention(model, {}, device):
                return Survey({}, None, _packs(run, expected) and not is_stateful(model))
        left_out = (
            {} if transform else {"chunked loss": "its logits are no scaled or capped matmul"}
        )
        with _with_linear_attention(model) as linear_attention:
            run = partial(run, linear_attention=linear_attention)
            try:
                layers = _attention_layers(model, run, max_seqlen)
                with _with_attention(model, layers, device) as backends:
                    if (error := _error(run(EXAMPLES, backends)[0], expected)) > TOLERANCE:
                        raise ValueError(f"they move its logits by {error:.1%} of their range")
            except Exception as error:  # The model's own code may raise anything.
                layers, left_out["attention backends"] = {}, _reason(error)
            with _with_attention(model, layers, device) as backends:
                is_reset = bool(linear_attention.layers) or not is_stateful(model)
                packs = is_reset and _packs(partial(run, backends=backends), expected)
                may_branch = packs and bool(layers) and not linear_attention.layers
                runs_trees = may_branch and _runs_trees(partial(run, backends=backends))
    takes_kv_cache = runs_trees or (packs and bool(layers) and bool(linear_attention.layers))
    return Survey(layers, transform, packs, left_out, runs_trees, takes_kv_cache)


def _attention_layers(
    model: PreTrainedModel, run: Any, max_seqlen: int
) -> dict[str, AttentionLayer]:
    try:
        with recording_layers(model.train()) as recorded:  # Only training shows the dropout rate.
            run(EXAMPLES)
    finally:
        model.eval()
    if not recorded:
        raise ValueError("it does not call transformers' attention interface")
    if (chunk := min(r.chunk or max_seqlen for r in recorded.values())) < max_seqlen:
        raise ValueError(f"it attends in chunks of {chunk} tokens, and an example is longer")
    return {path: record.layer for path, record in recorded.items()}


def _packs(run: Any, expected: Tensor) -> bool:
    """Return True if an example has the same logits after either of two others as it has alone."""
    first, second, last = EXAMPLES
    after = run([first + last, second + last])[0][:, len(first) :]
    return _error(after[0], after[1]) <= LEAK_TOLERANCE and _error(after, expected[2]) <= TOLERANCE


def _runs_trees(run: Any) -> bool:
    """Return True if a branch has the same logits after either of two others as it has alone."""
    first, second, last = EXAMPLES
    trunk = len(first) // 2
    rows = [first[:trunk] + sibling[trunk:] + last[trunk:] for sibling in (first, second)]
    after = run(rows, trunk=trunk)[0][:, len(first) :]
    alone = run([first[:trunk] + last[trunk:]])[0][0, trunk:]
    return _error(after[0], after[1]) <= LEAK_TOLERANCE and _error(after, alone) <= TOLERANCE


def _run(
    model: PreTrainedModel,
    device: torch.device,
    rows: Any,
    backends: Any = (),
    linear_attention: LinearAttention | None = None,
    trunk: int = 0,
) -> tuple[Tensor, LogitTransform | None]:
    """Return the lm_head's output, [rows, tokens, vocab_size], and what the model does to it.

    A row is one example or two, of which the second shares the first's `trunk` leading tokens.
    """
    input_ids, length = torch.tensor(rows, device=device), len(EXAMPLES[0])
    index = torch.arange(input_ids.shape[1], device=device).expand_as(input_ids)
    positions = torch.where(index < length, index, index - length + trunk)
    ends = torch.where((trunk <= index) & (index < length), length, input_ids.shape[1])
    for bound in backends:
        bound.layout = bound.backend.tree_layout(positions, ends)
    if linear_attention:
        linear_attention.start(positions)
    outputs: list[Tensor] = []

    def replace_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        outputs.append(output)
        return _probe_logits(output)

    with ExitStack() as hooks:
        if type(lm_head := model.get_output_embeddings()) is nn.Linear:
            hooks.enter_context(lm_head.register_forward_hook(replace_output))
        options = without_router_logits(model.config)
        logits = model(
            input_ids=input_ids, position_ids=positions, use_cache=False, **options
        ).logits
    if len(outputs) != 1 or outputs[0].shape[:2] != input_ids.shape:
        return (outputs[0].view(*input_ids.shape, -1) if outputs else logits), None
    return outputs[0], _fit_transform(_probe_logits(outputs[0]), logits)


def _probe_logits(like: Tensor) -> Tensor:
    probe = torch.linspace(-MAX_LOGIT, MAX_LOGIT, like.numel(), device=like.device)
    probe[0], probe[1] = TINY_LOGIT, HUGE_LOGIT
    return probe.view(like.shape)


def _fit_transform(probe: Tensor, logits: Tensor) -> LogitTransform | None:
    """Return the scale and soft cap that turn `_probe_logits` into `logits`, if there are any."""
    tiny, huge = logits.flatten()[:2].tolist()
    if logits.shape != probe.shape or not (scale := tiny / TINY_LOGIT) > 0:
        return None
    softcap = huge if huge < scale * HUGE_LOGIT / 2 else None
    transform = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, softcap)
    return transform if torch.allclose(transform(probe), logits, 1e-5, 1e-6) else None


def _error(actual: Tensor, expected: Tensor) -> float:
    error = (actual - expected).abs().max() / (expected.max() - expected.min())
    return error.nan_to_num(nan=torch.inf).item()


def _reason(error: Exception) -> str:
    if type(error) is ValueError:
        return first_line(error)
    if MaskStandIn.__name__ in str(error):
        return "it computes attention, or a mask for it, in its own code"
    return f"its attention does not run on them ({type(error).__name__}: {first_line(error)})"


@contextmanager
def _with_attention(
    model: PreTrainedModel, layers: Mapping[str, AttentionLayer], device: torch.device
) -> Iterator[list[BoundBackend]]:
    """Run `layers` on our eager backend, or without any, the model's own default attention."""
    length = len(EXAMPLES[0])
    shape = BatchShape(len(EXAMPLES), 2 * length, length, 2)
    backends = {
        path: BoundBackend(EagerAttention(layer.spec(shape, torch.float32, device)))
        for path, layer in layers.items()
    }
    if backends:
        use_backends(model, backends)
    else:
        set_attention(model, default_attention(model))
    try:
        yield list(backends.values())
    finally:
        set_attention(model, "eager")
        for path in backends:
            del model.get_submodule(path).bound_backend


@contextmanager
def _with_linear_attention(model: PreTrainedModel) -> Iterator[LinearAttention]:
    linear_attention = LinearAttention(model)
    linear_attention.fuse()
    try:
        yield linear_attention
    finally:
        linear_attention.unfuse()


def dummy_model(architecture: PreTrainedConfig) -> PreTrainedModel:
    """Build a model of the full shape that takes next to no memory or time, however large it is.

    Its matrices are views of short buffers, and its linear layers pick inputs instead of mixing
    them. Each logit still depends on the same tokens and positions as in the real model.
    """
    generator = torch.Generator().manual_seed(0)

    def matrix(_: str, size: torch.Size) -> Tensor:
        return torch.randn(sum(size), generator=generator).as_strided(size, [1] * len(size))

    dummy = filled_model(with_short_chunks(architecture, len(EXAMPLES[0])), matrix)
    skip_experts(dummy)
    for module in dummy.modules():
        if is_linear(module):
            in_features, out_features = features(module)
            picks = torch.arange(1, out_features + 1) * STRIDE % in_features
            module.forward = partial(_pick, picks)
    return dummy


def _pick(picks: Tensor, inputs: Tensor) -> Tensor:
    return (inputs + inputs.mean(-1, keepdim=True))[..., picks].tanh()
