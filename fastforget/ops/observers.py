"""What watches a call: autograd, a compiler, a transform or a tensor subclass.

A call that nothing watches may skip torch's dispatcher, which costs more than a small kernel does.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

Function = TypeVar("Function", bound=type[torch.autograd.Function])

_PLAIN_TYPES = (Tensor, nn.Parameter)
# Looked up once: every call asks these, and a small kernel takes only a microsecond or two.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_under_functorch = torch._C._are_functorch_transforms_active
_under_jit_trace = torch._C._is_tracing


def _is_transformed() -> bool:
    return _under_functorch() or forward_ad._current_level >= 0 or _under_jit_trace()


def needs_plain_torch() -> bool:
    """True while exporting, so that the program runs without us, and under torch.func."""
    return torch.compiler.is_exporting() if is_compiling() else _is_transformed()


def observed(*tensors: Tensor | None) -> int:
    """How far into these tensors an observer of the call reaches.

    That is 0 if there is none, and n if there is only autograd, which records none past the first
    n. Anything else reaches past them all, as does a tensor that a kernel cannot simply read.
    """
    beyond = len(tensors) + 1
    if is_dynamo_compiling() or _dispatch_modes() or _is_transformed():
        return beyond
    place = reach = 0
    try:
        for tensor in tensors:
            place += 1
            if tensor is None:
                continue
            if type(tensor) not in _PLAIN_TYPES or tensor.is_neg() or not tensor.data_ptr():
                return beyond
            if tensor.requires_grad:
                reach = place
    except RuntimeError:  # autograd makes zero and batched gradients, which have no memory
        return beyond
    return reach if reach and is_grad_enabled() else 0


def with_direct_backward(function: Function) -> Function:
    """Spares each backward pass torch's own Python, which only looks for `backward`."""
    node: Any = function._backward_cls
    node.apply = function.backward
    return function
