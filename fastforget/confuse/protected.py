"""The default for clients, samples and classes: protected steps, stopped by evidence.

One round gathers what retained data uses. Then members with data to forget take protected steps,
and every member measures a few multiples of the update, of which the server keeps the best.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastforget.confuse.judging import LEAST_TO_WATCH, Evidence, fill_report, judge
from fastforget.confuse.steps import lower_margins, retained_usage, unlearn_shared
from fastforget.core.cohort import Summary
from fastforget.core.fedavg import averaged_update
from fastforget.core.task import MemberFunction, Task
from fastforget.core.updates import Update, difference, moved
from fastforget.evidence.backdoor import CLASS_BUDGET, CLEAN_BUDGET
from fastforget.evidence.report import Report

_USAGE_EXAMPLES = 2000
_ATTEMPTS = 4
Remainder = Callable[[Evidence], float | None]  # None where there is too little data to report


@dataclass(frozen=True)
class Protected:
    """What "auto" runs. It has nothing to tune."""

    def __call__(self, task: Task, report: Report) -> nn.Module:
        search, shared = _Search(task), False
        if task.target.classes:
            search.lower("watch", lambda evidence: evidence.accuracy("forget"), enough=0.2)
        else:
            shared = _forget_examples(search, report)
        fill_report(report, task, search.first, search.now, atypical=shared)
        return search.model


def _forget_examples(search: "_Search", report: Report) -> bool:
    """Returns whether they had taught the model anything of their own."""
    if shared := search.remove_shared():
        report.notes.append(
            "The forgotten data had taught the model something that no other data does."
        )
        report.unverified.append(
            "if that was a backdoor, only an audit with its trigger can show what is left of it"
        )
    elif search.answers.get("novel"):
        report.unverified.append(
            "the data is unlike the retained, but what it taught did not give way"
        )
    if search.answers.get("too few"):
        report.notes.append(f"Under {LEAST_TO_WATCH} examples are too few to find a backdoor in.")

    if search.task.holdout is not None:
        search.lower("forget", _leak, enough=5.0)
    elif not shared and search.task.past is None:
        raise ValueError(
            "found nothing that only forget teaches, so all that is left is whether the "
            "model has memorised it. To tell when that is undone, pass holdout: labelled "
            "examples that the model never trained on."
        )
    elif not shared:  # training without the data can fall short, but cannot overshoot
        search.train_on(search.model, "forget", search.harmless)
    return shared


def _leak(evidence: Evidence) -> float | None:
    leak = evidence.leak()
    return None if leak is None else abs(leak)


class _Search:
    first: Evidence  # of the original model
    now: Evidence
    answers: Summary  # to the latest request for an update

    def __init__(self, task: Task) -> None:
        self.task, self.model = task, task.model
        self.split: str | None = None  # of the forget set, on which `now` was measured
        # A whole class stands out against rougher moments than a trigger or one example does.
        wanted = _USAGE_EXAMPLES // 2 if task.target.classes else _USAGE_EXAMPLES
        most = max(64, -(-wanted // len(task.staying)))
        total = task.total(retained_usage, task.model, task.staying, most=most)
        if not total.get("examples"):
            raise ValueError("nothing is left to retain, or too little for any client to share")
        self.means: Summary = {key: x / total["examples"] for key, x in total.items() if "/" in key}

    def _judge(self, update: Update, scales: tuple[float, ...], split: str) -> list[Evidence]:
        if split == self.split:
            return judge(self.task, self.model, update, scales, split)
        self.now, *found = judge(self.task, self.model, update, (0.0, *scales), split)
        if self.split is None:
            self.first = self.now
        self.split = split
        return found

    def _ask(
        self, function: MemberFunction, scales: tuple[float, ...], **settings: Any
    ) -> tuple[Update, tuple[float, ...]]:
        """The leaving members' mean update, and the multiples of it that are worth trying."""
        call = self.task.call(function, means=self.means, **settings)
        update, total = averaged_update(self.model, self.task.cohort, call, self.task.leaving)
        self.answers = total
        # Members that forget different things each need their whole update, not a share of it.
        senders = float(total.get("senders", 1))
        larger = (
            scale for scale in (0.5 * senders, 0.75 * senders, senders) if scale > 1.3 * max(scales)
        )
        return update, (*scales, *larger)

    def _harm(self, evidence: Evidence) -> tuple[float, float]:
        return evidence.harm_since(self.first, self.task.target.classes)

    def affordable(self, evidence: Evidence, share: float = 1.0) -> bool:
        """Whether the harm is within this share of what a verdict allows."""
        overall, worst = self._harm(evidence)
        return overall <= share * CLEAN_BUDGET and worst <= share * CLASS_BUDGET

    def harmless(self, evidence: Evidence) -> bool:
        return self.affordable(evidence, 0.5)

    def _spares(self, evidence: Evidence, classes: Tensor) -> bool:
        """These classes are at known risk, so sampling noise does not excuse a loss."""
        before, after = self.first.tally("retain"), evidence.tally("retain")
        if before is None or after is None or evidence.tally("forget") is None:
            return False
        return bool(after.losses_since(before)[classes].max() <= CLASS_BUDGET / 2)

    def train_on(self, start: nn.Module, split: str, helped: Callable[[Evidence], bool]) -> None:
        """A round without the forgotten data, kept if it helped."""
        model = self.task.trained(start, 1)
        (found,) = self._judge(difference(model, self.model), (1.0,), split)
        if helped(found):
            self.model, self.now = model, found

    def _shared_update(self) -> tuple[Update, dict[float, Evidence]]:
        """Members first move the examples that may be clean too. If that costs their class, as
        it does when many are, they are asked again to hold them."""
        at_risk = torch.tensor(False)
        for bold in (True, False):
            update, scales = self._ask(unlearn_shared, (0.6, 0.8, 1.0, 1.3), bold=bold)
            if not update:
                return {}, {}
            options = dict(zip(scales, self._judge(update, scales, "watch"), strict=True))
            at_risk = at_risk | (self.answers["doubted"] > 0)
            if not at_risk.any():
                return update, options
            safe = {scale: e for scale, e in options.items() if self._spares(e, at_risk)}
            if 0.8 in safe:
                break
        return update, safe or options

    def remove_shared(self) -> bool:
        """Returns whether the forget set had taught anything of its own."""
        update, options = self._shared_update()
        if not update:
            return False
        if (start := self.now.accuracy("forget")) is None:  # too few examples to report on
            evidence = options[1.0]
            if taken := self.harmless(evidence):
                self.model, self.now = moved(self.model, update), evidence
            return taken
        gains = {scale: start - (e.accuracy("forget") or 0.0) for scale, e in options.items()}
        strongest = max(gains, key=gains.__getitem__)
        # Ordinary damage lowers both; the forget set's own knowledge goes far more cheaply.
        if gains[strongest] < 2 + 3 * self._harm(options[strongest])[0]:
            return False

        def cost(scale: float) -> float:
            overall, worst = self._harm(options[scale])
            # Stop at the knee: the few examples that resist beyond it are labelled rightly.
            overshoot = 5 * scale + 15 * (scale > 1)
            return 100 * (1 - gains[scale] / gains[strongest]) + 3 * overall + worst + overshoot

        best = min(options, key=cost)
        self.model, self.now = moved(self.model, update, best), options[best]
        if not self.harmless(self.now) and self.task.past is not None:
            highest = start - 0.9 * gains[best]  # a round can bring the forgotten behaviour back
            self.train_on(
                self.model,
                "watch",
                lambda e: self.harmless(e) and (e.accuracy("forget") or 0) <= highest,
            )
        return True

    def lower(self, split: str, remainder: Remainder, enough: float) -> None:
        """Lowers the forget set's margins until `remainder`, in points, is small enough.

        A client with very few examples to forget reports nothing on them. Its update is then
        taken once, as far as retained data can afford.
        """
        if self.split is None:
            self._judge({}, (), split)
        rate = 0.02
        for attempt in range(_ATTEMPTS):
            left, start = remainder(self.now), self.model
            if left is not None and left <= (enough if attempt else enough / 3):
                return
            if (self.now.leak() or 0) < 0:
                return
            update, options = self._lowered(split, rate)
            if left is not None:
                self._take_best(update, options, split, remainder)
            elif usable := [scale for scale, found in options.items() if self.harmless(found)]:
                scale = min(usable, key=lambda scale: abs(1 - scale))
                self.model, self.now = moved(start, update, scale), options[scale]
                return
            if self.model is start:
                rate /= 3

    def _lowered(self, split: str, rate: float) -> tuple[Update, dict[float, Evidence]]:
        classes = self.task.target.classes
        unseen = None if classes else self.now.summary["holdout/margins"]
        usual = (1.0,) if classes else (0.7, 1.0, 1.2)
        update, scales = self._ask(lower_margins, usual, unseen=unseen, gone=classes, rate=rate)
        return update, dict(zip(scales, self._judge(update, scales, split), strict=True))

    def _take_best(
        self, update: Update, options: dict[float, Evidence], split: str, remainder: Remainder
    ) -> None:
        """Takes the best affordable multiple, or the boldest and a round that repairs its harm."""

        def cost(evidence: Evidence) -> float:
            return (remainder(evidence) or 0.0) + 2 * self._harm(evidence)[0]

        def better(evidence: Evidence) -> bool:
            return self.affordable(evidence) and cost(evidence) < cost(self.now)

        start = self.model
        if usable := [scale for scale, found in options.items() if better(found)]:
            best = min(usable, key=lambda scale: cost(options[scale]))
            self.model, self.now = moved(start, update, best), options[best]
        boldest = min(options, key=lambda scale: remainder(options[scale]) or 0.0)
        if self.task.past is not None and not self.affordable(options[boldest]):
            self.train_on(moved(start, update, boldest), split, better)
