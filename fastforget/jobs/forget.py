"""Forgetting samples, classes and input columns, with all the data at hand."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fastforget.core.cohort import Alone, Member
from fastforget.core.columns import read_indices
from fastforget.core.models import logits_of, private_copy
from fastforget.core.shares import Target
from fastforget.core.sources import Data, Examples, examples, labels_of, stream
from fastforget.core.task import Task
from fastforget.jobs.unlearn import unlearn
from fastforget.result import Result


def checked(data: Data, name: str, classes: int | None = None) -> Examples:
    """Reads the data through once, so that a bad example is refused before any work is done."""
    data = examples(data, name)
    if not len(data):
        raise ValueError(f"{name} is empty")
    for batch in stream(data, name):
        if classes is not None:
            labels_of(batch, classes, name)
    return data


def check_unseen(holdout: Examples, trained_on: Iterable[Examples]) -> None:
    own = torch.cat([batch.digests() for batch in holdout.batches()])
    seen = torch.zeros(len(own), dtype=torch.bool)
    for batch in (batch for data in trained_on for batch in data.batches()):
        seen |= torch.isin(own, batch.digests())
    # Data with few distinct rows repeats by chance, but then it repeats within the holdout too.
    if (share := seen.float().mean()) > 0.3 and len(own.unique()) > 0.9 * len(own):
        raise ValueError(
            f"{share:.0%} of holdout is training data; it must be data the model never saw"
        )


@torch.no_grad()
def count_classes(model: nn.Module, data: Examples, name: str) -> int:
    if not len(data):
        raise ValueError(f"{name} is empty")
    return logits_of(
        private_copy(model, share_weights=True), next(data[:2].batches()).inputs
    ).shape[1]


@torch.inference_mode(False)
def forget(
    model: nn.Module,
    forget: Data,
    retain: Data,
    *,
    holdout: Data | None = None,
    method: Any = "auto",
) -> Result:
    """Make a copy of `model` behave as if it had trained on `retain` without `forget`.

    `holdout` is labelled data that the model never trained on. It shows what "never seen" looks
    like; the default method asks for it unless `forget` teaches something that `retain` does not.
    """
    forget = examples(forget, "forget")
    classes = count_classes(model, forget, "forget")
    member = Member(
        checked(retain, "retain", classes), name="retain", forget=checked(forget, "forget", classes)
    )
    holdout = None if holdout is None else checked(holdout, "holdout", classes)
    if holdout is not None:
        check_unseen(holdout, [forget, member.data])
    return unlearn(Task(model, Alone(member), Target(), holdout), method, "Forgetting samples")[0]


@torch.inference_mode(False)
def forget_class(
    model: nn.Module, data: Data, classes: int | Sequence[int], *, method: Any = "auto"
) -> Result:
    """Make a copy of `model` stop recognising `classes`. `data` is labelled and has all classes."""
    data = examples(data)
    count = count_classes(model, data, "data")
    target = Target(classes=read_indices("classes", classes, count, "the model's classes"))
    gone, kept = target.split(Member(checked(data, "data", count)))
    if not len(gone) or not len(kept):
        missing = "other than" if len(gone) else "of"
        raise ValueError(f"data has no example {missing} the classes {list(target.classes)}")
    member = Member(kept, forget=gone)  # split once, since that reads every label
    return unlearn(Task(model, Alone(member), target), method, "Forgetting classes")[0]


@torch.inference_mode(False)
def forget_feature(
    model: nn.Module, data: Data, columns: int | Sequence[int], *, method: Any = "auto"
) -> Result:
    """Make a copy of a tabular `model` ignore these input `columns`. Labels are optional."""
    target = Target(columns=read_indices("columns", columns, math.inf, "a column"))
    member = Member(checked(data, "data"))
    return unlearn(Task(model, Alone(member), target), method, "Forgetting columns")[0]
