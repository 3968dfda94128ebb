"""Calibration data on which a fit would look fine and be wrong."""

from collections.abc import Iterator
from typing import NoReturn

from torch import Tensor

from fastforget.instant.restore import explained
from fastforget.instant.survey import Survey

LEAST_EXAMPLES = 50


NO_BACKDOOR = "no backdoor found with this trigger"


class NoBackdoorFound(ValueError):
    pass


def refuse(problem: str) -> NoReturn:
    raise (NoBackdoorFound if problem.startswith(NO_BACKDOOR) else ValueError)(problem)


def doubts_about_data(distinct: int, classes: Tensor) -> Iterator[str]:
    """`classes` counts the examples of each class, labelled or else predicted."""
    if distinct < LEAST_EXAMPLES:
        yield (
            f"data has {distinct} distinct examples; at least {LEAST_EXAMPLES} are needed, "
            "and 200 or more are better"
        )
    share = float(classes.max() / classes.sum())
    others = int(classes.sum() - classes.max())
    if share > 0.5 + 0.9 / len(classes) and (len(classes) > 2 or others < LEAST_EXAMPLES):
        yield (
            f"{share:.0%} of data is one class ({int(classes.argmax())}), so harm to the others "
            "would go unseen; use examples from all classes"
        )


def doubts(survey: Survey) -> Iterator[str]:
    classes, flips = survey.summary["classes"], survey.flips
    yield from doubts_about_data(int(survey.summary["distinct"]), classes)

    target = flips.likeliest_target()
    changed, to_target = 100 - flips.accuracy().value, flips.mistaken_for(target).value
    # A backdoor sends inputs to one class, or, if it maps each class to another, changes most.
    focused = to_target >= 30 and flips.counts[2, target] >= 0.6 * flips.counts[2].sum()
    if not focused and changed < 70:
        yield (
            f"{NO_BACKDOOR}: it changes {changed:.0f}% of predictions, "
            f"and sends at most {to_target:.0f}% of the other classes to any one"
        )
    elif classes[target] == 0 and classes.sum() >= 5 * len(classes):
        yield f"data has no example of the target class {target}, so harm to it would go unseen"

    fit = -1.0
    for layer in survey.layers:
        if (fit := max(fit, explained(layer.pooled))) >= 0.1:
            return
    yield (
        f"the triggered examples say nothing about the clean ones (cross-validated R² {fit:.2f}): "
        "the trigger must return the same examples in the same order"
    )
