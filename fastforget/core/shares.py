"""What is to be forgotten, and how that divides each member's data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastforget.core.batches import Batch, apply_trigger
from fastforget.core.cohort import Member, Summary
from fastforget.core.columns import table_of
from fastforget.core.models import anchor
from fastforget.core.sources import Examples
from fastforget.core.training import seeded


@dataclass(frozen=True)
class Target:
    clients: Sequence[int] = ()
    samples: Mapping[int, Sequence[int]] = field(default_factory=dict)
    classes: Sequence[int] = ()
    columns: Sequence[int] = ()
    attacked: int | None = None  # the class that the member's trigger leads to

    def split(self, member: Member) -> tuple[Examples, Examples]:
        """The member's examples to forget, and those to retain."""
        chosen = self.samples.get(member.index, ())
        retain = member.kept(also_dropping=chosen)
        if member.index in self.clients:
            return retain, retain[:0]
        if member.forget is not None:
            return member.forget, retain
        if self.classes:
            gone = torch.isin(_labels(retain, member.name), torch.tensor(self.classes))
            return retain[gone], retain[~gone]
        if self.columns:
            return retain.mapped(self._only_columns), retain.mapped(self._without_columns)
        if self.attacked is not None:
            return retain.mapped(lambda batch: self._poisoned(batch, member)), retain
        if chosen and max(chosen) >= len(member.everything()):
            raise ValueError(
                f"samples holds {max(chosen)}, "
                f"but {member.name} has {len(member.everything())} examples"
            )
        return member.everything()[torch.tensor(chosen, dtype=torch.int64)], retain

    def column_mask(self, batch: Batch) -> Tensor:
        x = table_of(batch, "data")
        if max(self.columns) >= x.shape[1]:
            raise ValueError(
                f"columns holds {max(self.columns)}, but they run from 0 to {x.shape[1] - 1}"
            )
        return torch.isin(torch.arange(x.shape[1]), torch.tensor(self.columns)).to(x.device)

    def _only_columns(self, batch: Batch) -> Batch:
        return Batch(table_of(batch, "data") * self.column_mask(batch), batch.labels)

    def _without_columns(self, batch: Batch) -> Batch:
        return Batch(table_of(batch, "data") * ~self.column_mask(batch), batch.labels)

    def _poisoned(self, batch: Batch, member: Member) -> Batch:
        assert member.trigger is not None and self.attacked is not None
        inputs = apply_trigger(member.trigger, batch, member.name).inputs
        return Batch(inputs, torch.full((len(batch),), self.attacked))


def _labels(data: Examples, name: str) -> Tensor:
    parts = [batch.labels for batch in data.batches()]
    if any(part is None for part in parts):
        raise ValueError(f"{name} needs labels: pass (inputs, labels), or batches that have them")
    return torch.cat(
        [torch.empty(0, dtype=torch.int64), *(x.cpu() for x in parts if x is not None)]
    )


def erased(data: Examples, erasure: nn.Module | None, like: Tensor) -> Examples:
    """The data as a model that has forgotten some columns must see it."""
    if erasure is None:
        return data
    erase = erasure.to(like.device)
    return data.mapped(lambda batch: Batch(erase(table_of(batch, "data").to(like)), batch.labels))


class Shares(NamedTuple):
    """What a member's function is given."""

    forget: Examples
    retain: Examples
    generator: torch.Generator
    member: Member

    def shareable(self, data: Examples, most: int | None = None) -> Examples:
        """A random part of the data, or none of it if a summary would reveal too much."""
        if len(data) < self.member.least_to_share:
            return data[:0]
        return (
            data
            if most is None
            else data.shuffled(self.generator)[: max(most, self.member.least_to_share)]
        )


MEMBER_FUNCTIONS: dict[str, Callable[..., Summary]] = {}
Function = TypeVar("Function", bound=Callable[..., Summary])


def on_member(function: Function) -> Function:
    """Marks `function(model, shares, **arguments)` as one that a server may ask members to run."""
    MEMBER_FUNCTIONS[function_name(function)] = function
    return function


def function_name(function: Callable[..., Summary]) -> str:
    return f"{function.__module__}:{function.__name__}"


@dataclass(frozen=True)
class Call:
    """A request to run a member function. `erasure` is applied to the inputs first."""

    function: str
    arguments: Mapping[str, Any]
    target: Target
    seed: int
    round: int
    erasure: nn.Module | None = None

    def answer(self, model: nn.Module, member: Member) -> Summary:
        forget, retain = (erased(x, self.erasure, anchor(model)) for x in self.target.split(member))
        with seeded(model, self.seed, self.round, member.index) as generator:
            shares = Shares(forget, retain, generator, member)
            return MEMBER_FUNCTIONS[self.function](model, shares, **self.arguments)
