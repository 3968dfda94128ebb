"""Steps that avoid what the retained data uses.

For each linear or convolution layer, retained data gives G, the second moment of its inputs, and
S, that of the gradients at its outputs. A change D of the layer's weights then moves retained
predictions by about trace(Dᵀ S D G), so the step S⁻¹ g G⁻¹ does the most for the least harm.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.confuse.blocks import damped, damped_inverse, level, second_moment, split, times
from fastforget.core.cohort import Summary, add_up
from fastforget.core.models import logits_of
from fastforget.core.sources import Examples
from fastforget.core.training import trainable

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_TEMPERATURE = 2.0  # a confident model would otherwise seem to have nothing to protect
_POSITIONS = 8  # read from each example's feature map or token sequence
_EXCESS = 3.0  # sampling noise alone makes one set seem to use a direction up to this much more


def protected_layers(model: nn.Module) -> dict[str, Layer]:
    trainable(model)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Layer)
        and isinstance(layer.weight, nn.Parameter)
        and layer.weight.requires_grad
        and getattr(layer, "groups", 1) == 1
    }
    if not layers:
        raise ValueError("model has no trainable nn.Linear or convolution layer to change")
    return layers


def _patches(layer: Layer, x: Tensor) -> Tensor:
    """A view `[examples, *positions, channels, *kernel]` of what each output position reads."""
    if isinstance(layer, nn.Linear):
        return x
    x = F.pad(x, layer._reversed_padding_repeated_twice)
    axes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(axes):
        x = x.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + len(layer.kernel_size))


def _sampled(layer: Layer, x: Tensor, grad: Tensor) -> Iterator[Tensor]:
    """Input and gradient rows at a few positions, each sum scaled to one row an example."""
    grad = grad if isinstance(layer, nn.Linear) else grad.movedim(1, -1)
    shape = grad.shape[:-1]
    positions = shape[1:].numel()
    each = min(positions, _POSITIONS)
    flat = (
        torch.randint(shape.numel(), (shape[0] * each,))
        if each < positions
        else torch.arange(shape.numel())
    )
    # torch.unravel_index would do, but its first call takes half a second to import sympy.
    flat = flat.to(x.device)
    index = tuple(flat // shape[axis + 1 :].numel() % size for axis, size in enumerate(shape))
    yield _patches(layer, x)[index].flatten(1) / each**0.5
    yield grad.flatten(0, -2) if positions <= 64 else grad[index] * (positions / each) ** 0.5


@torch.enable_grad()
def usage(model: nn.Module, data: Examples) -> Summary:
    """Sums of G and S over the data. They need no labels: those are drawn from the model."""
    calls: list[tuple[str, Tensor, Tensor]] = []
    layers = protected_layers(model)

    def watch(name: str) -> Any:
        def record(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if args and output.requires_grad:
                calls.append((name, args[0].detach().clone(), output))
            return output.clone()  # the model may go on to change it in place

        return layers[name].register_forward_hook(record)

    hooks = [watch(name) for name in layers]
    total: Summary = {}
    try:
        for batch in data.batches(128):
            logits = logits_of(model, batch.inputs)
            p = (logits.detach() / _TEMPERATURE).softmax(1)
            noise = p.sqrt() * torch.randn_like(p)
            probe = noise - p * noise.sum(1, keepdim=True)  # its covariance is the softmax's Fisher
            outputs = [call[2] for call in calls]
            grads = torch.autograd.grad((logits * probe).sum(), outputs, allow_unused=True)
            for (name, x, _), grad in zip(calls, grads, strict=True):
                if grad is not None:
                    G, S = map(second_moment, _sampled(layers[name], x, grad))
                    total = add_up([total, {f"{name}/G": G, f"{name}/S": S}])
            calls.clear()
    finally:
        for hook in hooks:
            hook.remove()
    return total


def mean_usage(model: nn.Module, data: Examples) -> Summary:
    return {key: x / len(data) for key, x in usage(model, data).items()}


@torch.no_grad()
def filtering(weight: Tensor, G: Tensor, S: Tensor, own: Tensor, budget: float) -> Tensor | None:
    """The change of a layer's weight that filters out of its inputs what only other data has.

    `own` is that data's G. A direction that it uses r times as much as retained data is divided by
    r: the Wiener estimate of the input without the excess. The largest r go first, until retained
    predictions have moved by `budget`. Returns None if no direction stands out.
    """
    G, S, own = (moment.to(weight.device) for moment in (G, S, own))
    unit, rows = level(G), weight.flatten(1).float()
    root = torch.linalg.cholesky(damped(G, unit, 0.01))
    half = torch.linalg.solve_triangular(root, damped(own, unit, 0.01), upper=False)
    ratios, axes = torch.linalg.eigh(torch.linalg.solve_triangular(root, half.mT, upper=False))
    if ratios.max() <= _EXCESS:
        return None
    cuts = 1 - 1 / ratios.where(ratios > _EXCESS, 1)
    reads = torch.linalg.solve_triangular(root.mT, axes, upper=True)
    writes = split(rows, *G.shape[:2]) @ root @ axes * cuts[:, None]

    outputs = writes.mT.flatten(0, 1)
    harms = (times(outputs, S) * outputs).sum(1) * (reads * (G @ reads)).sum(1).flatten()
    order = ratios.flatten().argsort(descending=True)
    harms = harms[order].clamp(min=1e-30)
    room = budget**2 - (harms.cumsum(0) - harms)
    taken = (room / harms).clamp(0, 1).sqrt()[order.argsort()].view_as(cuts)
    change = (writes * taken[:, None] @ reads.mT).transpose(0, 1).flatten(1)
    return -change[:, : rows.shape[1]].reshape(weight.shape)


class _Solver:
    """S⁻¹ g G⁻¹ for one weight, on the columns that are in use.

    On a small feature map most of a kernel sees only padding. G and g are zero there, and so is
    the step.
    """

    def __init__(self, weight: Tensor, G: Tensor, S: Tensor, damping: tuple[float, float]) -> None:
        self.G, S, self.damping = G.to(weight.device), S.to(weight.device), damping[0]
        self.outputs = damped_inverse(S, level(S), damping[1])
        # Steps are laid out like the weight, channels last or not, or adding them is far slower.
        self.axis = -1 if weight.stride(1) == 1 else 1
        self.shape = weight.movedim(1, self.axis).shape
        used = self.G.diagonal(dim1=1, dim2=2).any(0)
        self._use(used if used.any() else ~used)

    def _use(self, used: Tensor) -> None:
        """`used` marks the same columns in every block."""
        index = used.nonzero()[:, 0]
        G = self.G.index_select(1, index).index_select(2, index)
        self.inputs = damped_inverse(G, level(self.G), self.damping)
        places = torch.arange(self.shape[1:].numel(), device=used.device).view(1, *self.shape[1:])
        places = places.movedim(self.axis, 1).flatten()
        self.columns = places[used.repeat(len(self.G))[: len(places)]]

    def solve(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The step's columns, and their product with the gradient."""
        whole = grad.movedim(1, self.axis).flatten(1)
        if len(self.columns) < whole.shape[1]:
            reached = whole.amax(0).maximum(-whole.amin(0))
            if reached.index_fill_(0, self.columns, 0).any():  # by data unlike the retained
                self._use(self.G.new_ones(self.G.shape[1], dtype=torch.bool))
        rows = whole.gather(1, self.columns.expand(len(whole), -1))
        step = times(times(rows.float(), self.inputs).T, self.outputs).T
        return step, (step * rows).sum()

    def as_weight(self, step: Tensor) -> Tensor:
        whole = step.new_zeros(self.shape)
        whole.flatten(1).scatter_(1, self.columns.expand_as(step), step)
        return whole.movedim(self.axis, 1)


