"""The private names of transformers' models, and how they differ from 5.17 to 5.27.

After an upgrade, look here first, and for chat templates in `data.chat.render`.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

__all__ = ["Conv1D"]  # GPT-2's linear layer, whose weight is [in_features, out_features]

Activation = Literal["silu", "gelu", "gelu_tanh"]
_ACTIVATIONS: dict[type, Activation] = {
    SiLUActivation: "silu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    NewGELUActivation: "gelu_tanh",
}
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "num_experts_per_token")
_STATEFUL_LAYER_TYPES = {"linear_attention", "hybrid", "compressed_sparse_attention"}


def activation_name(module: nn.Module) -> Activation | None:
    """Name an MLP's activation, or return None if no kernel of ours computes it."""
    return _ACTIVATIONS.get(type(module))


def is_hf_block(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def is_linear(module: nn.Module) -> bool:
    """Return True for a layer that computes just W x + b, as Falcon's own class also does."""
    kind: Any = type(module)
    return kind in (nn.Linear, Conv1D) or (issubclass(kind, nn.Linear) and _is_plain_subclass(kind))


@cache
def _is_plain_subclass(kind: Any) -> bool:
    probe, inputs = kind.__new__(kind), torch.arange(6.0, device="cpu").view(1, 2, 3) - 2
    nn.Module.__init__(probe)
    vars(probe).update(weight=inputs[0] * 40, bias=inputs[0, :, 0])
    with suppress(Exception), torch.autocast("cpu", enabled=False):  # It may have other weights.
        return torch.equal(probe.forward(inputs), nn.Linear.forward(probe, inputs))
    return False


def is_experts(module: nn.Module) -> bool:
    """Return True for the module that holds all of an MoE layer's experts, as stacked matrices.

    It is called with hidden states [tokens, hidden_size], and with the chosen experts and their
    routing weights, both [tokens, top_k].
    """
    return all(hasattr(module, name) for name in ("is_transposed", "has_gate", "_apply_gate"))


def expert_matrices(experts: Any) -> tuple[str, str]:
    """Return the names of the up and the down projection in a module for which `is_experts` holds.

    Each is [num_experts, out_features, in_features], or with the last two swapped if the module
    `is_transposed`. If it `has_bias`, each has a NAME_bias, [num_experts, out_features].
    """
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_activation(experts: Any, up: Tensor) -> Tensor:
    """Map the up projection's output, [rows, out_features], to the down projection's input."""
    return experts._apply_gate(up) if experts.has_gate else experts.act_fn(up)


def post_expert_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return any norm of the experts' output rows, which also takes each row's expert id."""
    has_norm = getattr(experts, "has_post_expert_norm", False)  # It is new after 5.17.
    return experts._apply_post_expert_norm if has_norm else None


def experts_per_token(architecture: PreTrainedConfig) -> int:
    """Return an MoE model's top_k, which each family has its own key for, or 0 for a dense one."""
    config = architecture.get_text_config()
    top_k = next(filter(None, (getattr(config, key, None) for key in _TOP_K_KEYS)), 0)
    return max(top_k) if isinstance(top_k, list) else top_k


def aux_loss_coefficient(architecture: PreTrainedConfig) -> float:
    """Return the weight of the load-balancing loss, or 0 if the config does not ask for it."""
    config = architecture.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return 0.0
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0.0)


def without_router_logits(architecture: PreTrainedConfig) -> dict[str, bool]:
    """Return the arguments that keep a forward pass from collecting the routers' logits.

    To collect them, transformers leaves hooks in every block, which the compiler cannot trace.
    """
    collects = getattr(architecture.get_text_config(), "output_router_logits", False)
    return {"output_router_logits": False} if collects else {}


def routers_of(model: nn.Module) -> dict[Any, int]:
    """Return the routers that the model declares, each with the index of its logits' output."""
    routers = {}
    for owner in model.modules():
        declared = (getattr(owner, "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in declared if isinstance(declared, list) else [declared]:
            kind: Any = getattr(recorder, "target_class", recorder)
            name = (getattr(recorder, "layer_name", None) or "").strip(".")
            for path, module in owner.named_modules() if isinstance(kind, type) else ():
                is_named = not name or f".{name}." in f".{path}."
                if isinstance(module, kind) and is_named:
                    routers[module] = getattr(recorder, "index", 0)
    return routers


def set_attention(model: nn.Module, name: str) -> None:
    """Select an entry of transformers' AttentionInterface, without its checks of known names."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


def attention_name(model: PreTrainedModel) -> str:
    """Return the entry of transformers' AttentionInterface that the text model runs."""
    return model.config.get_text_config()._attn_implementation or "eager"


def own_attention_function(module: nn.Module, name: str) -> Any:
    """Return what an attention module calls for `name`, or None. Each family has its own eager."""
    if name != "eager":
        return AttentionInterface()[name]
    return inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")


def has_standard_loss(model: PreTrainedModel) -> bool:
    """Return True if the model hands its logits to `loss_function`, the usual cross-entropy."""
    names = inspect.unwrap(type(model).forward).__code__.co_names
    return "loss_function" in names and LOSS_MAPPING.get(model.loss_type) in (None, ForCausalLMLoss)


def token_wise_modules(model: nn.Module) -> list[nn.Module]:
    """Return the dense MLPs and the RMS norms outside them, which treat each token alone."""
    routers, found = routers_of(model), []
    covered: set[nn.Module] = set()
    for module in model.modules():
        name = type(module).__name__
        max_ndim = 2 if name.endswith("MLP") else 1 if name.endswith("RMSNorm") else 0
        if not max_ndim or module in covered:
            continue
        has_routing = any(is_experts(part) or part in routers for part in module.modules())
        # A weight with more dimensions is a convolution's, or differs from head to head.
        if not has_routing and all(weight.ndim <= max_ndim for weight in module.parameters()):
            found.append(module)
            covered.update(module.modules())
    return found


def is_stateful(model: Any) -> bool:
    """Return True for a model with recurrent state, such as Mamba."""
    if hasattr(model, "_is_stateful"):  # transformers 5.17 has this flag, and 5.27 does not.
        return model._is_stateful
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    return bool(layer_types & _STATEFUL_LAYER_TYPES) or config.model_type in ("rwkv", "xlstm")


def hub_commit(model: PreTrainedModel) -> str | None:
    """Return the Hub commit that the model came from, which `load_model` records, or None."""
    return getattr(model.config, "_commit_hash", None)


def default_attention(model: PreTrainedModel) -> str:
    """Return "sdpa" if transformers' SDPA path computes this model correctly, or else "eager"."""
    # That path silently ignores a soft cap on the attention scores.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not capped else "eager"


def gptj_rope_table(backbone: Any, recompute: bool = False) -> Tensor:
    """Return GPT-J's RoPE table, [max_positions, rotary_dim], with the sines before the cosines.

    In 5.17 every attention layer has a copy. In 5.27 there is one, in `rotary_emb`.
    """
    table = getattr(backbone, "rotary_emb", backbone.h[0].attn).embed_positions
    if not recompute:
        return table
    from transformers.models.gptj.modeling_gptj import create_sinusoidal_positions

    return create_sinusoidal_positions(*table.shape).to(table.device)


def is_tied(model: PreTrainedModel) -> bool:
    """Return True if the LM head shares its weight with the input embedding."""
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight
