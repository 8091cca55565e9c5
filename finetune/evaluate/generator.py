"""Answer prompts in batches that fit a memory budget, in a precision that agrees with fp32.

The model is the stock transformers one, with any adapters as PEFT's own layers. In half precision
its matmuls run under autocast, while its residual stream and its logits stay fp32.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.distributed import Group
from finetune.evaluate.answers import Decoding
from finetune.evaluate.decode import CachedDecoder, Prompts, StockDecoder
from finetune.evaluate.sampling import Overflow, TokenSampler
from finetune.memory.generation import GenerationEstimator
from finetune.models.hf_compat import without_router_logits
from finetune.models.load import max_positions
from finetune.models.specs import spec_of
from finetune.models.survey import survey_architecture
from finetune.models.upcast import Upcaster
from finetune.utils.device import DTYPE_NAMES, without_tf32
from finetune.utils.errors import RunError, first_line

log = logging.getLogger(__name__)

# The check generates this many tokens for this many prompts, which are cut to this length.
CHECKED_TOKENS, CHECKED_PROMPTS, CHECKED_LENGTH = 8, 4, 128
# These bound the mean total variation distance from the stock model's probabilities in fp32, which
# is how often a sampled token would differ.
MAX_HALF_DISTANCE, MAX_FP32_DISTANCE = 0.02, 0.002

AfterStep = Callable[[TokenSampler, Tensor], bool]


class Method(NamedTuple):
    own_cache: bool  # False if transformers' `generate` runs
    batches: bool  # False if each prompt runs alone, without padding

    def describe(self) -> str:
        if self.own_cache:
            return "a preallocated KV cache"
        return "the model's own cache" + ("" if self.batches else ", one prompt at a time")


CACHED, PADDED, ALONE = Method(True, True), Method(False, True), Method(False, False)


class Generator:
    """Generates on every rank, and gives each rank all answers. Call `calibrate` first.

    `upcaster` must have been applied to the model. `budget` is the memory, in bytes, that a batch
    may take beside the weights.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        upcaster: Upcaster,
        group: Group,
        estimator: GenerationEstimator,
        budget: float,
        uses_graphs: bool = False,
    ) -> None:
        self.model, self.upcaster, self.group = model, upcaster, group
        self.estimator, self.budget = estimator, budget
        self.dtype, self.method = torch.float32, ALONE
        self._fallbacks: list[torch.dtype] = []  # what takes over if `dtype` overflows
        survey, config = survey_architecture(model.config, True), model.config.get_text_config()
        self._methods = [CACHED, PADDED, ALONE][not survey.takes_kv_cache :]
        self.cached = CachedDecoder(model, survey.attention, group.device, uses_graphs)
        self._stock = StockDecoder(model, group.device)
        self._positions = max_positions(model.config) or math.inf
        # Past this length, a position's frequencies or its mask depend on more than a window.
        limits = estimator.dims.short_rope_limit, getattr(config, "attention_chunk_size", None)
        self._max_padded_length = min(filter(None, limits), default=math.inf)

    def calibrate(self, prompts: Prompts, dtypes: Sequence[torch.dtype]) -> str:
        """Choose the first method and dtype that agree with the stock model, and describe them.

        The last of `dtypes` is taken if none agrees.
        """
        self._fallbacks = []
        is_tested = CACHED in self._methods and spec_of(self.model.config)
        if is_tested and list(dtypes) == [torch.float32]:
            self.method, self.dtype = CACHED, torch.float32
            return f"fp32 on {self.method.describe()}"
        spread = prompts[:: math.ceil(len(prompts) / CHECKED_PROMPTS)]
        probes = [list(ids[: self._checked_length]) for ids in spread]
        probes.append(probes[0][: (len(probes[0]) + 1) // 2])  # This one is padded.
        for method in self._methods:
            distances = {}
            for dtype in dict.fromkeys([*dtypes, torch.float32]):
                self.method, self.dtype = method, dtype
                distances[dtype] = self._distance(probes)
                limit = MAX_FP32_DISTANCE if dtype == torch.float32 else MAX_HALF_DISTANCE
                if distances[dtype] <= limit:
                    return self._settle(dtypes, distances)
        return self._settle(dtypes, distances)  # Weights that are not finite end here.

    def generate(
        self,
        prompts: Prompts,
        decoding: Decoding,
        stop_ids: Collection[int],
        after_step: AfterStep = lambda *_: False,
        on_batch: Callable[[int], Any] = bool,
    ) -> list[list[int]] | None:
        """Return each answer's tokens, or None if `after_step` returned True on all ranks.

        `on_batch` is told how many answers each batch has added.
        """
        rng = torch.Generator(self.group.device).manual_seed(decoding.seed)
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        answers: dict[int, list[int]] = {}
        is_stopped = False

        def watch(sampler: TokenSampler, logits: Tensor) -> bool:
            nonlocal is_stopped
            return (is_stopped := after_step(sampler, logits))

        while waiting and not is_stopped:
            method, count = self._next_batch([len(prompts[i]) for i in waiting], decoding)
            batch = [prompts[index] for index in waiting[:count]]
            try:
                tokens = self._run(batch, method, decoding, stop_ids, rng, watch)
            except Overflow:
                self._fall_back()
            except torch.OutOfMemoryError:
                if count == 1 or self.group.world_size > 1:
                    raise
                self.budget = self._bytes(count // 2, len(batch[0]), decoding, method)
                log.info("generation: %d prompts at once do not fit, so fewer are tried", count)
            else:
                answers |= dict(zip(waiting, tokens, strict=False))
                waiting = waiting[count:]
                on_batch(count)
        return None if is_stopped else [answers[index] for index in range(len(prompts))]

    def warm_up(self, prompts: Prompts, max_new_tokens: int, dtypes: Sequence[torch.dtype]) -> None:
        """Allocate as much as generating will. Our own cache has its full size from the start."""
        self.calibrate(prompts, dtypes)

        def has_peaked(sampler: TokenSampler, _: Tensor) -> bool:
            steps = min(2 if self.method.own_cache else math.inf, sampler.max_new_tokens)
            return len(sampler.tokens[0]) >= steps

        self.generate(prompts, Decoding(max_new_tokens), (), has_peaked)

    @property
    def _checked_length(self) -> int:
        room = min(self._positions, self._max_padded_length) - CHECKED_TOKENS
        return int(max(min(CHECKED_LENGTH, room), 1))

    def _settle(self, dtypes: Sequence[torch.dtype], distances: dict[torch.dtype, float]) -> str:
        found = ", ".join(f"{d:.2%} in {DTYPE_NAMES[dtype]}" for dtype, d in distances.items())
        found = f"probabilities differ from the stock fp32 model's by {found}"
        if self.dtype not in dtypes:
            self.dtype = dtypes[-1]
            log.warning("generation: %s. For the model's own answers, use fp32", found)
        self._fallbacks = list(dtypes[list(dtypes).index(self.dtype) + 1 :])
        return f"{DTYPE_NAMES[self.dtype]} on {self.method.describe()}; {found}"

    def _fall_back(self) -> None:
        name = DTYPE_NAMES[self.dtype]
        if not self._fallbacks:
            raise RunError(f"this model overflows in {name}. Use --precision auto.").shared()
        self.dtype = self._fallbacks[-1]
        self._fallbacks = []
        log.info("generation: %s overflowed, so it goes on in %s", name, DTYPE_NAMES[self.dtype])

    def _bytes(self, rows: int, width: int, decoding: Decoding, method: Method) -> float:
        new = self._new_tokens(width, decoding)
        return self.estimator.bytes(rows, width, new, self.dtype.itemsize, method.own_cache)

    def _new_tokens(self, width: int, decoding: Decoding) -> int:
        return int(max(min(decoding.max_new_tokens, self._positions - width), 1))

    def _next_batch(self, lengths: Sequence[int], decoding: Decoding) -> tuple[Method, int]:
        """Return how to run the first of the prompts, the longest first, and how many of them."""
        width, method, count = lengths[0], self.method, len(lengths)
        new = self._new_tokens(width, decoding)
        if width + new > self._max_padded_length:
            method = ALONE
        if not method.batches or new < decoding.max_new_tokens:
            count = lengths.count(width)
        sizes = width, new, self.dtype.itemsize, method.own_cache
        rows = self.estimator.max_rows(self.budget, *sizes) if method.batches else 1
        most = rows * self.group.world_size
        return method, math.ceil(count / math.ceil(count / most))  # Even batches are no slower.

    def _run(
        self,
        prompts: Prompts,
        method: Method,
        decoding: Decoding,
        stop_ids: Collection[int],
        rng: torch.Generator | None,
        after_step: AfterStep,
    ) -> list[list[int]]:
        """Split a batch among the ranks. One that has fewer prompts repeats the first."""
        group, width = self.group, max(map(len, prompts))
        own, rows = group.shard(prompts)
        sampler = TokenSampler(
            *(rows, self._new_tokens(width, decoding), stop_ids, group, decoding.temperature, rng),
            refuses_overflow=self.dtype != torch.float32,
            after_step=after_step,
        )
        decoder = self.cached if method.own_cache else self._stock
        self.model.eval()
        with torch.no_grad(), without_tf32(), self.upcaster.autocast(self.model, self.dtype):
            decoder.run([*own, prompts[0]][:rows], width, self.dtype, sampler)
        by_rank = group.all_gather(sampler.tokens)
        return [by_rank[i % group.world_size][i // group.world_size] for i in range(len(prompts))]

    def _distance(self, probes: Prompts) -> float:
        """Generate a few tokens, and compare their probabilities with the stock model's in fp32."""
        try:
            distances = [d for batch in self._probe_batches(probes) for d in self._compare(batch)]
        except Overflow:
            return math.inf
        except Exception as error:  # A model's own code may raise anything.
            is_last_resort = self.method == ALONE and self.dtype == torch.float32
            if is_last_resort or self.group.world_size > 1:
                raise
            attempt = f"{DTYPE_NAMES[self.dtype]} on {self.method.describe()}"
            log.info("generation: %s fails: %s", attempt, first_line(error))
            return math.inf
        distance = sum(distances) / len(distances)
        return self.group.all_reduce_max(math.inf if math.isnan(distance) else distance)

    def _probe_batches(self, probes: Prompts) -> Iterator[Prompts]:
        """Yield batches that fit the budget, with padding in the first one if any can have it."""
        sizes = max(map(len, probes)), CHECKED_TOKENS, self.dtype.itemsize, self.method.own_cache
        rows = self.estimator.max_rows(self.budget, *sizes) if self.method.batches else 1
        probes = [probes[-1], *probes[:-1]]
        return (probes[start : start + rows] for start in range(0, len(probes), rows))

    def _compare(self, prompts: Prompts) -> Iterator[float]:
        steps: list[Tensor] = []

        def record(_: TokenSampler, logits: Tensor) -> bool:
            steps.append(logits.softmax(-1).cpu())
            return False

        for_each_rank = [ids for ids in prompts for _ in range(self.group.world_size)]
        decoding, options = Decoding(CHECKED_TOKENS), without_router_logits(self.model.config)
        answers = self._run(for_each_rank, self.method, decoding, (), None, record)
        for row, ids in enumerate(prompts):
            answer = answers[row * self.group.world_size + self.group.rank]
            whole = torch.tensor([[*ids, *answer[:-1]]], device=self.group.device)
            with torch.no_grad(), without_tf32():
                output = self.model(whole, use_cache=False, logits_to_keep=len(answer), **options)
            expected = output.logits[0, -len(answer) :].softmax(-1).cpu()
            actual = torch.stack([probabilities[row] for probabilities in steps])
            yield (actual - expected).abs().sum(-1).mean().item() / 2


def half_dtypes(model: PreTrainedModel, device: torch.device) -> list[torch.dtype]:
    """Return the dtypes for `auto` to try: on a GPU, first any that the weights need no cast for.

    Otherwise fp16 comes first, as it is as fast as bf16 and has three more bits.
    """
    if device.type != "cuda":
        return [torch.float32]
    halves = [torch.float16, torch.bfloat16][: 1 + torch.cuda.is_bf16_supported(False)]
    stored = {weight.dtype for name, weight in model.named_parameters() if "embed" not in name}
    return [*sorted(halves, key=lambda dtype: dtype not in stored), torch.float32]
