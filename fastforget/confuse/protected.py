"""The default for clients, samples and classes: protected steps, stopped by evidence.

One round gathers what retained data uses. Then members with data to forget take protected steps,
and every member measures a few multiples of the update, of which the server keeps the best.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from fastforget.confuse.judging import Evidence, fill_report, judge
from fastforget.confuse.steps import lower_margins, retained_usage, unlearn_shared
from fastforget.core.cohort import Summary
from fastforget.core.fedavg import averaged_update
from fastforget.core.task import MemberFunction, Task
from fastforget.core.updates import Update, difference, moved
from fastforget.evidence.report import Report

_USAGE_EXAMPLES = 2000
_HARM_BUDGET, _CLASS_BUDGET = 1.5, 6.0  # points, overall and for one class
_ATTEMPTS = 4


@dataclass(frozen=True)
class Protected:
    """What "auto" runs. It has nothing to tune."""

    def __call__(self, task: Task, report: Report) -> nn.Module:
        search = _Search(task)
        shared = not task.target.classes and search.remove_shared(report)
        if task.target.classes:
            search.lower(lambda evidence: evidence.accuracy("forget"), enough=0.2)
        elif task.holdout is not None:
            search.lower(_leak, enough=6.0 if not shared else 100.0)
        elif not shared and task.past is None:
            raise ValueError(
                "forget teaches nothing that retain does not, so all that is left is whether the "
                "model has memorised it. To tell when that is undone, pass holdout: labelled "
                "examples that the model never trained on."
            )
        elif not shared:  # training without the data can fall short, but cannot overshoot
            search.train_on("forget", search.affordable)
        fill_report(report, task, search.first, search.now, atypical=shared)
        return search.model


def _leak(evidence: Evidence) -> float | None:
    leak = evidence.leak()
    return None if leak is None else abs(leak)


class _Search:
    first: Evidence  # of the original model
    now: Evidence

    def __init__(self, task: Task) -> None:
        self.task, self.model, self.judged = task, task.model, False
        most = max(64, -(-_USAGE_EXAMPLES // len(task.staying)))
        total = task.total(retained_usage, task.model, task.staying, most=most)
        if not total.get("examples"):
            raise ValueError("nothing is left to retain, or too little for any client to share")
        if task.target.classes and not total["forget"]:
            raise ValueError(f"data has no example of the classes {list(task.target.classes)}")
        self.means: Summary = {key: x / total["examples"] for key, x in total.items() if "/" in key}

    def _judge(self, update: Summary, scales: tuple[float, ...], split: str) -> list[Evidence]:
        found = judge(self.task, self.model, update, (0.0, *scales), split)
        self.now = found[0]
        self.first, self.judged = self.first if self.judged else found[0], True
        return found[1:]

    def _ask(
        self, function: MemberFunction, scales: tuple[float, ...], **settings: Any
    ) -> tuple[Update, tuple[float, ...]]:
        """The leaving members' mean update, and the multiples of it that are worth trying."""
        call = self.task.call(function, means=self.means, **settings)
        update, total = averaged_update(self.model, self.task.cohort, call, self.task.leaving)
        # Members that forget different things each need their whole update, not a share of it.
        senders = float(total.get("senders", 1))
        larger = (
            scale for scale in (0.5 * senders, 0.75 * senders, senders) if scale > 1.3 * max(scales)
        )
        return update, (*scales, *larger)

    def _harm(self, evidence: Evidence) -> tuple[float, float]:
        return evidence.harm_since(self.first, self.task.target.classes)

    def affordable(self, evidence: Evidence) -> bool:
        overall, worst = self._harm(evidence)
        return overall <= _HARM_BUDGET and worst <= _CLASS_BUDGET

    def train_on(self, split: str, helped: Callable[[Evidence], bool]) -> None:
        """A round without the forgotten data, kept if it helped."""
        model = self.task.trained(self.model, 1)
        (found,) = self._judge(difference(model, self.model), (1.0,), split)
        if helped(found):
            self.model, self.now = model, found

    def remove_shared(self, report: Report) -> bool:
        """Returns whether the forget set had taught anything of its own."""
        update, scales = self._ask(unlearn_shared, (0.6, 0.8, 1.0, 1.3))
        if not update:
            return False
        found = self._judge(update, scales, "watch")
        start = self.now.accuracy("forget") or 0.0
        gains = [start - (evidence.accuracy("forget") or 0.0) for evidence in found]
        most = max(gains)
        # Ordinary damage lowers both; the forget set's own knowledge goes far more cheaply.
        if most < 2 + 3 * self._harm(found[gains.index(most)])[0]:
            return False

        def cost(index: int) -> float:
            overall, worst = self._harm(found[index])
            # The last term stops at the knee: what resists beyond it is labelled rightly.
            return 100 * (1 - gains[index] / most) + 3 * overall + worst + 5 * scales[index]

        best = min(range(len(scales)), key=cost)
        self.model, self.now = moved(self.model, update, scales[best]), found[best]
        if not self.affordable(self.now) and self.task.past is not None:
            highest = start - 0.9 * gains[best]  # a round can bring the forgotten behaviour back
            self.train_on(
                "watch", lambda e: self.affordable(e) and (e.accuracy("forget") or 0) <= highest
            )
        report.notes.append(
            "The forgotten data had taught the model something that no other data does."
        )
        return True

    def lower(self, remainder: Callable[[Evidence], float | None], enough: float) -> None:
        """Lowers the forget set's margins until `remainder`, in points, is small enough."""
        task, rate, usual = (
            self.task,
            0.02,
            (0.5, 1.0) if self.task.target.classes else (0.7, 1.0, 1.2),
        )
        split = "watch" if task.target.classes else "forget"
        if not self.judged:
            self._judge({}, (), split)
        for attempt in range(_ATTEMPTS):
            left, leak = remainder(self.now), self.now.leak()
            if left is not None and left <= (enough if attempt or enough > 50 else enough / 3):
                return
            if not task.target.classes and leak is not None and leak < 0:
                return
            unseen = None if task.target.classes else self.now.summary["holdout/margins"]
            update, scales = self._ask(
                lower_margins, usual, unseen=unseen, gone=task.target.classes, rate=rate
            )
            options = dict(zip(scales, self._judge(update, scales, split), strict=True))
            costs = {
                # A client with very few examples to forget reports nothing on them.
                scale: 2 * self._harm(evidence)[0]
                + (10 * abs(1 - scale) if left is None else remainder(evidence) or 0)
                for scale, evidence in options.items()
                if self.affordable(evidence)
            }
            best = min(costs, key=costs.__getitem__, default=None)
            if best is None or best < 0.7:
                rate /= 3
            if best is not None and (
                left is None or costs[best] < left + 2 * self._harm(self.now)[0]
            ):
                self.model, self.now = moved(self.model, update, best), options[best]
                if left is None:
                    return
