"""One operator, three bodies: a PyTorch reference, a CPU kernel and a GPU kernel."""

import contextlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fastforget.ops.checks import KERNEL_DTYPES

LIBRARY = torch.library.Library("fastforget", "DEF")
HAS_TRITON = importlib.util.find_spec("triton") is not None and not torch.version.hip

_PLAIN_TYPES = (Tensor, nn.Parameter)
_NOTHING = contextlib.nullcontext()


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = tensor.device.type
    active = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else _NOTHING


def has_kernel(tensor: Tensor) -> bool:
    return tensor.dtype in KERNEL_DTYPES and (tensor.is_cpu or (tensor.is_cuda and HAS_TRITON))


def needs_plain_torch() -> bool:
    """True while exporting, so that the program runs without us, and under torch.func."""
    return torch.compiler.is_exporting() if torch.compiler.is_compiling() else _is_transformed()


def _is_transformed() -> bool:
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def is_unobserved(*tensors: Tensor | None) -> bool:
    """True when nothing records, traces or intercepts a call on these tensors.

    The call may then skip torch's dispatcher, which costs more than a small kernel does.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or _is_transformed():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or (recording and tensor.requires_grad)
            or tensor.is_neg()
        ):
            return False
    return True


def pull_back(
    function: Callable[..., Tensor], arguments: Sequence[Any], needed: Sequence[bool]
) -> tuple[Tensor, Callable[[Tensor], list[Tensor | None]]]:
    """`function(*arguments)`, and a map from its gradient to those of the needed arguments."""

    def of_needed(*chosen: Tensor) -> Tensor:
        values = iter(chosen)
        return function(*(next(values) if n else a for a, n in zip(arguments, needed, strict=True)))

    chosen = [argument for argument, n in zip(arguments, needed, strict=True) if n]
    again = torch.is_grad_enabled()  # for a second derivative
    # A view of its own for each use, so that a tensor passed twice gets both gradients.
    with torch.enable_grad():
        chosen = [x.view_as(x) if again else x.detach().requires_grad_() for x in chosen]
        value = of_needed(*chosen)

    def gradients(grad: Tensor) -> list[Tensor | None]:
        found = iter(
            torch.autograd.grad(value, chosen, grad, create_graph=again, materialize_grads=True)
        )
        return [next(found) if n else None for n in needed]

    return value, gradients


class Operator:
    """Registers `torch.ops.fastforget.<name>` and routes each call to the cheapest valid body.

    The schema lists its tensors first. `allocate` makes the output from the first of them, and a
    kernel fills it: `kernel(out, *arguments)`. The GPU kernel is the function of the same name in
    `fastforget.ops.gpu`. Unless `backward` is given, gradients are those of the reference.
    """

    def __init__(
        self,
        schema: str,
        *,
        reference: Callable[..., Tensor],
        cpu: Callable[..., None],
        allocate: Callable[[Tensor], Tensor],
        check: Callable[..., None],
        backward: Callable[..., list[Tensor | None]] | None = None,
    ) -> None:
        self.name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.fastforget, self.name).default
        self.tensor_count = schema.partition("->")[0].count("Tensor")
        self.reference, self.cpu, self.allocate = reference, cpu, allocate

        def checked_output(*arguments: Any) -> Tensor:
            check(*arguments)
            return allocate(arguments[0])

        def run(*arguments: Any) -> Tensor:
            return self._fill(checked_output(*arguments), arguments)

        def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[: self.tensor_count])
            ctx.settings = inputs[self.tensor_count :]

        def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            arguments = (*ctx.saved_tensors, *ctx.settings)
            with without_autocast(grad):
                if backward:
                    return tuple(backward(grad, arguments, ctx.needs_input_grad))
                return tuple(pull_back(reference, arguments, ctx.needs_input_grad)[1](grad))

        LIBRARY.impl(self.name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, checked_output, lib=LIBRARY)
        torch.library.register_autograd(
            self.overload, differentiate, setup_context=save, lib=LIBRARY
        )

    def __call__(self, *arguments: Any, out: Tensor | None = None) -> Tensor:
        """Runs on checked arguments. `out` may be the first of them, but overlap no other."""
        first = arguments[0]
        if is_unobserved(out, *arguments[: self.tensor_count]):
            if out is None:
                return self._fill(self.allocate(first), arguments)
            torch.autograd.graph.increment_version(out)
            return self._fill(out, arguments)
        if needs_plain_torch() or not has_kernel(first):
            with without_autocast(first):
                result = self.reference(*arguments)
        else:
            result = self.overload(*arguments)
        return result if out is None else out.copy_(result)

    def _fill(self, out: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        if not has_kernel(arguments[0]):
            with without_autocast(out):
                out.copy_(self.reference(*arguments))
        elif out.is_cpu:
            self.cpu(out, *arguments)
        elif out.numel():
            from fastforget.ops import gpu  # imports Triton

            with torch.cuda.device(out.device):
                getattr(gpu, self.name)(out, *arguments)
        return out
