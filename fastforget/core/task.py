"""An unlearning request as the server sees it. Every gradient-based method starts from one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fastforget.core.cohort import Cohort, Summary
from fastforget.core.fedavg import History, averaged_update, train_locally
from fastforget.core.shares import Call, Target, function_name
from fastforget.core.sources import Examples
from fastforget.core.training import Sgd
from fastforget.core.updates import Update, moved

MemberFunction = Callable[..., Summary]


@dataclass(frozen=True)
class Past:
    """How a federation trained its model."""

    recipe: Sgd
    rounds: int
    history: History | None = None


@dataclass
class Task:
    model: nn.Module  # a private copy
    cohort: Cohort
    target: Target
    holdout: Examples | None = None  # labelled data that the model never saw
    past: Past | None = None  # None for central use
    erasure: nn.Module | None = None
    seed: int = 0
    exchanges: int = 0

    @property
    def staying(self) -> list[int]:
        return [index for index in self.cohort.ids if index not in self.target.clients]

    @property
    def leaving(self) -> list[int]:
        """The members that may hold something to forget."""
        return [*self.target.clients, *self.target.samples] or self.cohort.ids

    def call(self, function: MemberFunction, **arguments: Any) -> Call:
        self.exchanges += 1
        return Call(
            function_name(function),
            arguments,
            self.target,
            self.seed,
            -1 - self.exchanges,
            self.erasure,
        )

    def total(
        self,
        function: MemberFunction,
        model: nn.Module,
        who: Sequence[int] | None = None,
        **arguments: Any,
    ) -> Summary:
        return self.cohort.total(self.call(function, **arguments), model, who)

    def update(
        self,
        function: MemberFunction,
        model: nn.Module,
        who: Sequence[int] | None = None,
        **arguments: Any,
    ) -> Update:
        return averaged_update(model, self.cohort, self.call(function, **arguments), who)[0]

    def rounds(
        self,
        count: int,
        function: MemberFunction,
        model: nn.Module,
        who: Sequence[int] | None = None,
        **arguments: Any,
    ) -> nn.Module:
        for _ in range(count):
            model = moved(model, self.update(function, model, who, **arguments))
        return model

    def trained(self, model: nn.Module, rounds: int, recipe: Sgd | None = None) -> nn.Module:
        """FedAvg on the retained data. Centrally, a round is one run of the recipe."""
        recipe = recipe or (self.past.recipe if self.past else Sgd(lr=0.01, batch_size=128))
        return self.rounds(rounds, train_locally, model, self.staying, recipe=recipe)
