"""A place in a model where features can be read or changed, and how they are laid out."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Site:
    module: str
    side: str  # "input" or "output"
    axis: int = -1  # of the channels: 1 or -1

    def __str__(self) -> str:
        return f"{self.module}:{self.side}"

    @property
    def key(self) -> str:
        return f"{self}:{self.axis}"

    @classmethod
    def from_key(cls, key: str) -> "Site":
        module, side, axis = key.rsplit(":", 2)
        return cls(module, side, int(axis))


def as_positions(features: Tensor, axis: int) -> Tensor:
    """`[examples, positions, channels]`; flat features have one position."""
    features = features.movedim(axis, -1)
    return features[:, None] if features.dim() == 2 else features.flatten(1, -2)


def _is_features(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() >= 2


def change_first(value: Any, change: Change) -> Any:
    """Applies `change` to the first feature tensor in a tensor, tuple, list or mapping."""
    if _is_features(value):
        return change(value)
    if not isinstance(value, Mapping | tuple | list):
        return value
    items: dict[Any, Any] = dict(value if isinstance(value, Mapping) else enumerate(value))
    key = next((key for key, item in items.items() if _is_features(item)), None)
    if key is None:
        return value
    items[key] = change(items[key])
    rebuild: Any = type(value)
    if isinstance(value, Mapping):
        return rebuild(**items)
    return rebuild(*items.values()) if hasattr(value, "_fields") else rebuild(items.values())


def change_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], change: Change
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    for index, value in enumerate(args):
        if _is_features(value):
            return (*args[:index], change(value), *args[index + 1 :]), kwargs
    return args, change_first(kwargs, change)


@contextlib.contextmanager
def tapped(model: nn.Module, taps: Mapping[Site, Change]) -> Iterator[None]:
    """Inside the block, the features at each site pass through its function."""

    def tap(site: Site, change: Change) -> Any:
        module = model.get_submodule(site.module)
        if site.side == "output":
            return module.register_forward_hook(lambda _, args, out: change_first(out, change))
        return module.register_forward_pre_hook(
            lambda _, args, kwargs: change_arguments(args, kwargs, change), with_kwargs=True
        )

    with contextlib.ExitStack() as stack:
        for site, change in taps.items():
            stack.enter_context(tap(site, change))
        yield


@contextlib.contextmanager
def recorded(model: nn.Module, site: Site) -> Iterator[list[Tensor]]:
    """Inside the block, each pass adds a copy of the site's features to the list."""
    seen: list[Tensor] = []

    def keep(features: Tensor) -> Tensor:
        seen.append(features.clone())
        return features

    with tapped(model, {site: keep}):
        yield seen
