"""Set a loaded model up to generate outside a run, where it has the device to itself."""

import logging

import torch
from transformers import PreTrainedModel

from finetune.config import apply_overrides
from finetune.distributed import Group
from finetune.evaluate.decode import Prompts
from finetune.evaluate.generator import CHECKED_LENGTH, Generator, half_dtypes
from finetune.memory.allocator import available_bytes, release
from finetune.memory.dims import ModelDims
from finetune.memory.generation import CPU_BUDGET, GenerationEstimator
from finetune.models import wrap_model
from finetune.models.decoder import FusedCausalLM
from finetune.models.load import empty_model
from finetune.models.precision import centre_keys
from finetune.models.storage import frozen_block_matrices, stored_matrix
from finetune.models.upcast import Upcaster, router_modules, streamed
from finetune.utils.device import DTYPES, device_name

log = logging.getLogger(__name__)

MAX_WEIGHTS_FRACTION = 0.8  # of free GPU memory; larger models are streamed from the host
MAX_BATCH_FRACTION = 0.8  # of the GPU memory that the weights leave


def standalone_generator(
    model: PreTrainedModel, group: Group, precision: str, prompts: Prompts
) -> Generator:
    """Choose the precision on some of `prompts`, and move the model, which is changed for good.

    `precision` is `auto`, `fp32`, `bf16` or `fp16`.
    """
    device, upcaster = group.device, Upcaster(group.device)
    dtypes = half_dtypes(model, device) if precision == "auto" else [DTYPES[precision]]
    config = apply_overrides({"model.name": "unused", "data.train": "unused"})
    estimator = GenerationEstimator(ModelDims.of(empty_model(model.config), config), True)
    _move_if_it_fits(model.eval(), device)
    with streamed(model, device, upcaster):
        if dtypes != [torch.float32]:
            _centre(model, torch.tensor([max(prompts, key=len)[:CHECKED_LENGTH]], device=device))
        generator = Generator(model, upcaster, group, estimator, _budget(device))
        log.info("generation: %s", generator.calibrate(prompts, dtypes))
    if generator.dtype != torch.float32:
        _cast_block_matrices(model, generator.dtype)
    if not (is_resident := _move_if_it_fits(model, device)):
        log.warning("%s has no room for the model, and gets a block at a time", device_name(device))
    streamed(model, device, upcaster)  # It stays in force until the model is dropped.
    release()
    generator.budget = _budget(device)
    generator.cached.uses_graphs = device.type == "cuda" and is_resident
    return generator


def _centre(model: PreTrainedModel, input_ids: torch.Tensor) -> None:
    """Take the offsets out of Pythia's keys. Its logits' offset does no harm in fp32."""
    wrapped = wrap_model(model)
    if isinstance(wrapped, FusedCausalLM) and wrapped.spec.needs_centring:
        log.info("centring: %s", centre_keys(wrapped, input_ids))


def _cast_block_matrices(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Round the matrices once, as autocast would for every token."""
    routers = router_modules(model)
    for module, name in frozen_block_matrices(model).values():
        if not (stored_matrix(module, name).format or module in routers):
            weight = getattr(module, name)
            weight.data = weight.data.to(dtype)


def _move_if_it_fits(model: PreTrainedModel, device: torch.device) -> bool:
    weights = list(model.parameters())
    if device.type == "cuda":
        room = available_bytes(device) - torch.cuda.memory_allocated(device)
        if sum(w.nbytes for w in weights if not w.is_cuda) > MAX_WEIGHTS_FRACTION * room:
            # transformers' generate() puts its inputs on the first weight's device.
            weights[0].data = weights[0].data.to(device)
            return False
    model.to(device)
    return True


def _budget(device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_BUDGET
    return MAX_BATCH_FRACTION * (available_bytes(device) - torch.cuda.memory_allocated(device))
