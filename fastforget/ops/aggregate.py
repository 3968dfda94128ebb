"""Pools K stacked predictions `[K, ..., classes]` into one (InstantForget, Proposition 2).

probs: log mean softmax(z)      lse: log mean exp(z)      logits: mean z
"""

import math

from torch import Tensor

from fastforget.ops.checks import check_choice, check_floats
from fastforget.ops.native import native
from fastforget.ops.operator import Operator, working_dtype

RULES = ("probs", "lse", "logits")


def reference(stacked: Tensor, rule: str) -> Tensor:
    draws = stacked.to(working_dtype(stacked))
    if rule == "logits":
        return draws.mean(0).to(stacked.dtype)
    if rule == "probs":
        draws = draws.log_softmax(-1)
    # A class that is masked in every draw would give logsumexp, and so every input, NaN gradients.
    masked = draws.isneginf().all(0)
    pooled = draws.masked_fill(masked, 0).logsumexp(0) - math.log(draws.shape[0])
    return pooled.masked_fill(masked, -math.inf).to(stacked.dtype)


def check(stacked: Tensor, rule: str) -> None:
    check_floats("the stacked logits", stacked)
    check_choice("aggregate", rule, RULES)
    if stacked.dim() < 2 or not stacked.shape[0] or not stacked.shape[-1]:
        raise ValueError(
            f"the stacked logits must have shape [draws, ..., classes], got {list(stacked.shape)}"
        )


aggregate = Operator(
    "aggregate(Tensor stacked, str rule) -> Tensor",
    reference=reference,
    cpu=native.aggregate,
    allocate=lambda stacked, _: stacked.new_empty(stacked.shape[1:]),
    check=check,
)
