"""Find the layers whose matrix a model uses without calling the layer, as Mamba does with dt_proj.

Such a use would bypass an adapter, and would see a matrix in the format that it is stored in.
"""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from finetune.models.dummy import fill_weights, skip_experts, with_short_chunks, without_weights
from finetune.models.hf_compat import Conv1D, is_linear, is_stateful
from finetune.models.linear_attention import use_torch_kernels

TOKENS = 4
MAX_ALLOCATED = 2**20  # Larger weights are one zero, expanded.

Use = Literal["values", "dtype"]

_found: dict[tuple[type, str], dict[str, Use]] = {}


def direct_uses(model: PreTrainedModel) -> dict[str, Use]:
    """Return what the model reads of each such linear layer or embedding, by the layer's path."""
    key = type(model), model.config.to_json_string(use_diff=False)
    if key not in _found:
        try:
            with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
                _found[key] = _trace(model)
        except Exception:  # Some models run only on a GPU. Recurrent ones are the known cases.
            paths = (path for path, module in model.named_modules() if _has_matrix(module))
            _found[key] = dict.fromkeys(paths if is_stateful(model) else (), "values")
    return _found[key]


def _has_matrix(module: nn.Module) -> bool:
    return is_linear(module) or isinstance(module, nn.Embedding)


def _trace(model: PreTrainedModel) -> dict[str, Use]:
    """Run a few tokens through a copy that has no weights, and whose matmuls are skipped."""
    config = with_short_chunks(model.config, TOKENS)
    config._attn_implementation = "eager"
    with without_weights():
        dummy = type(model)(config)
    use_torch_kernels(dummy)
    fill_weights(dummy, lambda _, shape: _zeros_like(torch.empty(shape, device="meta")))
    skip_experts(dummy)
    recorder = _Recorder()
    module: Any
    for path, module in dummy.named_modules():
        if _has_matrix(module):
            recorder.layers[id(module.weight)] = path, module
            if isinstance(module, nn.Embedding):
                vars(module)["forward"] = partial(recorder.call_unrecorded, module.forward)
            else:
                size = module.nf if isinstance(module, Conv1D) else module.out_features
                module.forward = partial(_skip_linear, size)
    with recorder:
        for is_training in (False, True):
            dummy.train(is_training)(input_ids=torch.arange(TOKENS)[None], use_cache=False)
    return recorder.uses


def _zeros_like(tensor: Tensor) -> Tensor:
    shape = tensor.shape if tensor.numel() <= MAX_ALLOCATED else ()
    return torch.zeros(shape, dtype=tensor.dtype).expand(tensor.shape)


def _is_expanded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > MAX_ALLOCATED and not any(value.stride())


def _skip_linear(out_features: int, inputs: Tensor) -> Tensor:
    return inputs.new_zeros(*inputs.shape[:-1], out_features)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[int, tuple[str, nn.Module]] = {}  # by the id of their matrix
        self.uses: dict[str, Use] = {}

    def call_unrecorded(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        layers, self.layers = self.layers, {}
        result = function(*args, **kwargs)
        self.layers = layers
        return result

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(func, "__self__", None)  # `func` may be the getter of a property.
        operands = tree_leaves((args, kwargs))
        for operand in operands:
            if id(operand) not in self.layers or attribute is Tensor.device:
                continue
            path, layer = self.layers[id(operand)]
            if attribute is Tensor.dtype:
                self.uses.setdefault(path, "dtype")
            elif not (isinstance(layer, nn.Embedding) and func is Tensor.__getitem__):
                self.uses[path] = "values"  # A row of an embedding is exact in any format.
        if func.__name__ == "__get__" or not any(map(_is_expanded, operands)):
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs or {}))
        return tree_map_only(Tensor, _zeros_like, func(*args, **kwargs))
