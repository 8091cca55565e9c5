"""`finetune parity`: compare the fast path and ordinary mixed precision with the reference."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from finetune.artifacts.report.summary import describe_bits, describe_path
from finetune.config import Config, with_values
from finetune.data.batch import Example, Row, count_trained_tokens, examples_of, first_rows
from finetune.distributed import ParallelStrategy, join_group
from finetune.distributed.launcher import check_launcher_options
from finetune.memory.allocator import probe_allocator, release
from finetune.memory.fit import choose_strategy
from finetune.models.blocks import set_checkpointing
from finetune.models.dropout import without_dropout
from finetune.models.experts import experts_of
from finetune.models.hf_compat import default_attention
from finetune.models.hf_model import HFCausalLM
from finetune.models.offload import ActivationOffloader
from finetune.objectives import make_objective
from finetune.ops.kernels.matmul import emulate_cpu_bf16
from finetune.parity.check import truncate_left
from finetune.parity.culprit import SWAPS, find_culprits
from finetune.parity.metrics import LossAndGradients, ParityResult, compare_gradients
from finetune.training.inputs import Inputs, load_inputs
from finetune.training.setup import place_model, plan_memory, prepare, quantize_base
from finetune.training.teacher import stock_distillation
from finetune.training.warm_up import warm_up
from finetune.utils.device import DTYPES, half_precision
from finetune.utils.errors import RunError, first_line
from finetune.utils.text import table

log = logging.getLogger(__name__)

STOCK_FP16_LOSS_SCALE = 1024.0
# The setting that turns off each part of the fast path. The other parts have none of their own.
WORKAROUNDS = {
    "graphs": "train.cuda_graphs=false",
    "compile": "train.compile=false",
    "sharing": "data.share_prefixes=false",
    "packing": "data.packing=false",
    "attention": "attention.backend=eager",
    "precision": "train.precision=fp32",
}


def run_parity(config: Config, tokens: int, expandable_requested: bool) -> dict[str, Any]:
    """Return the report for the first training rows that hold at least `tokens` trained tokens."""
    whole_rows = max(config.parity.tokens, config.data.max_length)  # however short the run is
    settings = {"memory.preallocate": False, "parity.every": 1, "parity.tokens": whole_rows}
    config = with_values(config, settings)
    try:
        with (group := join_group()).reporting_lost_ranks():
            check_launcher_options(config, group)
            if group.device.type == "cuda":
                probe_allocator(group.device, expandable_requested)
            return _audit(config, tokens)
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{first_line(error)}\nLower data.max_length or train.micro_batch_size."
        ) from None


def _audit(config: Config, tokens: int) -> dict[str, Any]:
    inputs = load_inputs(config)
    group, corpus = inputs.group, inputs.corpus
    planner, rows = inputs.plan(), first_rows(corpus.train, tokens, group.world_size)
    rows = truncate_left(rows, planner.parity_seq_len(planner.best), group_size=config.group_size)
    examples, tokens = examples_of(rows), count_trained_tokens(rows)
    half = half_precision(config.train.precision, group.device)
    log.info("parity: running %s trained tokens through stock %s", f"{tokens:,}", half)
    stock_half = _run_stock_half(inputs, examples, DTYPES[half])
    release()

    hf_model = inputs.load_model()
    setup = prepare(config, corpus, hf_model, group)
    runner, checker, limits = setup.runner, setup.checker, config.limits
    assert checker
    log.info("parity: running the reference")
    reference = checker.reference
    runner.objective.forget_provisional()  # Each side has the reference of its own kernels.
    expected = _offload(reference.differentiate(examples), runner.strategy)

    def measure(trial_rows: Sequence[Row]) -> ParityResult:
        # The reference has to follow each trial's near-ties in routing, and its log-probabilities.
        if experts_of(hf_model) or runner.objective.scores_examples:
            return checker.check(trial_rows)._replace(quantization_loss_delta=None)
        runner.zero_grad()
        with without_dropout(runner.model):
            loss = runner.backward(trial_rows)
        return compare_gradients((loss, runner.gradients()), expected, tokens, runner.strategy)

    def describe(parity: ParityResult) -> dict[str, Any]:
        return parity.figures() | {"passed": not parity.faults(limits)}

    stock = describe(compare_gradients(stock_half, expected, tokens, runner.strategy))
    del stock_half
    log.info("parity: running the fast path")
    runner.objective.forget_provisional()
    parity = measure(rows)
    report: dict[str, Any] = describe(parity) | {
        "faults": parity.faults(limits),
        "stock": stock | {"precision": half, "attention": default_attention(hf_model)},
        "choices": setup.plan.to_json(),
        "culprits": [],
        "trials": [],
    }

    def quantization_cost() -> dict[str, Any]:
        # Both sides are the reference, so no kernel contributes to the difference.
        with reference.unquantized():
            runner.objective.forget_provisional()
            unquantized = reference.differentiate(examples)
            return compare_gradients(expected, unquantized, tokens, reference.strategy).figures()

    if reference.is_quantized:
        log.info("parity: running the reference on the unquantized weights")
        report["quantization"] = group.on_main(quantization_cost)
    if report["faults"] and runner.graphs:
        runner.drop_graphs()
        release()
        warm_up(runner, None, corpus)  # DDP moves the gradients in its first passes.
        report["trials"].append({"swapped": ["graphs"]} | describe(measure(rows)))
        report["culprits"] = ["graphs"] if report["trials"][0]["passed"] else []
    if report["faults"] and not report["culprits"]:
        report["culprits"], trials = find_culprits(
            runner.model,
            rows,
            measure,
            limits,
            runner.strategy.can_retry,
            config.group_size,
            runner.objective.teacher,
        )
        report["trials"] += [{"swapped": parts} | describe(result) for parts, result in trials]
    return report


def _run_stock_half(
    inputs: Inputs, examples: Sequence[Example], dtype: torch.dtype
) -> LossAndGradients:
    """Compute what an ordinary trainer does: the uncentred checkpoint, with SDPA and autocast."""
    config, hf_model = inputs.config, inputs.load_model()
    planner = plan_memory(config, inputs.corpus, hf_model, inputs.group)
    strategy = choose_strategy(planner, inputs.group)
    quantize_base(hf_model, config, strategy.device, keep_originals=False)
    objective = (
        stock_distillation(config, inputs.group)
        if config.distill.teacher
        else make_objective(config, planner.shape.max_seqlen)
    )
    stock = place_model(HFCausalLM(hf_model), planner, strategy, objective)
    assert stock
    if "activations" in planner.best.offload:
        set_checkpointing(
            stock.model, planner.dims.num_blocks, ActivationOffloader(strategy.device)
        )
    stock.model.set_attn_implementation(default_attention(hf_model))
    grad_scale = STOCK_FP16_LOSS_SCALE if dtype == torch.float16 else 1.0
    with emulate_cpu_bf16(dtype, strategy.device):
        loss, grads = stock.differentiate(examples, grad_scale, dtype=dtype)
    return _offload((loss, {name: grad.div_(grad_scale) for name, grad in grads.items()}), strategy)


def _offload(result: LossAndGradients, strategy: ParallelStrategy) -> LossAndGradients:
    """Move unsharded gradients to host memory, since the device has room for only one set."""
    loss, grads = result
    return loss, grads if strategy.sharded else {name: grad.cpu() for name, grad in grads.items()}


def render(report: dict[str, Any]) -> str:
    def line(label: str, figures: dict[str, Any]) -> tuple[str, ...]:
        return (
            label,
            f"{figures['loss']:.4f}",
            f"{figures['loss_delta']:+.4f}",
            f"{figures['grad_cosine']:.4f}",
            f"{figures['grad_norm_ratio']:.3f}",
            f"{figures['worst_layer_error']:.1%} in {figures['worst_layer']}",
            {True: "pass", False: "FAIL", None: "no limit"}[figures.get("passed")],
        )

    lines = [
        ("", "loss", "difference", "cosine", "norm ratio", "worst layer", ""),
        ("reference", f"{report['reference_loss']:.4f}", *[""] * 5),
        line("stock {precision}, {attention}".format(**report["stock"]), report["stock"]),
        line("fast path", report),
        *(line("  " + ", ".join(SWAPS[p] for p in t["swapped"]), t) for t in report["trials"]),
    ]
    if cost := report.get("quantization"):
        lines[1:2] = [
            ("reference, unquantized", f"{cost['reference_loss']:.4f}", *[""] * 5),
            line(f"reference, {describe_bits(report['choices'])}", cost),
            ("against that:", *[""] * 6),
        ]
    choices = report["choices"]
    title = (
        f"{report['tokens']:,} trained tokens on {choices['device']}; "
        f"the fast path is {describe_path(choices)}"
    )
    notes = []
    if "log_prob_delta" in report:
        notes += [
            f"A token's log-probability differs by {report['log_prob_delta']:+.4f} on average."
        ]
    if "routing_ties" in report:
        notes += [
            "Routing: {routing_ties:.1%} of the choices differ by a near-tie, and "
            "{routing_errors:.1%} by more.".format(**report)
        ]
    return "\n".join([title, table(lines), *notes, _verdict(report)])


def _verdict(report: dict[str, Any]) -> str:
    if report["passed"]:
        return "Parity holds."
    failed = f"Parity FAILED: {'; '.join(report['faults'])}.\nWorst layer: {report['worst_layer']}."
    if not report["culprits"]:
        return f"{failed} No swap clears it: check the limits, or set train.fast_path=false."
    settings = dict.fromkeys(
        WORKAROUNDS.get(c, "train.fast_path=false") for c in report["culprits"]
    )
    return f"{failed} Culprit: {' and '.join(report['culprits'])}. Set {' '.join(settings)}."
