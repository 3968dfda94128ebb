"""Gated randomised smoothing under a linear head, from three thin products.

With logits = head(h), coordinates = (h - center) @ U and directions = (W @ U).T, draw i of a row
with |coordinates[0]| >= threshold is

    logits + (gain * coordinates + noise * z_i) @ directions

and the draws are pooled by `rule`. Another row is a single draw: its logits, or the same
expression without noise if `edit_all`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastforget.ops import aggregate
from fastforget.ops.checks import check_choice, check_count, check_floats, check_shape
from fastforget.ops.edit import check_seed, is_gated
from fastforget.ops.native import native
from fastforget.ops.noise import normals
from fastforget.ops.operator import Operator, pull_back, working_dtype

MAX_SAMPLES = 2**20


class Plan(NamedTuple):
    """The last arguments of the operator."""

    gain: float
    threshold: float
    edit_all: bool
    noise: float
    samples: int
    rule: str


def reference(
    logits: Tensor,
    coordinates: Tensor,
    directions: Tensor,
    seed: Tensor | None,
    gain: float,
    threshold: float,
    edit_all: bool,
    noise: float,
    samples: int,
    rule: str,
) -> Tensor:
    dtype = working_dtype(logits)
    coordinates = coordinates.to(dtype)
    gated = is_gated(coordinates[:, :1].abs(), threshold)
    weights = gain * coordinates[None]
    if not edit_all:
        weights = torch.where(gated, weights, 0)
    if noise and seed is not None:
        z = normals(seed, range(samples), coordinates.shape[0], coordinates.shape[1], dtype)
        weights = weights + noise * z * gated
    return aggregate.reference(logits + weights @ directions.to(dtype), rule).to(logits.dtype)


def check(logits: Tensor, coordinates: Tensor, directions: Tensor, *rest: Any) -> None:
    seed, _, _, _, noise, samples, rule = rest
    check_floats("logits", logits)
    check_floats("coordinates", coordinates, logits)
    if logits.dim() != 2 or coordinates.dim() != 2 or logits.shape[0] != coordinates.shape[0]:
        raise ValueError("logits and coordinates must be matrices with equally many rows")
    check_shape("directions", directions, logits, (coordinates.shape[1], logits.shape[1]))
    check_seed(seed, noise, logits)
    check_count("samples", samples, high=MAX_SAMPLES)
    check_choice("aggregate", rule, aggregate.RULES)


def backward_reference(grad: Tensor, pooled: Tensor, *rest: Any) -> Tensor:
    """The gradient of the logits, and below it that of the directions, if the last flag is set.

    `pooled` is the forward pass's result, unrounded. With it the kernels make each draw only once.
    """
    *arguments, of_directions = rest
    arguments[:3] = [x.to(working_dtype(grad)) for x in arguments[:3]]
    needed = [True, False, of_directions] + [False] * (len(arguments) - 3)
    with torch.no_grad():
        found = pull_back(reference, arguments, needed)[1](grad.to(working_dtype(grad)))
    return torch.cat([x for x in found if x is not None])


def _allocate_gradients(grad: Tensor, *rest: Any) -> Tensor:
    rows, rank = rest[2].shape
    return grad.new_empty(
        rows + (rank if rest[-1] else 0), grad.shape[1], dtype=working_dtype(grad)
    )


def _check_backward(grad: Tensor, pooled: Tensor, logits: Tensor, *rest: Any) -> None:
    check(logits, *rest[:-1])
    check_shape("grad", grad, logits, logits.shape)
    check_shape("pooled", pooled, logits, logits.shape)


def backward(grad: Tensor, arguments: Sequence[Any], needed: Sequence[bool]) -> list[Tensor | None]:
    _, coordinates, directions, _, gain, threshold, edit_all, *_ = arguments
    found: list[Tensor | None] = [None] * len(arguments)
    if not (rows := grad.shape[0]):
        found[:3] = map(torch.zeros_like, arguments[:3])
        return found
    pooled = smooth(arguments[0].to(working_dtype(grad)), *arguments[1:])
    both = smooth_backward(grad, pooled, *arguments, needed[2])
    found[0], found[2] = (both[:rows], both[rows:]) if needed[2] else (both, None)
    if needed[1]:
        found[1] = moved = F.linear(both[:rows], directions.to(both.dtype)).mul_(gain)
        if threshold > 0 and not edit_all:
            moved.masked_fill_(~is_gated(coordinates[:, :1].abs(), threshold), 0)
    return found


_ARGUMENTS = (
    "Tensor logits, Tensor coordinates, Tensor directions, Tensor? seed, float gain,"
    " float threshold, bool edit_all, float noise, int samples, str rule"
)
smooth = Operator(
    f"smooth({_ARGUMENTS}) -> Tensor",
    reference=reference,
    cpu=native.smooth_logits,
    check=check,
    backward=backward,
    ranked=1,
)
smooth_backward = Operator(
    f"smooth_backward(Tensor grad, Tensor pooled, {_ARGUMENTS}, bool of_directions) -> Tensor",
    reference=backward_reference,
    cpu=native.smooth_backward,
    allocate=_allocate_gradients,
    check=_check_backward,
    ranked=3,
)
