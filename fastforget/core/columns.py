"""Tabular inputs, and a choice of their columns."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fastforget.core.batches import Batch


def read_indices(name: str, values: Any, limit: float, what: str) -> list[int]:
    """Distinct integers in [0, limit), sorted, from one or several."""
    values = values.tolist() if hasattr(values, "tolist") else values
    items = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
    try:
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        indices = sorted({operator.index(item) for item in items})
    except TypeError:
        raise TypeError(f"{name} must be integer positions, got {values!r:.80}") from None
    if not indices:
        raise ValueError(f"{name} is empty, so there is nothing to forget")
    if wrong := [index for index in indices if not 0 <= index < limit]:
        valid = f"run from 0 to {limit - 1}" if limit < float("inf") else "cannot be negative"
        raise ValueError(f"{name} holds {wrong[0]}, but {what} {valid}")
    return indices


def table_of(batch: Batch, name: str) -> Tensor:
    x = batch.inputs
    if not isinstance(x, Tensor) or x.dim() != 2 or not x.is_floating_point():
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be a floating-point table [examples, columns], got {found}")
    return x
