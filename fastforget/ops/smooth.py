"""Gated randomised smoothing under a linear head, from three thin products.

With logits = head(h), coordinates = (h - center) @ U and directions = (W @ U).T, draw i of a row
with |coordinates[0]| >= threshold is

    logits + (gain * coordinates + noise * z_i) @ directions

and the draws are pooled by `rule`. Another row is a single draw: its logits, or the same
expression without noise if `edit_all`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastforget.ops import aggregate
from fastforget.ops.checks import check_choice, check_count, check_floats, check_shape
from fastforget.ops.edit import check_seed, is_gated
from fastforget.ops.native import native
from fastforget.ops.noise import normals
from fastforget.ops.operator import Operator, pull_back, working_dtype

MAX_SAMPLES = 2**20
_DRAWS_IN_BACKWARD = 8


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
    first_draw: int = 0,
) -> Tensor:
    dtype = working_dtype(logits)
    coordinates = coordinates.to(dtype)
    gated = is_gated(coordinates[:, :1].abs(), threshold)
    weights = gain * coordinates[None]
    if not edit_all:
        weights = torch.where(gated, weights, 0)
    if noise and seed is not None:
        draws = range(first_draw, first_draw + samples)
        z = normals(seed, draws, coordinates.shape[0], coordinates.shape[1], dtype)
        weights = weights + noise * gated * z
    return aggregate.reference(logits + weights @ directions.to(dtype), rule).to(logits.dtype)


def backward(grad: Tensor, arguments: Sequence[Any], needed: Sequence[bool]) -> list[Tensor | None]:
    """The reference's gradient, a few draws at a time, so that all of them never exist at once."""
    *start, noise, samples, rule = arguments
    if not noise or samples <= _DRAWS_IN_BACKWARD:
        return pull_back(reference, arguments, needed)[1](grad)
    pooled = smooth(*arguments)
    totals: list[Any] = [0 if n else None for n in needed]
    for first in range(0, samples, _DRAWS_IN_BACKWARD):
        count = min(_DRAWS_IN_BACKWARD, samples - first)
        body = partial(reference, first_draw=first)
        part, gradients = pull_back(body, (*start, noise, count, rule), needed)
        share = count / samples * (1 if rule == "logits" else (part - pooled).exp().nan_to_num(0.0))
        found = gradients(grad * share)
        totals = [None if t is None else t + g for t, g in zip(totals, found, strict=True)]
    return totals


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


smooth = Operator(
    "smooth(Tensor logits, Tensor coordinates, Tensor directions, Tensor? seed, float gain,"
    " float threshold, bool edit_all, float noise, int samples, str rule) -> Tensor",
    reference=reference,
    cpu=native.smooth_logits,
    allocate=torch.empty_like,
    check=check,
    backward=backward,
)
