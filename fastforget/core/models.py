"""Copying and calling a user's model, whatever its signature and result."""

import copy
import functools
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastforget.core.batches import Inputs, map_inputs


def unwrap(model: nn.Module, name: str = "model") -> nn.Module:
    """The model inside any DataParallel and torch.compile wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def private_copy(model: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """A copy in evaluation mode, on which hooks and edits leave the caller's model alone."""
    model = unwrap(model)
    memo: dict[int, Any] = {}
    if share_weights:
        memo = {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}
    for module in model.modules():
        for value in vars(module).values():
            if type(value) in (OrderedDict, dict, set) and not value:
                memo[id(value)] = type(value)()  # a dozen unused hook tables are most of the work
            elif isinstance(value, Tensor) and not value.is_leaf:
                # Pruning and weight_norm cache computed weights, which deepcopy refuses.
                memo[id(value)] = value.detach().clone()
    twin = copy.deepcopy(model, memo).eval()
    for module in twin.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # its layers would pass ragged features to each other
    return twin


def anchor(model: nn.Module) -> Tensor:
    """A tensor with the device and dtype that the model's inputs need."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((x for x in tensors if x.is_floating_point()), torch.empty(0))


@functools.cache
def _keywords(kind: type[nn.Module]) -> tuple[frozenset[str], bool]:
    """The names that `forward` takes, and whether it takes any others."""
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    named = frozenset(p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def call(model: nn.Module, inputs: Inputs) -> Any:
    like = anchor(model)
    inputs = map_inputs(
        lambda x: x.to(like.device, like.dtype if x.is_floating_point() else None), inputs
    )
    if not isinstance(inputs, dict):
        return model(inputs) if isinstance(inputs, Tensor) else model(*inputs)
    kind: Any = getattr(model, "wrapped_type", type(model))
    named, takes_others = _keywords(kind)
    if named & inputs.keys() or (takes_others and not named):
        return model(**{key: x for key, x in inputs.items() if takes_others or key in named})
    return model(*inputs.values()) if len(inputs) == 1 else model(inputs)


def raw_logits(output: Any) -> Tensor:
    found = getattr(output, "logits", output)
    if isinstance(found, Mapping):
        found = found.get("logits", tuple(found.values()))
    if isinstance(found, tuple | list):
        found = next((x for x in found if isinstance(x, Tensor) and x.dim()), None)
    if not isinstance(found, Tensor) or not found.is_floating_point():
        raise TypeError(f"found no logits in the model's output, a {type(output).__name__}")
    return found


def read_logits(output: Any) -> Tensor:
    """`[examples, classes]` in float32 or better. A single logit z becomes (0, z)."""
    logits = raw_logits(output)
    if any(size != 1 for size in logits.shape[2:]):
        raise ValueError(f"the model must return [examples, classes], got {list(logits.shape)}")
    logits = logits.reshape(-1, logits.shape[1] if logits.dim() > 1 else 1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


class _Sigmoids(torch.overrides.TorchFunctionMode):
    """Keeps what the last sigmoid returned."""

    last = torch.empty(0)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit"):
            self.last = result
        return result


def logits_of(model: nn.Module, inputs: Inputs) -> Tensor:
    """Also for a model that ends in a softmax or a sigmoid, which is undone."""
    output = call(model, inputs)
    logits, raw = read_logits(output), raw_logits(output)
    if not len(logits) or not 0 <= logits.min() <= logits.max() <= 1:
        return logits
    if raw.numel() == logits.numel():
        is_softmax = (logits.sum(1) - 1).abs().max() <= 4 * torch.finfo(raw.dtype).eps
        return logits.clamp(min=1e-37).log() if is_softmax else logits
    with torch.no_grad(), _Sigmoids() as seen:  # logits can lie in [0, 1] by chance
        again = raw_logits(call(model, inputs))
    is_sigmoid = seen.last.numel() and seen.last.data_ptr() == again.data_ptr()
    return read_logits(logits[:, 1].logit(1e-7)) if is_sigmoid else logits
