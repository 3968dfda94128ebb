"""InstantForget's two stages as one call, built from the edit, smooth and aggregate operators."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fastforget.ops import one_pass
from fastforget.ops.aggregate import RULES
from fastforget.ops.aggregate import aggregate as pool
from fastforget.ops.checks import (
    KERNEL_DTYPES,
    check_choice,
    check_count,
    check_floats,
    check_number,
    check_shape,
    check_writable,
)
from fastforget.ops.edit import check_basis, edit, is_gated
from fastforget.ops.linear_head import Constants, Head, as_linear, through_linear
from fastforget.ops.noise import draw_seed
from fastforget.ops.observers import needs_plain_torch, observed
from fastforget.ops.operator import working_dtype
from fastforget.ops.smooth import MAX_SAMPLES, Plan


class Steering(NamedTuple):
    """The last arguments of the edit operator."""

    seed: Tensor | None
    gain: float
    threshold: float
    edit_all: bool
    noise: float


def project_smooth(
    h: Tensor,
    U: Tensor,
    head: Head | None = None,
    *,
    alpha: float = 1.0,
    tau: float = 0.0,
    sigma: float = 1.0,
    samples: int = 16,
    aggregate: str = "probs",
    center: Tensor | None = None,
    project: str = "gated",
    generator: torch.Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Project features `h [..., d]` off an orthonormal basis `U [d, k]`, and smooth what is left.

    A row is gated when `|(h - center) @ U[:, 0]| >= tau`. It gets `samples` draws of
    `N(0, sigma²)` noise along `U`, then `P = I - alpha U Uᵀ` about `center`. Other rows are
    unchanged, or projected without noise if `project="all"`.

    Without a `head`, returns the mean feature: by default `h - h @ U @ U.T`. With one, returns
    `[..., classes]`, the draws pooled by `aggregate`: "probs" (log of the mean softmax), "lse"
    (log of the mean exponential) or "logits" (mean). The result has the dtype of `h`, and goes
    into `out` if given, which may be `h` itself.
    """
    linear = None if head is None else as_linear(head)
    if out is not None and isinstance(h, Tensor):
        trainable = (h, U, center, linear.weight if out is h and linear else None)
        # `out` may share its memory, and autograd needs h as it was.
        h = h.clone() if observed(*trainable) else h
    settings = (alpha, tau, sigma, samples, aggregate, project, head is None, linear is not None)
    plan = result = None
    try:
        if not is_dynamo_compiling():
            plan = _cached_plan(*settings)
            if h.is_cpu and h.dtype in KERNEL_DTYPES:
                if head is None and out is None:
                    result = one_pass.without_head(h, U, center, plan, generator)
                elif linear is not None:
                    result = one_pass.under_head(h, U, center, linear, plan, generator)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError, BufferError):
        pass  # The way below serves the case, or its checks say what is wrong.
    if result is not None:
        return result if out is None else _copy_into(out, result)

    check_basis("U", U, h)
    if center is not None:
        check_shape("center", center, h, h.shape[-1:])
    plan = plan or _plan(*settings)
    seed = draw_seed(generator, h.device) if plan.noise else None
    steering = Steering(seed, plan.gain, plan.threshold, plan.edit_all, plan.noise)
    if head is None:
        if out is None or _can_write(out, h, U, center):
            return edit(h, U, U, center, None, None, *steering, out=out)
        result = edit(h, U, U, center, None, None, *steering)
    elif linear is not None:
        result = through_linear(h, linear, Constants(U, center, seed, plan))
    else:
        result = _through_callable(h, U, center, head, steering, plan.samples, aggregate)
    return result if out is None else _copy_into(out, result)


def _plan(
    alpha: float,
    tau: float,
    sigma: float,
    samples: int,
    aggregate: str,
    project: str,
    headless: bool,
    linear: bool,
) -> Plan:
    check_number("alpha", alpha, high=1.0)
    check_number("tau", tau)
    check_number("sigma", sigma)
    check_count("samples", samples, high=MAX_SAMPLES)
    check_choice("aggregate", aggregate, RULES)
    check_choice("project", project, ("gated", "all"))
    # P shrinks noise along U by 1 - alpha, and a plain mean of the draws is one narrower draw.
    noise = (1.0 - alpha) * sigma
    if not noise or headless or (linear and aggregate == "logits"):
        noise, samples = noise / math.sqrt(samples), 1
    return Plan(-alpha, tau, project == "all", noise, samples, aggregate)


_cached_plan = functools.lru_cache(typed=True)(_plan)


def _check_out(out: Tensor, like: Tensor) -> None:
    check_shape("out", out, like, like.shape)
    if out.dtype != like.dtype:
        raise TypeError(f"out must be {like.dtype}, got {out.dtype}")
    check_writable("out", out)


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    _check_out(out, result)
    return out.copy_(result)


def _can_write(out: Tensor, h: Tensor, *operands: Tensor | None) -> bool:
    """False if a kernel that writes `out` could overwrite input that it has yet to read."""
    _check_out(out, h)
    if observed(out, h, *operands):
        return False
    others = operands if out is h else (h, *operands)
    return not any(x is not None and _may_overlap(out, x) for x in others)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    first, second = sorted((a.untyped_storage(), b.untyped_storage()), key=lambda s: s.data_ptr())
    return second.data_ptr() < first.data_ptr() + first.nbytes()


def _through_callable(
    h: Tensor,
    U: Tensor,
    center: Tensor | None,
    head: Head,
    steering: Steering,
    samples: int,
    rule: str,
) -> Tensor:
    def draws(rows: Tensor, count: int, steering: Steering) -> Tensor:
        return edit(rows.expand(count, -1, -1), U, U, center, None, None, *steering).flatten(0, 1)

    def logits(features: Tensor) -> Tensor:
        found = head(features)
        check_floats("the head's output", found, h)
        if found.dim() != 2 or found.shape[0] != features.shape[0] or not found.shape[1]:
            raise ValueError(
                f"head must map {list(features.shape)} to [rows, classes], got {list(found.shape)}"
            )
        return found

    rows = h.reshape(-1, h.shape[-1])
    tracing = is_compiling() or needs_plain_torch()
    if samples == 1 or not steering.threshold or tracing:
        stacked = logits(draws(rows, samples, steering))
        pooled = pool(stacked.unflatten(0, (samples, rows.shape[0])), rule)
    else:
        # Only gated rows are repeated. That shape depends on the data, so a trace cannot have it.
        x = rows.to(working_dtype(h)) - (0 if center is None else center)
        gated = is_gated((x * U[:, 0]).sum(-1).abs(), steering.threshold)
        calm, noisy = rows[~gated], rows[gated]
        if steering.edit_all:
            calm = draws(calm, 1, steering._replace(noise=0.0))
        found = logits(torch.cat([calm, draws(noisy, samples, steering._replace(threshold=0.0))]))
        pooled = found.new_empty(len(rows), found.shape[1])
        pooled[~gated] = pool(found[None, : len(calm)], rule)
        pooled[gated] = pool(found[len(calm) :].unflatten(0, (samples, len(noisy))), rule)
    return pooled.to(h.dtype).reshape(*h.shape[:-1], pooled.shape[-1])
