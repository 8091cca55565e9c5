"""Train and time each side of a benchmark: our trainer, and the peers that are its baselines."""

import logging
import math
import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from finetune.artifacts.history import Metrics
from finetune.bench.options import WARM_UP_STEPS, Peer
from finetune.bench.workload import Workload
from finetune.config import Config, with_values
from finetune.data.batch import BatchShape, Row, batch_buffer, count_trained_tokens, micro_batches
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.sampler import Sampler
from finetune.distributed import join_group
from finetune.memory.allocator import MemoryMeter, probe_allocator, release
from finetune.models.hf_model import HFCausalLM
from finetune.models.lora import add_adapters
from finetune.ops.kernels.matmul import emulate_cpu_bf16
from finetune.optim.adamw import allocate_state, learning_rate, make_adamw, set_learning_rate
from finetune.training.throughput import Throughput
from finetune.utils.device import dtype_of, has_bf16, peak_flops, resolve_precision, synchronize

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
        self.config, self.compiled = config, peer.compiled
        self.device = device = join_group().device
        model = workload.model(config, device)
        if config.lora.rank:
            add_adapters(model, config.lora, config.train.seed)
        # The adapters are cast too. If they stayed fp32, PEFT would upcast each layer's input.
        dtype = torch.bfloat16 if peer.bf16_weights else torch.float32
        for weight in model.parameters():  # Buffers, such as RoPE's frequencies, stay in fp32.
            weight.data = weight.data.to(device, dtype)
        model.set_attn_implementation(peer.attention)
        if peer.liger:
            from transformers.integrations import apply_liger_kernel

            apply_liger_kernel(model, None)
        self.model = model.to(device).train()
        precision = resolve_precision(config.train.precision, device)
        self.dtype = torch.bfloat16 if peer.bf16_weights else dtype_of(precision)
        self.autocasts = dtype != self.dtype
        self._forward: Any = torch.compile(model) if peer.compiled else model
        self.optimizer = make_adamw(model, config)
        allocate_state(self.optimizer)

    def backward(self, rows: Sequence[Row], shape: BatchShape) -> Tensor:
        total = torch.zeros((), device=self.device)
        num_tokens = torch.tensor(count_trained_tokens(rows), device=self.device)
        for batch, _ in micro_batches(rows, shape, batch_buffer(shape, self.device)):
            input_ids, targets, positions = (tensor.clone() for tensor in batch[:3])
            if self.compiled and self.config.train.micro_batch_size == "auto":
                for tensor in (input_ids, targets, positions):  # One graph serves every size.
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
            with torch.autocast(self.device.type, self.dtype, enabled=self.autocasts):
                loss = self._forward(
                    input_ids=input_ids,
                    # position_ids make transformers build a mask, which only packed rows need.
                    position_ids=positions if shape.packed else None,
                    labels=targets,
                    shift_labels=targets,
                    num_items_in_batch=num_tokens,
                    use_cache=False,
                ).loss
            loss.backward()
            total += loss.detach()
        return total

    def update(self, lr: float) -> None:
        max_norm = self.config.train.max_grad_norm or torch.inf
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
        set_learning_rate(self.optimizer, lr)
        self.optimizer.step()
        self.optimizer.zero_grad()


def run_peer(config: Config, workload: Workload, launched: float, peer: Peer) -> BenchResult:
    """Time a peer. Its first step counts from `launched`, less the micro-batch search."""
    if peer.liger and (reason := liger_unsupported(workload.architecture(config).model_type)):
        return {"failure": reason}
    if peer.bf16_weights and not has_bf16(join_group().device):
        return {"failure": "this GPU has no bf16"}
    config = with_values(config, NO_MEMORY_OPTIONS)
    corpus, trainer = workload.corpus(config), PeerTrainer(config, workload, peer)
    size, search_s = _search_micro_batch_size(trainer, corpus)
    sampler, shape = Sampler(corpus.train, config.train), corpus.shape(size)
    throughput = Throughput(HFCausalLM(trainer.model), peak_flops(trainer.device, trainer.dtype))
    memory, records, first_step_s = MemoryMeter(trainer.device), [], 0.0
    for step in range(1, sampler.steps + 1):
        start = time.perf_counter()
        rows = sampler.rows(step)
        with nullcontext() if peer.compiled else emulate_cpu_bf16(trainer.dtype, trainer.device):
            loss = trainer.backward(rows, shape)
        trainer.update(learning_rate(step, sampler.steps, config.train))
        synchronize(trainer.device)
        speed = throughput.metrics(rows, time.perf_counter() - start)
        records.append({"step": step, "train/loss": loss.item()} | speed | memory.metrics())
        first_step_s = first_step_s or time.time() - launched - search_s
    return {"micro_batch_size": size} | _summarize(records, first_step_s)


def _search_micro_batch_size(trainer: PeerTrainer, corpus: Corpus) -> tuple[int, float]:
    """Return the fastest power of two that fits, and the search's time after its first pass."""
    train = trainer.config.train
    rows = min(train.batch_size, len(corpus.train))
    if train.micro_batch_size != "auto":
        return min(train.micro_batch_size, rows), 0.0
    if trainer.device.type != "cuda":  # On a CPU, running out of memory cannot be caught.
        return 1, 0.0
    step_s, search_start = {}, 0.0
    # torch.compile needs a separate graph for size 1, so a compiled peer only falls back to it.
    for power in range(trainer.compiled, rows.bit_length()):
        shape, micro_batch = corpus.shape(2**power), corpus.train[: 2**power]
        try:
            trainer.backward(micro_batch, shape).item()
            start = time.perf_counter()
            search_start = search_start or start
            trainer.backward([*micro_batch] * TIMED_MICRO_BATCHES, shape).item()
        except torch.OutOfMemoryError:
            break
        micro_batch_s = (time.perf_counter() - start) / TIMED_MICRO_BATCHES
        step_s[shape.batch_size] = micro_batch_s * math.ceil(rows / shape.batch_size)
    trainer.optimizer.zero_grad()
    release()
    log.info("step seconds by micro-batch size: %s", {n: round(s, 3) for n, s in step_s.items()})
    best = min(step_s, key=lambda size: step_s[size], default=1)
    return best, time.perf_counter() - search_start if search_start else 0.0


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
