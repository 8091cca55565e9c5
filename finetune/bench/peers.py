"""The peers: the stock model and loss in a plain loop, with fused AdamW and clipping."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from finetune.bench.options import Peer
from finetune.bench.result import Result, summarize
from finetune.bench.workload import Workload
from finetune.config import Config, with_values
from finetune.data.batch import BatchShape, Row, batch_buffer, count_trained_tokens, micro_batches
from finetune.data.packing.corpus import Corpus
from finetune.data.packing.sampler import Sampler
from finetune.distributed import join_group
from finetune.memory.allocator import MemoryMeter, release
from finetune.models.hf_model import HFCausalLM
from finetune.models.lora import add_adapters
from finetune.ops.kernels.matmul import emulate_cpu_bf16
from finetune.optim.adamw import allocate_state, learning_rate, make_adamw, set_learning_rate
from finetune.training.throughput import Throughput
from finetune.utils.device import dtype_of, has_bf16, peak_flops, resolve_precision, synchronize

log = logging.getLogger(__name__)

NO_SAVERS = {
    "model.quantization": "none",
    "train.weight_dtype": "auto",
    "train.optimizer_state": "fp32",
    "memory.offload": "none",
}
PROBED_BATCHES = 2


def liger_refusal(model_type: str) -> str | None:
    if not find_spec("liger_kernel"):
        return "liger-kernel is not installed"
    if not torch.cuda.is_available():
        return "Liger needs a GPU"
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return None if model_type in MODEL_TYPE_TO_APPLY_LIGER_FN else f"Liger has no {model_type}"


class Loop:
    def __init__(self, config: Config, workload: Workload, peer: Peer) -> None:
        self.config, self.compiled = config, peer.compiled
        self.device = device = join_group().device
        model = workload.model(config, device)
        if config.lora.rank:
            add_adapters(model, config.lora, config.train.seed)
        # Adapters too: in fp32 beside bf16 weights, peft would widen each layer's inputs for them.
        dtype = torch.bfloat16 if peer.bf16_weights else torch.float32
        for weight in model.parameters():  # not the buffers, among which are the rotary angles
            weight.data = weight.data.to(device, dtype)
        model.set_attn_implementation(peer.attention)
        if peer.liger:
            from transformers.integrations import apply_liger_kernel

            apply_liger_kernel(model, None)
        self.model = model.to(device).train()
        usual = dtype_of(resolve_precision(config.train.precision, device))
        self.dtype = torch.bfloat16 if peer.bf16_weights else usual
        self.autocasts = dtype != self.dtype
        self._forward: Any = torch.compile(model) if peer.compiled else model
        self.optimizer = make_adamw(model, config)
        allocate_state(self.optimizer)

    def backward(self, rows: Sequence[Row], shape: BatchShape) -> Tensor:
        total, trained = torch.zeros((), device=self.device), count_trained_tokens(rows)
        count = torch.tensor(trained, device=self.device)
        for batch, _ in micro_batches(rows, shape, batch_buffer(shape, self.device)):
            parts = [part.clone() for part in batch[:3]]
            if self.compiled and self.config.train.micro_batch_size == "auto":
                for part in parts:  # or each size that is tried would compile the model again
                    torch._dynamo.maybe_mark_dynamic(part, 0)
            input_ids, targets, positions = parts
            with torch.autocast(self.device.type, self.dtype, enabled=self.autocasts):
                loss = self._forward(
                    input_ids=input_ids,
                    # Only packed rows get positions, and with them a mask, which is slower.
                    position_ids=positions if shape.packed else None,
                    labels=targets,
                    shift_labels=targets,
                    num_items_in_batch=count,
                    use_cache=False,
                ).loss
            loss.backward()
            total += loss.detach()
        return total

    def update(self, rate: float) -> None:
        most = self.config.train.max_grad_norm or torch.inf
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), most)
        set_learning_rate(self.optimizer, rate)
        self.optimizer.step()
        self.optimizer.zero_grad()


def run_peer(config: Config, workload: Workload, started: float, peer: Peer) -> Result:
    """`started`: the time at which this process was asked for."""
    if peer.liger and (refusal := liger_refusal(workload.architecture(config).model_type)):
        return {"failure": refusal}
    if peer.bf16_weights and not has_bf16(join_group().device):
        return {"failure": "this GPU has no bf16"}
    config = with_values(config, NO_SAVERS)
    corpus, loop = workload.corpus(config), Loop(config, workload, peer)
    size, searched_s = _best_size(loop, corpus)
    sampler, shape = Sampler(corpus.train, config.train), corpus.shape(size)
    throughput = Throughput(HFCausalLM(loop.model), peak_flops(loop.device, loop.dtype))
    memory, records, first_step_s = MemoryMeter(loop.device), [], 0.0
    for step in range(1, sampler.steps + 1):
        start = time.perf_counter()
        rows = sampler.rows(step)
        with nullcontext() if peer.compiled else emulate_cpu_bf16(loop.dtype, loop.device):
            loss = loop.backward(rows, shape)
        loop.update(learning_rate(step, sampler.steps, config.train))
        synchronize(loop.device)
        speed = throughput.metrics(rows, time.perf_counter() - start)
        records.append({"step": step, "train/loss": loss.item()} | speed | memory.metrics())
        first_step_s = first_step_s or time.time() - started - searched_s
    return {"micro_batch_size": size} | summarize(records, first_step_s)


def _best_size(loop: Loop, corpus: Corpus) -> tuple[int, float]:
    """The fastest of the powers of two that fit, and the seconds spent after the first pass."""
    train = loop.config.train
    rows = min(train.batch_size, len(corpus.train))
    if train.micro_batch_size != "auto":
        return min(train.micro_batch_size, rows), 0.0
    if loop.device.type != "cuda":  # where running out of memory cannot be caught
        return 1, 0.0
    step_s, warmed = {}, 0.0
    # One row at once is a graph of its own to the compiler, so there it is the last resort.
    for power in range(loop.compiled, rows.bit_length()):
        shape = corpus.shape(2**power)
        try:
            loop.backward(corpus.train[: shape.batch_size], shape).item()
            start = time.perf_counter()
            warmed = warmed or start
            loop.backward([*corpus.train[: shape.batch_size]] * PROBED_BATCHES, shape).item()
        except torch.OutOfMemoryError:
            break
        each_s = (time.perf_counter() - start) / PROBED_BATCHES
        step_s[shape.batch_size] = each_s * math.ceil(rows / shape.batch_size)
    loop.optimizer.zero_grad()
    release()
    log.info("seconds a step by rows at once: %s", {n: round(s, 3) for n, s in step_s.items()})
    best = min(step_s, key=lambda size: step_s[size], default=1)
    return best, time.perf_counter() - warmed if warmed else 0.0
