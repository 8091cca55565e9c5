"""Say why a run's settings cannot work on its model, whatever the memory."""

from finetune.memory.settings import RunSettings
from finetune.ops.kernels.quantization import FP8_MULTIPLE


def unsupported_reason(run: RunSettings) -> str | None:
    """Return why the settings cannot work on this model, whatever the memory, or None."""
    config, dims = run.config, run.dims
    checkpointing = config.memory.checkpointing
    if config.model.quantization != "none" and not config.lora.rank:
        weights = "fp8" if config.model.quantization == "fp8" else "4-bit"
        return f"model.quantization: {weights} weights cannot be trained. Set lora.rank=16."
    bases = {"model": (config.model.quantization, dims)}
    bases |= {"distill": (config.distill.quantization, dims.teacher.dims)} if dims.teacher else {}
    for section, (quantization, its_dims) in bases.items():
        if quantization == "fp8" and its_dims.published_format != "none":
            return f"{section}.quantization: a 4-bit checkpoint cannot be put in fp8. Use none."
        if quantization == "fp8" and run.precision in ("fp16", "fp32"):
            return f"{section}.quantization: fp8 runs only with bf16. Set train.precision=bf16."
    if config.lora.rank and run.precision == "fp8":
        return (
            "train.precision: fp8 needs matrices that are trained, which LoRA's base is not. "
            "Use auto, and set model.quantization=fp8."
        )
    if config.train.weight_dtype == "bf16" and not dims.storable_params:
        return "train.weight_dtype: this model has no plain layers to store in bf16. Use auto."
    if run.precision == "fp8" and (need := _unmet_fp8_requirement(run)):
        return f"train.precision: fp8 needs {need}. Use auto."
    if checkpointing != "auto" and checkpointing > dims.num_blocks:
        return (
            f"memory.checkpointing: the model has {dims.num_blocks} blocks to recompute. "
            "Use auto, or at most that number."
        )
    obstacle = graphs_obstacle(run, config.memory.offloads("activations"))
    if config.train.cuda_graphs is True and obstacle:
        return f"train.cuda_graphs: they cannot be used, as {obstacle}. Use auto."
    if config.memory.offload == "activations" and not (checkpointing and dims.num_blocks):
        return (
            "memory.offload: the activations that it moves are the inputs of recomputed "
            "blocks, and there are none. Set memory.checkpointing=auto, or memory.offload=none."
        )
    return None


def _unmet_fp8_requirement(run: RunSettings) -> str | None:
    dims = run.dims
    if not dims.fast:
        return "a model on the fast path, and this one runs its own forward"
    if not dims.fused:
        return "our fused blocks, and this model runs its own"
    if dims.experts:
        return "a dense model, as the experts' grouped matmuls have no fp8 kernel"
    sizes = dims.hidden_size, dims.intermediate_size, dims.q_size, dims.kv_size
    if any(size % FP8_MULTIPLE for size in (*sizes, run.shape.seq_len, run.tokens(1))):
        return f"data.max_length and the model's widths to be multiples of {FP8_MULTIPLE}"
    return None


def graphs_obstacle(run: RunSettings, offloads_activations: bool) -> str | None:
    if not run.on_gpu:
        return "there is no GPU"
    if run.strategy == "fsdp":
        return "fsdp gathers and frees each block's weights from the host"
    if offloads_activations:
        return "memory.offload moves activations to the host"
    return None
