"""Members measure a few multiples of an update, so that the server can choose one in one round."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fastforget.core.cohort import Summary, add_up, prefixed, section
from fastforget.core.shares import Shares, on_member
from fastforget.core.sources import Examples
from fastforget.core.task import Task
from fastforget.core.updates import Update, moved
from fastforget.evidence import backdoor, membership
from fastforget.evidence.histogram import Roc
from fastforget.evidence.measure import measure, tallies
from fastforget.evidence.report import Report
from fastforget.evidence.tally import Tally

_RETAINED, _FORGOTTEN, _UNSEEN = 2000, 1000, 2000  # examples measured, over all members
LEAST_TO_WATCH = 12


def watched(forget: Examples) -> tuple[Examples, Examples]:
    """The forget set in two parts: one to take steps on, and one to watch their effect on."""
    order = forget.shuffled(torch.Generator().manual_seed(0))
    count = min(len(order) // 4, 400) if len(order) >= LEAST_TO_WATCH else 0
    return order[count:], order[:count]


def _measured(
    model: nn.Module, update: Update, scales: Sequence[float], parts: dict[str, Examples]
) -> Summary:
    """Entries are named "split/scale/quantity". One moved model is held at a time."""
    found: Summary = {}
    for scale in scales:
        column = {str(float(scale)): moved(model, update, scale) if scale else model}
        for split, part in parts.items():
            found |= measure(column, part.batches(), split, with_margins=split != "retain")
    return found


@on_member
def measure_scales(
    model: nn.Module, shares: Shares, update: Update, scales: Sequence[float], most: dict[str, int]
) -> Summary:
    parts = {"retain": shares.retain, "forget": shares.forget, "watch": watched(shares.forget)[1]}
    if len(parts["watch"]) < max(1, shares.member.least_to_share):
        parts["watch"] = shares.forget
    # The same examples in every round, so that rounds can be compared.
    shares = shares._replace(generator=torch.Generator().manual_seed(0))
    parts = {split: shares.shareable(parts[split], count) for split, count in most.items()}
    return _measured(model, update, scales, parts)


@dataclass(frozen=True)
class Evidence:
    """Measurements of one model. Entries are named "split/quantity"."""

    summary: Summary

    def tally(self, split: str) -> Tally | None:
        counts = self.summary.get(f"{split}/tally")
        return None if counts is None else Tally(counts)

    def accuracy(self, split: str) -> float | None:
        tally = self.tally(split)
        return None if tally is None else tally.accuracy().value

    def leak(self) -> float | None:
        """Points by which the loss attack's AUC is above chance."""
        members, others = self.summary.get("forget/margins"), self.summary.get("holdout/margins")
        return None if members is None or others is None else Roc(members, others).auc().value - 50

    def harm_since(self, before: "Evidence", gone: Sequence[int]) -> tuple[float, float]:
        """Points lost on the other classes, and by the worst-hit one beyond sampling noise."""
        overall = worst = 0.0
        for split in ("retain", "holdout"):
            if (now := self.tally(split)) and (old := before.tally(split)):
                spared = ~torch.isin(
                    torch.arange(len(now.examples)), torch.tensor(gone, dtype=torch.int64)
                )
                overall = max(overall, old.accuracy(spared).value - now.accuracy(spared).value)
                worst = max(worst, float(now.certain_losses_since(old)[spared].max()))
        return overall, worst


def judge(
    task: Task, model: nn.Module, update: Update, scales: Sequence[float], split: str
) -> list[Evidence]:
    """The evidence for each scale. `split` is "forget", or "watch" for the part not stepped on."""
    most = {
        "retain": -(-_RETAINED // len(task.staying)),
        split: -(-_FORGOTTEN // len(task.leaving)),
    }
    found = task.total(measure_scales, model, update=update, scales=list(scales), most=most)
    found = {key.replace("watch/", "forget/"): value for key, value in found.items()}
    if task.holdout is not None:
        unseen = task.holdout.shuffled(torch.Generator().manual_seed(0))[:_UNSEEN]
        found |= _measured(model, update, scales, {"holdout": unseen})
    splits = ("retain", "forget", "holdout")
    return [
        Evidence(
            add_up(prefixed(name, section(found, f"{name}/{float(scale)}")) for name in splits)
        )
        for scale in scales
    ]


def fill_report(
    report: Report, task: Task, before: Evidence, after: Evidence, *, atypical: bool
) -> None:
    """`atypical` says that the forgotten data taught something that retained data does not."""
    summary = {
        key.replace("/", f"/{column}/"): value
        for column, evidence in (("original", before), ("unlearned", after))
        for key, value in evidence.summary.items()
    }
    gone = torch.tensor(task.target.classes, dtype=torch.int64)
    clean = tallies(summary, "holdout") or tallies(summary, "retain")
    if clean:
        spared = ~torch.isin(torch.arange(len(clean["unlearned"].examples)), gone)
        backdoor.add_accuracy(report, clean, spared=spared)
        if task.holdout is None:
            report.notes.append("Without holdout, clean accuracy is measured on retained data.")
    else:
        report.unverified.append("no client retains enough data to report on it")
    if not tallies(summary, "forget"):
        report.unverified.append("the forgotten data is too little to report on")
    elif len(gone):
        membership.add_classes(report, tallies(summary, "forget"), gone)
    else:
        membership.add_samples(report, summary, "holdout", atypical=atypical)
        if task.holdout is None:
            report.unverified.append("whether single samples can still be recognised needs holdout")
