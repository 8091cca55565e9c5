"""The attention trial's random inputs, and their exact results in memory that is linear."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from finetune.data.batch import Row, Tree
from finetune.ops.attention.base import AttentionSpec
from finetune.utils.device import all_finite

# The reference computes about this many attention scores, which takes up to a second.
MAX_SCORES = {"cuda": 2**32, "cpu": 2**27}
MAX_CHUNK_SCORES = 2**26
MAX_SCORE_STD = 12  # beyond this the softmax is one-hot, and its gradient is mostly rounding error
ERROR_CHUNKS = 8


class TrialReference:
    """Random inputs packed like `rows`, with the results of each example run alone in fp32.

    On long rows it checks evenly spaced queries, among them each example's last. The output's
    gradient is zero at all others, so the gradients of q, k, v and the sinks are still exact.
    """

    def __init__(self, spec: AttentionSpec, rows: Sequence[Row | Tree]) -> None:
        self.spec = spec
        grad, *self.inputs = _random_inputs(spec)
        # Each example has the flat indices of its tokens. It checks the queries that it adds.
        examples = [
            (torch.from_numpy(path).to(spec.device) + index * spec.shape.seq_len, shared)
            for index, row in enumerate(rows)
            for _, shared, path in Tree.of(row).paths()
        ]
        added = [range(shared, len(path)) for path, shared in examples]
        scores = spec.num_heads * sum(len(own) * own.stop for own in added)
        # An odd stride meets every offset within a kernel's tile.
        stride = math.ceil(scores / MAX_SCORES[spec.device.type]) | 1
        sampled = [own[(len(own) - 1) % stride :: stride] for own in added]
        self._queries, self._keys = (
            torch.cat([path[_slice(part)] for (path, _), part in zip(examples, parts, strict=True)])
            for parts in (sampled, added)
        )
        self.grad = torch.zeros_like(grad)
        self.grad.flatten(0, 1)[self._queries] = grad.flatten(0, 1)[self._queries]
        del grad

        counts = len(self._queries), len(self._queries), len(self._keys), len(self._keys)
        self._expected = [
            x.new_zeros((count, *x.shape[2:]), dtype=torch.float32)
            for count, x in zip(counts, (self.grad, *self.inputs), strict=False)
        ] + [torch.zeros_like(sinks) for sinks in self.inputs[3:]]
        by_query = [x.split(list(map(len, sampled))) for x in self._expected[:2]]
        for (path, _), queries, *results in zip(examples, sampled, *by_query, strict=True):
            self._add_example(path, queries, results)

    def errors(self, results: Sequence[Tensor]) -> list[float]:
        """Return the relative errors of the output and of the gradients of q, k, v and any sinks.

        Padding and unchecked queries need only be finite, since a NaN there would spread.
        """
        errors, tokens = [], (self._queries, self._queries, self._keys, self._keys)
        for index, (result, expected) in enumerate(zip(results, self._expected, strict=True)):
            if result.ndim == 1:
                error = (result - expected).norm()
            else:
                seq_len = result.shape[1]
                parts = tokens[index].chunk(ERROR_CHUNKS), expected.chunk(ERROR_CHUNKS)
                chunks = zip(*parts, strict=True)
                norms = [(result[at // seq_len, at % seq_len] - x).norm() for at, x in chunks]
                error = torch.stack(norms).norm()
            errors.append((error / expected.norm()).item() if all_finite([result]) else math.nan)
        return errors

    def _add_example(self, path: Tensor, queries: range, by_query: Sequence[Tensor]) -> None:
        """Add one example's output and gradients to the results, a chunk of scores at a time.

        `queries` are positions in the example, and `by_query` are their output and q's gradient.
        """
        spec, groups, length = self.spec, self.spec.gqa_groups, len(path)
        grad, q, k, v = (x.flatten(0, 1) for x in (self.grad, *self.inputs[:3]))
        slots = torch.searchsorted(self._keys, path)  # where the keys' gradients are stored
        num_queries = max(min(q.numel() // 2, MAX_CHUNK_SCORES) // (groups * length), 1)
        num_kv_heads = max(num_queries // len(queries), 1)
        for first in range(0, len(queries), num_queries):
            part = slice(first, first + num_queries)
            chunk = queries[part]
            visible = range(max(chunk[0] + 1 - (spec.window or length), 0), chunk[-1] + 1)
            rows, keys = path[_slice(chunk)], path[_slice(visible)]
            query_ids, key_ids = _arange(chunk, spec.device)[:, None], _arange(visible, spec.device)
            masked = (key_ids > query_ids) | (key_ids <= query_ids - (spec.window or length))
            for head in range(0, k.shape[1], num_kv_heads):
                kv_heads = slice(head, head + num_kv_heads)
                heads = slice(kv_heads.start * groups, kv_heads.stop * groups)
                inputs = [q[rows, heads], k[keys, kv_heads], v[keys, kv_heads]]
                inputs += [sinks[heads] for sinks in self.inputs[3:]]
                results = _attend(inputs, grad[rows, heads], masked, spec)
                for total, result in zip(by_query, results[:2], strict=True):
                    total[part, heads] += result
                for total, result in zip(self._expected[2:4], results[2:4], strict=True):
                    total[:, kv_heads].index_add_(0, slots[_slice(visible)], result)
                for total, result in zip(self._expected[4:], results[4:], strict=True):
                    total[heads] += result


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _arange(indices: range, device: torch.device) -> Tensor:
    return torch.arange(indices.start, indices.stop, indices.step, device=device)


def _attend(
    inputs: Sequence[Tensor], grad: Tensor, masked: Tensor, spec: AttentionSpec
) -> tuple[Tensor, ...]:
    """Return the fp32 output, and the gradients of q, k, v and any sinks.

    The sinks are [heads], `masked` is [queries, keys], and the others are [tokens, heads, size].
    """
    q, k, v, *sinks = leaves = [x.float().detach().requires_grad_() for x in inputs]
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    scores = scores.masked_fill(masked, -torch.inf)
    weights = scores.softmax(-1)
    if sinks:
        logits = sinks[0].view(k.shape[1], -1, 1, 1)
        weights = weights * (scores.logsumexp(-1, True) - logits).sigmoid()
    output = torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
    del scores, weights
    # Not grad_outputs=grad: cuBLAS warns if it is the first to run in autograd's thread.
    return output.detach(), *torch.autograd.grad((output * grad).sum(), leaves)


def _random_inputs(spec: AttentionSpec) -> list[Tensor]:
    """Return the output's gradient, q, k, v and any sinks, on which each of the options matters."""
    generator = torch.Generator(spec.device).manual_seed(0)

    def normal(heads: int, size: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        dims = spec.shape.batch_size, spec.shape.seq_len, heads, size
        return torch.normal(mean, std, dims, generator=generator, device=spec.device).to(spec.dtype)

    # The scores' spread does not depend on the softmax scale, and is wide enough to meet a cap.
    score_std = min(max((spec.softcap or 0) / 5, 1), MAX_SCORE_STD)
    # With a mean in both v and the gradient, the tokens' terms in a sink's gradient do not cancel.
    mean = 0.25 if spec.sinks else 0.0
    num_kv_heads = spec.num_heads // spec.gqa_groups
    tensors = [
        normal(spec.num_heads, spec.v_head_dim, mean),
        normal(spec.num_heads, spec.head_dim, std=score_std / (spec.scale * spec.head_dim**0.5)),
        normal(num_kv_heads, spec.head_dim),
        normal(num_kv_heads, spec.v_head_dim, mean),
    ]
    sinks = score_std * torch.linspace(1, 3, spec.num_heads, device=spec.device)
    return [*tensors, sinks] if spec.sinks else tensors
