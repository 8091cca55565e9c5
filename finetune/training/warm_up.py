"""Run a plan's passes before step 1, to compile them and to reserve the whole run's memory."""

import logging

import torch

from finetune.data.batch import Row
from finetune.data.packing.corpus import Corpus
from finetune.memory import allocator
from finetune.memory.planner import Planner
from finetune.memory.settings import MicroBatchPlan
from finetune.optim.adamw import allocate_state
from finetune.parity.check import ParityChecker
from finetune.training.graph_sizes import scored_sizes
from finetune.training.graph_trial import try_cuda_graphs
from finetune.training.samples import SampleGenerator
from finetune.training.step import StepRunner
from finetune.utils.device import GIB, fork_rng

log = logging.getLogger(__name__)

# The reference needs about 1 MiB of small allocations a layer, and this much for temporaries.
SPARE_SMALL_MIB = 16
MAX_RESERVED_PER_ESTIMATED = 1.05


def capture_and_reserve(
    runner: StepRunner,
    checker: ParityChecker | None,
    sample_generator: SampleGenerator | None,
    corpus: Corpus,
    planner: Planner,
    plan: MicroBatchPlan,
    had_graphs: bool | None,
) -> str:
    """Warm up, with CUDA graphs if the run is to have them, and return the reason for that.

    `had_graphs` is what a resumed run had chosen.
    """
    config = planner.config
    preallocates = runner.device.type == "cuda" and config.memory.preallocate
    required, reason = config.train.cuda_graphs is True, planner.why_no_graphs(plan)
    given_reason = "train.cuda_graphs is true" if required else "it was before the checkpoint"
    if had_graphs is False and not required:
        reason = reason or given_reason

    def reserve_memory() -> None:
        if sample_generator:
            sample_generator.plan_memory(planner, plan, bool(runner.graphs))
        if preallocates:
            rows_at_once = plan.micro_batch_size * runner.group.world_size
            # A second micro-batch finds the first one's gradients, buckets and cast weights.
            is_alone = planner.batch_size <= rows_at_once and runner.strategy.name == "single"
            is_alone &= not planner.trees  # How many trees a step has depends on its prefixes.
            _preallocate(runner, checker, sample_generator, corpus, 1 if is_alone else 2)
        elif runner.strategy.name != "single":
            # DDP rebuilds its buckets after the first backward pass, which moves the gradients
            # and reorders their sums. Parity checks and exact resumes need the final layout.
            warm_up(runner, None, corpus)

    if preallocates and reason and runner.strategy.name == "single" and planner.shape.is_long:
        # One pass both compiles and reserves. It is repeated below only if the compiler's
        # temporary allocations have left more reserved than the estimate allows.
        reserve_memory()
        expected = MAX_RESERVED_PER_ESTIMATED * planner.estimate(plan).peak
        if torch.cuda.memory_reserved(runner.device) <= expected:
            return reason
    elif preallocates or not reason:
        warm_up(runner, None, corpus, micro_batches=1)  # This pass compiles.
    if not reason:
        # Two micro-batches show what a step gains by casting its weights only once, without graphs.
        rows = min(planner.batch_size, 2 * plan.micro_batch_size * runner.group.world_size)
        timed_rows = [] if required or had_graphs else corpus.train[:rows]
        sizes = scored_sizes(corpus.train, runner.shape, config.train)
        reason = try_cuda_graphs(
            runner, checker, corpus, sizes, reserve_memory, timed_rows, required
        )
    if not runner.graphs:
        reserve_memory()
    return reason or given_reason


def warm_up(
    runner: StepRunner, checker: ParityChecker | None, corpus: Corpus, micro_batches: int = 2
) -> None:
    """Run the most memory-hungry case of training, evaluation and the parity check, before step 1.

    All micro-batches have one shape, so any rows will do. The check needs the longest example.
    """
    allocate_state(runner.optimizer)
    with fork_rng(runner.device):
        runner.backward(runner.leading_rows(corpus.train, micro_batches))
    runner.zero_grad()
    if corpus.eval:
        runner.evaluate(runner.leading_rows(corpus.eval, micro_batches))
    if checker:
        checker.warm_up([longest_group(corpus, runner.objective.merging.group_size)])


def _preallocate(
    runner: StepRunner,
    checker: ParityChecker | None,
    sample_generator: SampleGenerator | None,
    corpus: Corpus,
    micro_batches: int,
) -> None:
    """Reserve the whole run's GPU memory now, so that no later step allocates from the driver."""
    # The compiler's scratch memory is released, and so is the memory of any parity check that ran
    # out and had to shorten its examples.
    while True:
        max_seqlen = checker and checker.max_seqlen
        runner.model.zero_grad(set_to_none=not runner.graphs)
        allocator.release()
        warm_up(runner, checker, corpus, micro_batches)
        if not checker or checker.max_seqlen == max_seqlen:
            break
    if sample_generator:
        sample_generator.warm_up()
    spare_mib = runner.model.num_layers + SPARE_SMALL_MIB if checker else 2
    allocator.reserve_spare(runner.device, spare_mib)
    reserved_gib = torch.cuda.memory_reserved(runner.device) / GIB
    log.info("memory: %.2f GiB reserved for the whole run", reserved_gib)


def longest_group(corpus: Corpus, size: int = 1) -> Row:
    """Return the longest example, with the others of its group of `size`."""
    examples = corpus.train.examples
    first = int(examples.lengths.argmax()) // size * size
    return [examples[index] for index in range(first, first + size)]
