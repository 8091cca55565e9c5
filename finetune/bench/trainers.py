"""Train and time each side of a benchmark: our trainer, and the peers that are its baselines."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from finetune.artifacts.history import Metrics
from finetune.bench.options import OUT_OF_MEMORY, WARM_UP_STEPS, Peer
from finetune.bench.workload import Workload
from finetune.config import Config, with_values
from finetune.data.batch import BatchShape, Row, collate, count_trained_tokens
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.sampler import Sampler
from finetune.distributed import join_group
from finetune.memory.allocator import MemoryMeter, enforce_limit, probe_allocator, release
from finetune.models import CausalLM, wrap_model
from finetune.models.hf_compat import default_attention, is_experts
from finetune.models.linear_attention import use_fla_kernel
from finetune.models.lora import add_adapters, expert_targets
from finetune.ops.kernels.matmul import emulate_cpu_bf16
from finetune.optim.adamw import allocate_state, learning_rate, make_adamw, set_learning_rate
from finetune.training.throughput import Throughput
from finetune.utils.device import dtype_of, has_bf16, peak_flops, resolve_precision, synchronize
from finetune.utils.errors import RunError, first_line

log = logging.getLogger(__name__)

NO_MEMORY_OPTIONS = {
    "model.quantization": "none",
    "train.weight_dtype": "auto",
    "train.optimizer_state": "fp32",
    "memory.offload": "none",
}
TIMED_MICRO_BATCHES = 2

BenchResult = dict[str, Any]  # a trainer's measurements, or under `failure` why it has none


def run_ours(config: Config, workload: Workload, launched: float, expandable: bool) -> BenchResult:
    """Time the real trainer. Its first step counts from `launched`, so it includes all set-up."""
    device, step_ends = join_group().device, {}
    if device.type == "cuda":
        probe_allocator(device, expandable)

    def record_end(record: Metrics, _: bool) -> None:
        step_ends[record["step"]] = time.time()

    trainer = workload.trainer(config)
    trainer.publish = record_end
    trainer.train()
    records = trainer.history.records
    checks = [record for record in records if "parity/seconds" in record]
    parity = {
        "parity_checks": [{k: v for k, v in r.items() if k.startswith("parity/")} for r in checks],
        "parity_failures": trainer.history.failed_checks,
    }
    return trainer.plan.to_json() | _summarize(records, step_ends[1] - launched) | parity


def liger_unsupported(model_type: str) -> str | None:
    """Return why Liger cannot train this model type here, or None if it can."""
    if not find_spec("liger_kernel"):
        return "liger-kernel is not installed"
    if not torch.cuda.is_available():
        return "Liger needs a GPU"
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return None if model_type in MODEL_TYPE_TO_APPLY_LIGER_FN else f"Liger has no {model_type}"


class PeerTrainer:
    """Trains the transformers model with its own loss, fused AdamW and gradient clipping."""

    def __init__(self, config: Config, workload: Workload, peer: Peer) -> None:
        self.config, self.peer = config, peer
        self.device = device = join_group().device
        model = workload.model(config, device)
        adapts_experts = bool(config.lora.rank and expert_targets(model, config.lora))
        if config.lora.rank:
            add_adapters(model, config.lora, config.train.seed)
        precision = resolve_precision(config.train.precision, device)
        self.dtype = torch.bfloat16 if peer.bf16_weights else dtype_of(precision)
        wrapped = wrap_model(model)  # This only describes the model.
        self.throughput = Throughput(wrapped, peak_flops(device, self.dtype))
        self.attention_choices = [peer.attention] if peer.attention else self._choices(wrapped)
        # The adapters are cast too. If they stayed fp32, PEFT would upcast each layer's input.
        dtype = torch.bfloat16 if peer.bf16_weights else torch.float32
        for weight in model.parameters():  # Buffers, such as RoPE's frequencies, stay in fp32.
            weight.data = weight.data.to(device, dtype)
        self.uses_fla = use_fla_kernel(model, device)
        if peer.liger:
            from transformers.integrations import apply_liger_kernel

            # Liger's experts would bypass their adapters.
            apply_liger_kernel(model, {"swiglu": False} if adapts_experts else None)
        self.model = model.to(device).train()
        self.use_attention(self.attention_choices[0])
        self.autocasts = dtype != self.dtype
        self._forward: Any = torch.compile(model) if peer.compiled else model
        self.optimizer = make_adamw(model, config)
        allocate_state(self.optimizer)

    def _choices(self, wrapped: CausalLM) -> list[str]:
        """Return the kinds of attention that may be transformers' fastest for the model.

        SDPA is, unless the model lacks it, or a sliding window forces it to read a dense mask.
        """
        default, seq_len = default_attention(wrapped.model), self.config.data.max_length
        slides = any((layer.window or seq_len) < seq_len for layer in wrapped.attention_layers)
        has_flex = self.device.type == "cuda" and wrapped.model._supports_flex_attn
        return [default] + ["flex_attention"] * (has_flex and (slides or default != "sdpa"))

    def use_attention(self, name: str) -> None:
        self.model.set_attn_implementation(name)
        self.attention = name

    def describe_kernels(self) -> str:
        kernels = [f"{self.attention.removesuffix('_attention')} attention"]
        if experts := next(filter(is_experts, self.model.modules()), None):
            is_ligers = experts.forward.__module__.startswith("liger")
            stock = self.model.config.get_text_config()._experts_implementation
            kernels.append("Liger's experts" if is_ligers else f"{stock} experts")
        kernels += ["fla delta rule"] * self.uses_fla
        return ", ".join(kernels + ["fused linear cross-entropy"] * self.peer.liger)

    def backward(self, rows: Sequence[Row], shape: BatchShape) -> Tensor:
        total = torch.zeros((), device=self.device)
        num_tokens = torch.tensor(count_trained_tokens(rows), device=self.device)
        for start in range(0, len(rows), shape.batch_size):
            batch = collate(rows[start : start + shape.batch_size], shape, self.device)
            input_ids, targets, positions = (tensor.clone() for tensor in batch[:3])
            if self.peer.compiled and self.config.train.micro_batch_size == "auto":
                for tensor in (input_ids, targets, positions):  # One graph serves every size.
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
            with torch.autocast(self.device.type, self.dtype, enabled=self.autocasts):
                output = self._forward(
                    input_ids=input_ids,
                    # position_ids make transformers build a mask, which only packed rows need.
                    position_ids=positions if shape.packed else None,
                    labels=targets,
                    shift_labels=targets,
                    num_items_in_batch=num_tokens,
                    use_cache=False,
                )
            if self.peer.liger and output.logits is not None:
                raise RunError("Liger did not fuse the LM head with the loss")
            loss = output.loss
            del output  # The backward pass needs the logits' memory.
            loss.backward()
            total += loss.detach()
        return total

    def update(self, lr: float) -> None:
        max_norm = self.config.train.max_grad_norm or torch.inf
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
        set_learning_rate(self.optimizer, lr)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def forget_search(self) -> None:
        """Free what the trials of other settings left, so that it does not count as the peak."""
        self.optimizer.zero_grad()
        release()


def run_peer(
    config: Config,
    workload: Workload,
    launched: float,
    peer: Peer,
    make_trainer: Callable[[Config], PeerTrainer] | None = None,
) -> BenchResult:
    """Time a peer, or say why it cannot train the model. `make_trainer` replaces the stock one."""
    if peer.liger and (reason := liger_unsupported(workload.architecture(config).model_type)):
        return {"failure": reason}
    device = join_group().device
    if peer.bf16_weights and not has_bf16(device):
        return {"failure": "this GPU has no bf16"}
    limit = {"limit_gib": peer.limit_gib} if peer.limit_gib and device.type == "cuda" else {}
    if limit:
        enforce_limit(device, limit["limit_gib"])
    try:
        corpus = workload.corpus(config := with_values(config, NO_MEMORY_OPTIONS))
        if peer.unsloth and corpus.shape(1).packed:
            return {"failure": "this benchmark gives Unsloth no packed rows"}
        trainer = make_trainer(config) if make_trainer else PeerTrainer(config, workload, peer)
        return _time_peer(trainer, corpus, launched) | limit
    except torch.OutOfMemoryError:
        return {"failure": OUT_OF_MEMORY}
    except Exception as error:  # A peer's fault must not cost the other trainers' results.
        log.warning("bench: %s failed", peer.title, exc_info=True)
        return {"failure": first_line(error)}


def _time_peer(trainer: PeerTrainer, corpus: Corpus, launched: float) -> BenchResult:
    """Time a peer. Its first step counts from `launched`, less the search for its settings."""
    config, peer = trainer.config, trainer.peer
    size, search_s = _search_settings(trainer, corpus)
    sampler, shape = Sampler(corpus.train, config.train), corpus.shape(size)
    memory, records, first_step_s = MemoryMeter(trainer.device), [], 0.0
    for step in range(1, sampler.steps + 1):
        start = time.perf_counter()
        rows = sampler.rows(step)
        with nullcontext() if peer.compiled else emulate_cpu_bf16(trainer.dtype, trainer.device):
            loss = trainer.backward(rows, shape)
        trainer.update(learning_rate(step, sampler.steps, config.train))
        synchronize(trainer.device)
        speed = trainer.throughput.metrics(rows, time.perf_counter() - start)
        records.append({"step": step, "train/loss": loss.item()} | speed | memory.metrics())
        first_step_s = first_step_s or time.time() - launched - search_s
    settings = {"attention": trainer.attention, "kernels": trainer.describe_kernels()}
    return {"micro_batch_size": size} | settings | _summarize(records, first_step_s)


def _search_settings(trainer: PeerTrainer, corpus: Corpus) -> tuple[int, float]:
    """Give the trainer its fastest attention, and find the fastest micro-batch size that fits.

    Return that size, a power of two, and the search's time, less the chosen kernels' first pass.
    """
    train, choices = trainer.config.train, trainer.attention_choices
    rows = min(train.batch_size, len(corpus.train))
    least = 1 if train.micro_batch_size == "auto" else min(train.micro_batch_size, rows)
    sizes = [least]
    # On a CPU, running out of memory cannot be caught.
    if train.micro_batch_size == "auto" and trainer.device.type == "cuda":
        # torch.compile needs a separate graph for size 1, so what compiles only falls back to it.
        compiles = trainer.peer.compiled or "flex_attention" in choices
        sizes = [2**power for power in range(compiles, rows.bit_length())] or sizes
    if sizes == [least] and len(choices) == 1:
        return least, 0.0
    search_start, step_s, first_pass_s = time.perf_counter(), {}, dict[str, float]()
    # Each kind gets every size, as a small micro-batch waits for the host whatever the kernels.
    for name in choices:
        trainer.use_attention(name)
        for size in sizes:
            try:
                micro_batch_s, warm_up_s = _time_micro_batch(trainer, corpus, size)
            except torch.OutOfMemoryError:
                break
            except Exception as error:  # FlexAttention does not compile for every head size.
                if name == choices[0]:
                    raise
                log.warning("bench: %s fails (%s)", name, first_line(error))
                break
            first_pass_s.setdefault(name, warm_up_s)
            step_s[name, size] = micro_batch_s * math.ceil(rows / size)
    trainer.forget_search()
    log.info("step seconds: %s", {f"{n} x{size}": round(s, 3) for (n, size), s in step_s.items()})
    name, size = min(step_s, key=lambda settings: step_s[settings], default=(choices[0], least))
    trainer.use_attention(name)
    return size, time.perf_counter() - search_start - first_pass_s.get(name, 0.0)


def _time_micro_batch(trainer: PeerTrainer, corpus: Corpus, size: int) -> tuple[float, float]:
    """Return the seconds of a forward and backward pass once it is warm, and of the first."""
    shape, micro_batch, start = corpus.shape(size), corpus.train[:size], time.perf_counter()
    trainer.backward(micro_batch, shape).item()
    warm = time.perf_counter()
    trainer.backward([*micro_batch] * TIMED_MICRO_BATCHES, shape).item()
    return (time.perf_counter() - warm) / TIMED_MICRO_BATCHES, warm - start


def _summarize(records: Sequence[Metrics], first_step_s: float) -> BenchResult:
    """Return the median rates of the steps after the warm-up, and the peak memory."""
    timed = [record for record in records if record["step"] > WARM_UP_STEPS]
    result = {"last_loss": timed[-1]["train/loss"], "first_step_s": first_step_s}
    for key in timed[-1]:
        section, _, name = key.partition("/")
        if section == "perf":
            result[name] = statistics.median(record[key] for record in timed)
        elif section == "memory":
            result[name] = timed[-1][key]
    return result
