"""Survey a loaded model and apply the precision policy to it, before it is fused."""

import logging
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from finetune.config import Config
from finetune.data.batch import BatchShape
from finetune.data.packing.corpus import Corpus
from finetune.memory.dims import ModelDims
from finetune.models import CausalLM
from finetune.models.experts import experts_of
from finetune.models.generic import GenericCausalLM
from finetune.models.hf_compat import default_attention
from finetune.models.precision import FP16_ATTENTION, centre, choose_block_precision
from finetune.models.storage import matrix_shape, quantizable
from finetune.models.survey import Survey, survey
from finetune.models.upcast import streamed
from finetune.ops.kernels.quantization import FP8_MULTIPLE
from finetune.training.warm_up import longest_group
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

CALIBRATION_TOKENS = 1024


class Findings(NamedTuple):
    """The results of the survey and of the precision policy, which rank 0 shares with all ranks."""

    survey: Survey | None  # None for a model with a `ModelSpec`
    centring: str
    block_precision: str
    block_precision_reason: str

    def for_precision(self, precision: str) -> "Findings":
        """Return the findings for a run that may have given up half precision since."""
        return self._replace(block_precision="fp32") if precision == "fp32" else self


def inspect_model(
    model: CausalLM,
    config: Config,
    corpus: Corpus,
    shape: BatchShape,
    device: torch.device,
    precision: str,
    block_precision: str,
    role: str = "model",
) -> Findings:
    """Survey a model that runs its own blocks, centre it, and resolve `block_precision`."""
    input_ids = longest_group(corpus)[0].input_ids[None, :CALIBRATION_TOKENS]
    sample = torch.tensor(input_ids, device=device).long()
    with streamed(model, device):
        found = None
        if not model.fused:
            found = survey(model.model, device, config.train.fast_path, shape.max_seqlen)
        if found and shape.packed and not found.packs:
            raise InputError(
                f"data.packing: a {model.model.config.model_type} {role} lets packed examples see "
                "each other. Set data.packing=false."
            )
        centring = centre(model, sample)
        chosen = choose_block_precision(model, block_precision, precision, sample)
    return Findings(found, centring, *chosen)


def adopt_survey(model: CausalLM, findings: Findings, dims: ModelDims) -> ModelDims:
    """Give a model without a `ModelSpec` the survey of its real weights, and update its `dims`."""
    if not (findings.survey and isinstance(model, GenericCausalLM)):
        return dims
    model.survey = findings.survey
    return dims._replace(
        chunked_loss=model.chunked_loss,
        own_attention=default_attention(model.model) if model.own_attention else None,
        runs_trees=model.runs_trees,
    )


def warn_of_decoded_matrices(hf_model: PreTrainedModel, block_precision: str, key: str) -> None:
    """Name the parts of an fp8 model that save memory and no time, as they do not run in fp8."""
    shapes = (matrix_shape(*slot) for slot in quantizable(hf_model))
    parts = {
        "the attention's projections, which need fp16": block_precision == FP16_ATTENTION,
        "all blocks, which need fp16": block_precision == "fp16",
        "the experts": bool(experts_of(hf_model)),
        f"layers whose sizes are no multiple of {FP8_MULTIPLE}": any(
            size % FP8_MULTIPLE for shape in shapes for size in shape[-2:]
        ),
    }
    if decoded := "; ".join(part for part, applies in parts.items() if applies):
        log.warning("%s: stored in fp8, but multiplied in 16 bits: %s", key, decoded)
