"""Clients that live in this process."""

from collections.abc import Iterator, Sequence

from torch import nn

from fastforget.core.cohort import LEAST_EXAMPLES_TO_SHARE, Cohort, Member, Request, Summary
from fastforget.core.sources import Data, examples


class LocalClients(Cohort):
    def __init__(self, clients: Sequence[Data]) -> None:
        if not isinstance(clients, list | tuple) or not clients:
            raise TypeError("clients must be a list with one data source for each client")
        super().__init__(range(len(clients)))
        self.data = [examples(data, self.name(index)) for index, data in enumerate(clients)]
        for index, data in enumerate(self.data):
            if not len(data):
                raise ValueError(f"{self.name(index)} has no data")

    def size(self, index: int) -> float:
        return len(self.data[index])

    def _exchange(
        self, request: Request, model: nn.Module, who: Sequence[int]
    ) -> Iterator[tuple[int, Summary]]:
        for index in who:
            dropped = self.dropped.get(index, ())
            member = Member(
                self.data[index],
                self.trigger,
                self.name(index),
                index,
                dropped,
                LEAST_EXAMPLES_TO_SHARE,
            )
            yield index, request.answer(model, member)