class Protection:
    def __init__(self, model: nn.Module, means: Summary, damping: tuple[float, float]) -> None:
        """`means` is the result of `usage`, divided by the number of examples."""
        layers = {
            name: layer for name, layer in protected_layers(model).items() if f"{name}/G" in means
        }
        layers = dict({id(item[1].weight): item for item in layers.items()}.values())  # tied: once
        self.layers, self.weights = layers, [layer.weight for layer in layers.values()]
        self.moments = {name: (means[f"{name}/G"], means[f"{name}/S"]) for name in layers}
        self.solvers = [
            _Solver(weight, *moments, damping)
            for weight, moments in zip(self.weights, self.moments.values(), strict=True)
        ]

    def direction(self, loss: Tensor) -> tuple[list[Tensor], float]:
        """The protected gradient, scaled to move retained predictions one unit, and its slope."""
        grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        parts, squares = zip(*map(_Solver.solve, self.solvers, grads), strict=True)
        slope = abs(float(sum(squares))) ** 0.5
        steps = [step.div_(max(slope, 1e-15)) for step in parts]
        return list(map(_Solver.as_weight, self.solvers, steps)), slope

    def novelty(self, steps: list[Tensor], own: Summary) -> float:
        """How many times more these steps move the layers for other data than for retained.

        `own` is that data's `mean_usage`. Data like the retained gives about 1, on any model.
        """
        moves = torch.zeros(2)
        for step, (name, (G, S)) in zip(steps, self.moments.items(), strict=True):
            rows = step.flatten(1).float()
            both = [
                (times(rows, moment.to(rows)) * rows).sum()
                for moment in (own.get(f"{name}/G", G), G)
            ]
            moves += torch.stack(both).cpu() * level(S).cpu()
        return float(moves[0] / moves[1].clamp(min=1e-30)) ** 0.5

    @torch.no_grad()
    def descend(self, direction: list[Tensor], distance: float) -> None:
        for weight, step in zip(self.weights, direction, strict=True):
            weight.sub_(step, alpha=distance)
