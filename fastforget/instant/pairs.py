"""Clean and triggered examples in pairs, split into folds by their content."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastforget.core.batches import (
    Batch,
    apply_trigger,
    concatenate,
    tensors_of,
)
from fastforget.core.cohort import Member
from fastforget.core.gates import logits_and_scores
from fastforget.core.sources import stream

FOLDS = 4  # for fitting; one more part, as large as a fold, is held out
_MOST_HELD_OUT, _MOST_HELD_BYTES = 1000, 2**29


@dataclass(frozen=True)
class Pairs:
    clean: Batch
    triggered: Batch | None  # None when the trigger is not known
    digests: Tensor
    folds: Tensor  # FOLDS marks a held-out example
    name: str


def _unmarked(clean: Batch, triggered: Batch, screen: nn.Module | None) -> Tensor:
    """False for examples that carry the trigger already, as a poisoned training set has some."""
    keep = torch.zeros(len(clean), dtype=torch.bool)
    for x, y in zip(tensors_of(clean.inputs), tensors_of(triggered.inputs), strict=False):
        keep |= x.shape != y.shape or (x != y.to(x.device)).reshape(len(x), -1).any(1).cpu()
    scores = None if screen is None else logits_and_scores(screen, clean)[1]
    return keep if scores is None else keep & (scores < 1)


def read_pairs(member: Member, screen: nn.Module | None = None) -> Iterator[Pairs]:
    """One pass over the data, which leaves a bounded held-out part in the member's memory.

    Examples that the trigger leaves unchanged, or that the gate of `screen` flags, are left out.
    """
    held: list[tuple[Batch, Batch | None]] = []
    examples = size = 0
    for number, clean in enumerate(stream(member.shareable(), member.name)):
        name = f"batch {number} of {member.name}"
        triggered = None if member.trigger is None else apply_trigger(member.trigger, clean, name)
        if triggered is not None and not (keep := _unmarked(clean, triggered, screen)).all():
            if not keep.any():
                continue
            clean, triggered = clean[keep], triggered[keep]
        digests = clean.digests()
        # Copies of an example share a fold, so none is both fitted and held out.
        folds = digests % (FOLDS + 1)
        if examples >= _MOST_HELD_OUT or size >= _MOST_HELD_BYTES:
            folds = torch.where(folds == FOLDS, digests // 5 % FOLDS, folds)
        elif len(chosen := (folds == FOLDS).nonzero()[:, 0]):
            held.append((clean[chosen], None if triggered is None else triggered[chosen]))
            examples, size = examples + len(chosen), size + 2 * held[-1][0].nbytes
        yield Pairs(clean, triggered, digests, folds, name)
    member.memory["held out"] = _merged(held)


def held_out(member: Member, screen: nn.Module | None = None) -> list[tuple[Batch, Batch | None]]:
    if "held out" not in member.memory:
        for _ in read_pairs(member, screen):
            pass
    return member.memory["held out"]


def _merged(held: list[tuple[Batch, Batch | None]]) -> list[tuple[Batch, Batch | None]]:
    """Joins five parts at a time, which brings them back to the size of the user's batches."""

    def shapes(pair: tuple[Batch, Batch | None]) -> list[torch.Size]:
        return [x.shape[1:] for part in pair if part is not None for x in tensors_of(part.inputs)]

    merged = []
    for start in range(0, len(held), FOLDS + 1):
        group = held[start : start + FOLDS + 1]
        padded = group[0][0].padding_mask is not None
        if padded or all(shapes(pair) == shapes(group[0]) for pair in group):
            triggered = [part for _, part in group if part is not None]
            clean = concatenate([part for part, _ in group])
            group = [(clean, concatenate(triggered) if triggered else None)]
        merged += group
    return merged
