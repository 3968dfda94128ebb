"""One operator, three bodies: a PyTorch reference, a CPU kernel and a GPU kernel."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fastforget.ops.checks import KERNEL_DTYPES
from fastforget.ops.observers import needs_plain_torch, observed

LIBRARY = torch.library.Library("fastforget", "DEF")
HAS_TRITON = importlib.util.find_spec("triton") is not None and not torch.version.hip
MAX_GPU_RANK = 64  # the weights of a tile of rows must fit in registers

_NOTHING = contextlib.nullcontext()


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = tensor.device.type
    active = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else _NOTHING


def has_kernel(tensor: Tensor, basis: Tensor | None = None) -> bool:
    """`basis` has a column for each direction of an edit."""
    return tensor.dtype in KERNEL_DTYPES and (
        tensor.is_cpu
        or (tensor.is_cuda and HAS_TRITON and (basis is None or basis.shape[1] <= MAX_GPU_RANK))
    )


@functools.cache
def gpu_kernels() -> Any:
    return importlib.import_module("fastforget.ops.gpu")  # which imports Triton


def pull_back(
    function: Callable[..., Tensor], arguments: Sequence[Any], needed: Sequence[bool]
) -> tuple[Tensor, Callable[[Tensor], list[Tensor | None]]]:
    """`function(*arguments)`, and a map from its gradient to those of the needed arguments."""

    def of_needed(*chosen: Tensor) -> Tensor:
        values = iter(chosen)
        return function(*(next(values) if n else a for a, n in zip(arguments, needed, strict=True)))

    chosen = [argument for argument, n in zip(arguments, needed, strict=True) if n]
    again = is_grad_enabled()  # for a second derivative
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

    The schema lists its tensors first. `allocate(*arguments)` makes the output, and a kernel fills
    it: `kernel(out, *arguments)`. The GPU kernel is the function of the same name in
    `fastforget.ops.gpu`. Gradients are those of the reference, unless `backward` gives first ones.
    `ranked` is the place of the argument that has a column for each direction, if one has.
    """

    def __init__(
        self,
        schema: str,
        *,
        reference: Callable[..., Tensor],
        cpu: Callable[..., None],
        allocate: Callable[..., Tensor] = lambda first, *_: torch.empty_like(first),
        check: Callable[..., None],
        backward: Callable[..., list[Tensor | None]] | None = None,
        ranked: int | None = None,
    ) -> None:
        self.name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.fastforget, self.name).default
        self.tensor_count = schema.partition("->")[0].count("Tensor")
        self.reference, self.cpu, self.allocate = reference, cpu, allocate
        self.ranked = ranked

        def checked_output(*arguments: Any) -> Tensor:
            check(*arguments)
            return allocate(*arguments)

        def run(*arguments: Any) -> Tensor:
            return self.fill(checked_output(*arguments), *arguments)

        def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[: self.tensor_count])
            ctx.settings = inputs[self.tensor_count :]

        def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            arguments = (*ctx.saved_tensors, *ctx.settings)
            with without_autocast(grad):
                if backward and not is_grad_enabled():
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
        if not observed(out, *arguments[: self.tensor_count]):
            if out is None:
                return self.fill(self.allocate(*arguments), *arguments)
            torch.autograd.graph.increment_version(out)
            return self.fill(out, *arguments)
        if needs_plain_torch() or not self._has_kernel(arguments):
            with without_autocast(first):
                result = self.reference(*arguments)
        else:
            result = self.overload(*arguments)
        return result if out is None else out.copy_(result)

    def fill(self, out: Tensor, *arguments: Any) -> Tensor:
        """Runs a body, unseen by autograd."""
        if self._has_kernel(arguments):
            return self.launch(out, *arguments)
        with without_autocast(out):
            return out.copy_(self.reference(*arguments))

    def launch(self, out: Tensor, *arguments: Any) -> Tensor:
        """Runs a kernel, on arguments that have one."""
        if out.is_cpu:
            self.cpu(out, *arguments)
        elif out.numel():
            getattr(gpu_kernels(), self.name)(out, *arguments)
        return out

    def _has_kernel(self, arguments: tuple[Any, ...]) -> bool:
        return has_kernel(arguments[0], None if self.ranked is None else arguments[self.ranked])
