"""One training step: forward and backward over the micro-batches, clipping, and the update."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.artifacts.checkpoint.tensors import ModelState
from finetune.data.batch import Baseline, Batch, BatchShape, Example, Row
from finetune.data.micro_batches import fill_rows, rows_for_rounds
from finetune.data.prefixes import Merging
from finetune.distributed import ParallelStrategy
from finetune.memory.allocator import release
from finetune.models import CausalLM
from finetune.models.causal_lm import ModelOutput
from finetune.models.lm_head import LMHead
from finetune.objectives import Objective
from finetune.objectives.base import LogProbs, Totals
from finetune.ops.kernels.matmul import emulate_cpu_bf16
from finetune.optim.adamw import by_dtype, capturable, set_learning_rate, step_unless
from finetune.optim.loss_scale import LossScale
from finetune.training.feed import Feed
from finetune.utils.cuda_graphs import CudaGraphs

CLIP_EPS = 1e-6  # torch's clip_grad_norm_ uses the same.
# These name the parts of a step that can be CUDA graphs. A parity check of a model with dropout
# trains it in evaluation mode.
TRAIN, TRAIN_WITHOUT_DROPOUT, EVALUATE = "train", "check", "eval"
SCORE, CAST, NORM, UPDATE = "score", "cast", "norm", "update"

NextRows = Callable[[], Sequence[Row]]  # reads the rows of the following step


class StepResult(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    taken: bool  # False if the update was skipped
    aux_loss: float | None = None  # the routers' load-balancing loss, which `loss` does not include
    metrics: Mapping[str, float] = {}  # the objective's own
    shared: Sequence[int] = ()  # the length of each prefix that an example did not compute again


class StepRunner:
    """Trains and evaluates a model on rows, a micro-batch at a time.

    Every rank is given all rows, computes its share, and gets the result for all of them. The
    micro-batch's input buffer, the step's scalars and the gradients, each in its weight's dtype,
    are allocated once and keep their addresses, so each part of a step can be a CUDA graph.
    """

    def __init__(
        self,
        model: CausalLM,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        strategy: ParallelStrategy,
        shape: BatchShape,
        max_grad_norm: float,
    ) -> None:
        self.model = model
        self.objective = objective
        self.optimizer = optimizer
        self.strategy = strategy
        self.group = strategy.group
        self.device = strategy.device
        self.max_grad_norm = max_grad_norm or math.inf
        self.weights: dict[str, Tensor] = {
            name: w for name, w in model.model.named_parameters() if w.requires_grad
        }
        self.state = ModelState(self.weights, optimizer, strategy)
        self.loss_scale = LossScale()
        self._last_scale = 0.0  # It is 0 if the last backward pass used no fp16.
        self._feed = Feed(model, strategy, shape, objective.scores_examples)
        self.log_probs: dict[int, float] = {}  # what the last `backward` gave each example
        objective.forget_provisional()
        self._aux_coefficient = model.routing.aux_loss_coefficient
        self._wrapped = strategy.wrap(model)
        self.graphs: CudaGraphs | None = None
        self._flat_gradients: list[Tensor] = []  # With graphs, these take the place of DDP.
        zeros = partial(torch.zeros, device=self.device)
        self._normalizer, self._losses = zeros(()), zeros(2)
        self._grad_scale, self._squared_norm, self._eval_totals, self._results = (
            zeros(size, dtype=torch.float64) for size in ((), (), 3, 3)
        )

    @property
    def shape(self) -> BatchShape:
        return self.model.kernels.shape

    def step(self, rows: Sequence[Row], lr: float, next_rows: NextRows = list) -> StepResult:
        """Compute the gradient, clip it and update the weights, unless something is not finite.

        The device decides whether to skip, so the host synchronizes only once, at the end. Until
        then it lays out `next_rows()`, so the next step starts at once if it gets the same list.
        """
        set_learning_rate(self.optimizer, lr)
        with self.objective.without_provisional():
            baseline = self._baseline(rows)

        def update() -> None:
            self._run(UPDATE, self._update)
            self._feed.prefetch(next_rows(), self.objective.merging)

        loss, aux_loss, norm = self._scaled_backward(rows, baseline, update)
        taken = math.isfinite(loss + aux_loss + norm)
        if taken and self._last_scale:
            self.loss_scale.accept(self._last_scale)
        metrics = self.objective.train_metrics(rows, Totals(loss, 0, self.log_probs, baseline))
        return StepResult(
            loss,
            norm,
            taken,
            aux_loss if self._aux_coefficient else None,
            metrics,
            self._feed.shared,
        )

    def backward(self, rows: Sequence[Row]) -> float:
        """Return the loss of `rows`, and leave its unscaled gradient. Zero the gradients first.

        The loss includes any weighted load-balancing loss, as the transformers model's does.
        """
        loss, aux_loss, _ = self._scaled_backward(rows, self._baseline(rows))
        if (grad_scale := self.grad_scale(rows)) != 1:
            for grads in by_dtype(self.gradients().values()):
                torch._foreach_div_(grads, grad_scale)
        return loss + self._aux_coefficient * aux_loss

    def accumulate(self, rows: Sequence[Row], grad_scale: float) -> Tensor:
        """Add `grad_scale` times the gradient. Return the loss and the load-balancing loss, [2].

        The next call overwrites the result.
        """
        return self._accumulate(rows, grad_scale, self._baseline(rows))

    def _accumulate(
        self, rows: Sequence[Row], grad_scale: float, baseline: Baseline | None
    ) -> Tensor:
        part = TRAIN if self.model.training else TRAIN_WITHOUT_DROPOUT
        self._normalizer.fill_(self.objective.normalizer(rows))
        self._grad_scale.fill_(grad_scale)
        self._losses.zero_()
        with self._weights_fixed(part):
            for batch, is_last in self._feed.micro_batches(rows, self.objective.merging, baseline):
                self._run(part, partial(self._train_on, batch, is_last), len(batch.scored))
        self.strategy.average(self._flat_gradients)
        return self.strategy.all_reduce_sum(self._losses)

    @torch.no_grad()
    def evaluate(
        self, rows: Sequence[Row], must_stop: Callable[[], bool] = bool
    ) -> dict[str, float]:
        """Return the `eval/` metrics, or none if `must_stop` is true before some micro-batch."""
        baseline = self._baseline(rows)
        self._eval_totals.zero_()
        with self._eval_mode(), self._weights_fixed(EVALUATE):
            for batch, _ in self._feed.micro_batches(rows, self.objective.merging, baseline):
                if must_stop():
                    return {}
                self._run(EVALUATE, partial(self._evaluate_on, batch), len(batch.scored))
        means = self.strategy.all_reduce_sum(self._eval_totals) / self.objective.normalizer(rows)
        loss, correct, cross_entropy = means.tolist()
        totals = Totals(loss, correct, self._feed.gather_log_probs(), baseline, cross_entropy)
        return self.objective.eval_metrics(rows, totals)

    def score(
        self,
        rows: Sequence[Row],
        as_in_training: bool = False,
        merging: Merging | None = None,
        next_rows: NextRows | None = None,
    ) -> dict[int, float]:
        """Return the examples' log-probabilities, exactly as an evaluation or a step has them."""
        part, work = (SCORE, self._score_on) if as_in_training else (EVALUATE, self._evaluate_on)
        mode = nullcontext() if as_in_training else self._eval_mode()
        with torch.set_grad_enabled(as_in_training), mode, self._weights_fixed(part):
            for batch, _ in self._feed.micro_batches(rows, merging or self.objective.merging):
                self._run(part, partial(work, batch), len(batch.scored))
        if next_rows:
            self._feed.prefetch(next_rows(), self.objective.merging)
        return self._feed.gather_log_probs()

    def leading_rows(self, rows: Sequence[Row], micro_batches: int) -> Sequence[Row]:
        """Return enough of `rows` to give each rank that many micro-batches."""
        merging, world_size = self.objective.merging, self.group.world_size
        return rows_for_rounds(rows, micro_batches, self.shape, merging, world_size)

    def capture_graphs(
        self, graphs: CudaGraphs, scored_sizes: Sequence[int], evaluates: bool, has_dropout: bool
    ) -> None:
        """Capture the parts of a step, which must have run before, and replay them from now on.

        `scored_sizes` begins with all of a micro-batch's tokens. `has_dropout` adds a graph without
        dropout for parity checks. Until `drop_graphs`, changes to hooks or kernels have no effect.
        """
        self.graphs, self._wrapped = graphs, self.model
        release()  # This also frees DDP's wrapper, whose hooks on the gradients cannot be captured.
        self._flat_gradients = self.strategy.flatten_gradients(list(self.weights.values()))
        release()

        def capture(part: str, run: Callable[[Batch], None], sizes: Sequence[int]) -> None:
            for size in sizes:
                graphs.capture(part, partial(run, self._feed.views(size)), size)

        # The cast weights are in the graphs' pool, where no pass overwrites them while they live.
        with self.model.weights_fixed():
            if self.model.cached_projections():
                graphs.capture(CAST, self._cast_weights)
            capture(TRAIN, self._train_on, scored_sizes)
            if self.objective.uses_reference:
                capture(SCORE, self._score_on, scored_sizes)
            with self._eval_mode():
                if has_dropout:
                    capture(TRAIN_WITHOUT_DROPOUT, self._train_on, scored_sizes[:1])
                if evaluates or self.objective.uses_reference:
                    with torch.no_grad():
                        capture(EVALUATE, self._evaluate_on, scored_sizes[:2])
        graphs.capture(NORM, self._sum_squared_gradients)
        with capturable(self.optimizer) as is_capturable:
            if is_capturable:
                graphs.capture(UPDATE, self._update)

    def drop_graphs(self) -> None:
        if self.graphs:
            self.graphs, self._flat_gradients = None, []
            self._wrapped = self.strategy.wrap(self.model)

    def gradients(self) -> dict[str, Tensor]:
        """Return the gradients under the transformers model's parameter names."""
        return {name: w.grad for name, w in self.weights.items() if w.grad is not None}

    def zero_grad(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)

    def grad_scale(self, rows: Sequence[Row]) -> float:
        """Convert the last loss scale, which applies to each token, to one for the mean loss."""
        return self._last_scale * self.objective.unit_scale(rows) / self.group.world_size or 1.0

    def _baseline(self, rows: Sequence[Row]) -> Baseline | None:
        def score(examples: Sequence[Example]) -> LogProbs:
            singly = self.objective.merging._replace(group_size=1)
            self.log_probs |= self.score(fill_rows(examples, self.shape), merging=singly)
            return self.log_probs

        self.log_probs = {}
        return self.objective.baseline(rows, score)

    def _scaled_backward(
        self,
        rows: Sequence[Row],
        baseline: Baseline | None,
        before_sync: Callable[[], None] = lambda: None,
    ) -> tuple[float, float, float]:
        """Return both losses and the gradient norm, and lower the loss scale if fp16 overflows.

        `before_sync` is called after each attempt is launched, before the host waits for the GPU.
        """
        kernels = self.model.kernels
        uses_fp16 = torch.float16 in (kernels.dtype, kernels.attention_dtype)
        for attempt, scale in enumerate(self.loss_scale.attempts() if uses_fp16 else [0.0]):
            if attempt:
                self.zero_grad()
            self._last_scale = scale
            self._accumulate(rows, self.grad_scale(rows), baseline)
            self._run(NORM, self._sum_squared_gradients)
            self._results[:2] = self._losses
            squared_norm = self.strategy.sum_over_shards(self._squared_norm)
            self._results[2] = squared_norm.sqrt() / self._grad_scale
            before_sync()
            loss, aux_loss, norm = self._results.tolist()
            # A lower scale cannot help if the forward pass itself overflowed.
            if math.isfinite(norm) or not math.isfinite(loss):
                break
        self.log_probs |= self._feed.gather_log_probs()
        return loss, aux_loss, norm

    def _cast_weights(self) -> None:
        for projection in self.model.cached_projections():
            projection.clear_cache()
            projection.cache_weights(self.model.kernels.compiled)

    def _train_on(self, batch: Batch, is_last: bool = False) -> None:
        with self._cpu_bf16(), self.strategy.accumulating(self._wrapped, is_last):
            module = self.model if self.strategy.is_trying else self._wrapped
            output = self._forward(module, batch)
            loss = output.loss / self._normalizer
            self._losses[0] += loss.detach()
            if output.aux_losses is not None:
                aux_loss = (output.aux_losses * self.objective.shares(batch)).sum()
                self._losses[1] += aux_loss.detach() / self._normalizer
                loss = loss + self._aux_coefficient * aux_loss / self._normalizer
            # DDP and FSDP average the ranks' gradients, and the step needs their sum.
            (loss * (self._grad_scale * self.group.world_size).float()).backward()

    def _evaluate_on(self, batch: Batch) -> None:
        with self._cpu_bf16():
            output = self._forward(self.model, batch)
        self._eval_totals[0] += output.loss
        if output.correct is not None:
            self._eval_totals[1] += output.correct
        if output.cross_entropy is not None:
            self._eval_totals[2] += output.cross_entropy

    def _score_on(self, batch: Batch) -> None:
        """Run the blocks with gradients, without which the compiler fuses them differently."""
        with self._cpu_bf16():
            self._forward(self.model, batch, torch.no_grad()(self.objective.loss))

    def _forward(
        self,
        module: nn.Module,
        batch: Batch,
        loss_fn: Callable[[Tensor, LMHead, Batch], ModelOutput] | None = None,
    ) -> ModelOutput:
        self.objective.before_forward(batch)
        output = module(batch, loss_fn or self.objective.loss)
        if output.log_probs is not None:
            self._feed.log_probs[: len(output.log_probs)] = output.log_probs
        return output

    def _sum_squared_gradients(self) -> None:
        norms: list[Tensor] = []
        for grads in by_dtype(self.gradients().values()):
            norms += torch._foreach_norm(grads, dtype=torch.float32)
        self._squared_norm.copy_(torch.linalg.vector_norm(torch.stack(norms)).double().square())

    def _update(self) -> None:
        clipping = ((self._results[2] + CLIP_EPS) / self.max_grad_norm).clamp(min=1)
        skip = ~self._results.sum().isfinite()
        step_unless(skip, self.optimizer, (self._grad_scale * clipping).float())

    def _run(self, part: str, work: Callable[[], None], scored: int = 0) -> None:
        if self.graphs and part in self.graphs:
            self.graphs.replay(part, scored)
        else:
            work()

    def _weights_fixed(self, part: str) -> AbstractContextManager[None]:
        """Return `CausalLM.weights_fixed`. A part that is replayed needs only the weights cast."""
        if not (self.graphs and part in self.graphs):
            return self.model.weights_fixed()
        if CAST in self.graphs:
            self.graphs.replay(CAST)
        return nullcontext()

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        try:
            yield
        finally:
            self.model.train(was_training)

    def _cpu_bf16(self) -> AbstractContextManager[Any]:
        """Emulate bf16 matmuls on a CPU that lacks them. Compiled code cannot run under that."""
        kernels = self.model.kernels
        return nullcontext() if kernels.compiled else emulate_cpu_bf16(kernels.dtype, self.device)
