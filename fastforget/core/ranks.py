"""Sums summaries over a torch.distributed group, so that every rank gets the same total."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastforget.core.cohort import Alone, Cohort, Member, Request, Summary

Group = Any  # a torch.distributed.ProcessGroup, or None for this process alone


def gather(value: Any, group: Group) -> list[Any]:
    if group is None:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def summed(make: Callable[[], Summary], group: Group) -> Summary:
    """If `make` fails on any rank it fails on all, where the others would wait for ever."""
    if group is None:
        return make()
    try:
        own = make()
    except Exception as error:
        gather(f"{type(error).__name__}: {error}", group)
        raise
    layouts = gather({key: (x.shape, x.dtype, x.is_cuda) for key, x in own.items()}, group)
    for rank, layout in enumerate(layouts):
        if isinstance(layout, str):
            raise ValueError(f"rank {rank} failed with {layout}")
    # A rank with little or no data lacks some entries, and sends zeros for those.
    entries = {key: entry for layout in layouts for key, entry in layout.items()}
    if any(layout[key][:2] != entries[key][:2] for layout in layouts for key in layout):
        raise ValueError("the ranks' summaries differ in shape; they must all use the same model")
    wire, total = "cuda" if dist.get_backend(group) == "nccl" else "cpu", {}
    for key, (shape, dtype, on_gpu) in entries.items():
        value = (
            own[key].to(wire).contiguous()
            if key in own
            else torch.zeros(shape, dtype=dtype, device=wire)
        )
        dist.all_reduce(value, group=group)
        total[key] = value.to("cuda" if on_gpu else "cpu")
    return total


class Ranks(Alone):
    def __init__(self, member: Member, group: Group) -> None:
        super().__init__(member)
        self.group = group

    def _exchange(
        self, request: Request, model: nn.Module, who: Sequence[int]
    ) -> Iterator[tuple[int, Summary]]:
        yield 0, summed(lambda: request.answer(model, self.member), self.group)


def cohort_of(member: Member, group: Group) -> Cohort:
    return Alone(member) if group is None else Ranks(member, group)
