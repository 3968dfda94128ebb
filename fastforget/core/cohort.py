"""Whoever holds the data. A job asks, each member answers with sums, and the sums add.

Central use is a cohort of one. A federation, Flower and torch.distributed only change how
requests and summaries travel, so no method knows which it is running on.
"""

import contextlib
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastforget.core.sources import Data, Examples, examples

Summary = dict[str, Tensor]

# A summary of fewer examples than this comes close to revealing them.
LEAST_EXAMPLES_TO_SHARE = 32


@dataclass
class Member:
    data: Data
    trigger: Callable[[Any], Any] | None = None
    name: str = "data"
    index: int = 0
    dropped: Sequence[int] = ()  # positions in `data` that were forgotten earlier
    least_to_share: int = 0
    forget: Examples | None = None  # for central use, where it comes apart from `data`
    # What one request may keep for the next. Only data that cannot be read twice relies on it.
    memory: dict[str, Any] = field(default_factory=dict)

    def everything(self) -> Examples:
        self.data = examples(self.data, self.name)
        return self.data

    def kept(self, *, also_dropping: Sequence[int] = ()) -> Examples:
        whole, dropped = self.everything(), [*self.dropped, *also_dropping]
        keep = torch.ones(len(whole), dtype=torch.bool)
        keep[torch.tensor(dropped, dtype=torch.int64)] = False
        return whole[keep]

    def shareable(self) -> Data:
        """The data that a summary of features may cover: none, if there is too little."""
        if not self.dropped and not self.least_to_share:
            return self.data
        kept = self.kept()
        return kept if len(kept) >= self.least_to_share else kept[:0]


class Request(Protocol):
    """A frozen dataclass of plain values and tensors. An empty answer declines."""

    def answer(self, model: nn.Module, member: Member) -> Summary: ...


class ClientError(ValueError):
    """A client's reply was refused, or never came. Nothing of it reached the model."""


class Cohort(ABC):
    """`ids` are the members that are still there; `rounds` and `bytes` count the traffic."""

    def __init__(self, ids: Iterable[int]) -> None:
        self.ids = list(ids)
        self.dropped: dict[int, list[int]] = {}
        self.rounds = self.bytes = 0
        self.trigger: Callable[[Any], Any] | None = None
        self.required: Sequence[int] = ()
        self.quorum = 1.0  # the share of those asked whose answers a round needs
        self.absences: list[str] = []

    @abstractmethod
    def _exchange(
        self, request: Request, model: nn.Module, who: Sequence[int]
    ) -> Iterator[tuple[int, Summary | str]]:
        """Each member's answer, or words for why there is none."""

    def answers(
        self, request: Request, model: nn.Module, who: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Summary]]:
        """One round. Answers arrive one at a time, so the server never holds them all."""
        who = self.ids if who is None else who
        self.rounds += 1
        sent, failed = size_of(request) + size_of(model), 0
        named = (*model.named_parameters(), *model.named_buffers())
        shapes = {f"update/{name}": tensor.shape for name, tensor in named}
        for index, summary in self._exchange(request, model, who):
            self.bytes += sent + size_of(summary)
            if problem := summary if isinstance(summary, str) else _problem(summary, shapes):
                failed += 1
                if index in self.required or len(who) - failed < self.quorum * len(who) - 1e-9:
                    raise ClientError(f"{self.name(index)} {problem}")
                self.absences.append(f"{self.name(index)} {problem}, and was left out of a round")
            elif not isinstance(summary, str):
                yield index, summary

    def total(
        self, request: Request, model: nn.Module, who: Sequence[int] | None = None
    ) -> Summary:
        return add_up(summary for _, summary in self.answers(request, model, who))

    def name(self, index: int) -> str:
        return f"client {index}"

    def size(self, index: int) -> float:
        """How many examples a member has, if that is known here."""
        return math.inf

    @contextlib.contextmanager
    def using(self, trigger: Callable[[Any], Any]) -> Iterator[None]:
        """Inside the block, members answer with this trigger."""
        self.trigger = trigger
        try:
            yield
        finally:
            self.trigger = None

    @contextlib.contextmanager
    def requiring(self, members: Sequence[int]) -> Iterator[None]:
        """Inside the block, no quorum can stand in for these members."""
        self.required = members
        try:
            yield
        finally:
            self.required = ()


def _problem(summary: Summary, shapes: dict[str, torch.Size]) -> str | None:
    """`shapes` holds those of the model's weights, and learns the others from earlier answers."""
    for key, value in summary.items():
        if not value.sum().isfinite() and not value.isfinite().all():
            return f"gave a NaN or infinite value for {key}"
        if value.shape != shapes.get(key, None if key.startswith("update/") else value.shape):
            return f"gave {key} the shape {list(value.shape)}, unlike the model or other clients"
    if section(summary, "update") and not summary.get("weight", 0) > 0:
        return "gave an update without a positive weight"
    shapes |= {key: value.shape for key, value in summary.items()}
    return None


class Alone(Cohort):
    def __init__(self, member: Member) -> None:
        super().__init__([0])
        self.member = member

    def _exchange(
        self, request: Request, model: nn.Module, who: Sequence[int]
    ) -> Iterator[tuple[int, Summary]]:
        return ((index, request.answer(model, self.member)) for index in who)

    def name(self, index: int) -> str:
        return self.member.name


def add_up(summaries: Iterable[Summary]) -> Summary:
    """Holds one summary beside the total, however many there are. It may reuse their tensors."""
    total: Summary = {}
    for summary in summaries:
        for key, value in summary.items():
            total[key] = total[key].add_(value) if key in total else value
    return total


def section(summary: Summary, prefix: str) -> Summary:
    """The entries named "prefix/...", without the prefix."""
    start = len(prefix) + 1
    return {key[start:]: value for key, value in summary.items() if key.startswith(prefix + "/")}


def prefixed(prefix: str, summary: Summary) -> Summary:
    return {f"{prefix}/{key}": value for key, value in summary.items()}


def size_of(value: Any) -> int:
    """The bytes of the tensors in a message."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, nn.Module):
        return size_of([*value.parameters(), *value.buffers()])
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(size_of, value)) if isinstance(value, list | tuple) else 0
