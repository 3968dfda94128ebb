"""Figures and verdicts on forgotten samples and classes."""

import math
from collections.abc import Sequence

from torch import Tensor

from fastforget.core.cohort import Summary
from fastforget.evidence.backdoor import Tallies, class_name
from fastforget.evidence.histogram import Roc
from fastforget.evidence.measure import by_column, tallies
from fastforget.evidence.report import Report

LEAK_BUDGET = 5.0  # points of AUC either side of retraining's, or of chance
FORGET_BUDGET = 8.0  # points of forget accuracy either side of retraining's
REMAINDER_BUDGET = 2.0  # accuracy that a forgotten class may keep
ATTACKS = {"margins": "loss attack", "shokri": "shadow attack", "rmia": "RMIA"}


def add_samples(report: Report, summary: Summary, unseen: str, *, atypical: bool) -> None:
    """`unseen` names the split that no model trained on.

    Retraining does worse on `atypical` samples, such as poisoned ones, than on unseen data.
    """
    for split in ("forget", "retain"):
        for column, tally in tallies(summary, split).items():
            report.add(f"{split} accuracy", column, tally.accuracy())
    accuracy = report.figures.get("forget accuracy", {})
    if "retrained" in accuracy:
        now, wanted = accuracy["unlearned"], accuracy["retrained"].value
        if not now.low - FORGET_BUDGET <= wanted <= now.high + FORGET_BUDGET:
            report.failures.append(
                f"forget accuracy is {now.value:.1f}%, against {wanted:.1f}% after retraining"
            )

    for quantity, attack in ATTACKS.items():
        members, others = (
            by_column(summary, "forget", quantity),
            by_column(summary, unseen, quantity),
        )
        if not (members and others):
            continue
        for column, counts in members.items():
            roc = Roc(counts, others[column])
            report.add(f"{attack} AUC", column, roc.auc())
            report.add(f"{attack} TPR at 1% FPR", column, roc.tpr_at(0.01))
            report.curves.setdefault(f"{attack}: true against false positives", {})[column] = (
                roc.curve()
            )
            if (threshold := _threshold(summary, quantity, column)) is not None:
                report.add(f"{attack} accuracy", column, roc.accuracy_at(threshold))
        _judge_leak(report, attack, atypical)


def _threshold(summary: Summary, quantity: str, column: str) -> float | None:
    """Yeom calls an example a member if its loss is under the mean training loss."""
    if quantity == "shokri":
        return 0.0
    loss = summary.get(f"retain/{column}/loss")
    if quantity != "margins" or loss is None:
        return None
    return -math.log(math.expm1(max(float(loss) / tallies(summary, "retain")[column].total, 1e-30)))


def _judge_leak(report: Report, attack: str, atypical: bool) -> None:
    aucs = report.figures[f"{attack} AUC"]
    now, wanted = aucs["unlearned"], aucs["retrained"].value if "retrained" in aucs else 50.0
    if now.low > max(wanted, 50) + LEAK_BUDGET:
        report.failures.append(
            f"the {attack} still finds the forgotten samples (AUC {now.value:.0f})"
        )
    elif now.high < min(wanted, 50) - LEAK_BUDGET and not atypical:
        report.failures.append(
            f"overshot: the forgotten samples stand out by scoring too low "
            f"({attack} AUC {now.value:.0f})"
        )


def add_classes(
    report: Report, found: Tallies, classes: Tensor, names: Sequence[str] | None = None
) -> None:
    for column, tally in found.items():
        report.add("forgotten class accuracy", column, tally.accuracy(classes))
    for index in classes.tolist():
        left = found["unlearned"].accuracy(index)
        if left.low > REMAINDER_BUDGET:
            report.failures.append(
                f"class {class_name(index, names)} keeps {left.value:.1f}% accuracy"
            )
        elif math.isnan(left.value):
            report.unverified.append(f"there was no example of class {class_name(index, names)}")
