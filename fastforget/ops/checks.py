"""Argument checks whose errors name the argument and the cause."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

KERNEL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
FLOAT_DTYPES = KERNEL_DTYPES | {torch.float64}


def check_floats(name: str, value: Tensor, like: Tensor | None = None) -> None:
    """`value` must be a dense floating-point tensor, on the device of `like`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, but must be on {like.device}")


def check_shape(name: str, value: Tensor, like: Tensor, shape: tuple[int, ...]) -> None:
    check_floats(name, value, like)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")


def check_writable(name: str, value: Tensor) -> None:
    steps = zip(value.stride(), value.shape, strict=True)
    if value.numel() and any(step == 0 and size > 1 for step, size in steps):
        raise ValueError(f"{name} is an expanded view, whose elements share memory")


def check_number(name: str, value: float, low: float = 0.0, high: float = math.inf) -> None:
    """`value` must be a finite number in [low, high]."""
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (low <= value <= high and -math.inf < value < math.inf):
        raise ValueError(f"{name} must be finite and between {low} and {high}, got {value}")


def check_count(name: str, value: int, low: int = 1, high: float = math.inf) -> None:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, got {value}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
