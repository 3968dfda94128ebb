"""The default for a known trigger: fit a few repairs in one pass, and keep the best."""

from dataclasses import dataclass, replace

from torch import nn

from fastforget.core.cohort import Cohort
from fastforget.evidence.report import Report
from fastforget.instant.doubts import doubts, refuse
from fastforget.instant.repairs import Repair, can_fold
from fastforget.instant.restore import (
    CLEARLY_APART,
    fit_gate,
    gated_restore,
    midway_gate,
    plain_restore,
)
from fastforget.instant.survey import Layer, Survey, SurveyRequest
from fastforget.instant.trial import KINDS, Trial, TrialRequest

_AS_GOOD = 0.5  # points of agreement that plain weights may give up


@dataclass(frozen=True)
class Restore:
    """Regression from triggered features back to clean ones; "auto" is `Restore()`.

    `gated=True` insists on a gate, which `ff.detect` can read. `gated=False` insists on plain
    weights, which any tool can save. With `check=False` the held-out pass, which costs a federation
    an exchange, is skipped if the gate separates clean and triggered inputs clearly.
    """

    gated: bool | None = None
    check: bool = True

    def __call__(
        self, model: nn.Module, cohort: Cohort, layer: str, strict: bool
    ) -> tuple[list[Repair], Report]:
        request = SurveyRequest(layer)
        survey = Survey(request, model, cohort.total(request, model))
        problems = list(doubts(survey))
        if problems and strict:
            refuse(problems[0])
        repairs, report = self._best(survey, cohort)
        if not report.passed and not problems:
            repairs, report = self._without_poisoned(survey, cohort) or (repairs, report)
        report.failures += problems
        report.facts["method"] = "restore"
        return repairs, report

    def _best(self, survey: Survey, cohort: Cohort) -> tuple[list[Repair], Report]:
        candidates = self._candidates(survey.model, survey.layers)
        if not self.check and fit_gate(survey.layers[-1].pooled).separation >= CLEARLY_APART:
            return candidates[0], Report(
                "Trigger removal", unverified=["no held-out examples were checked"]
            )
        summary = cohort.total(TrialRequest(candidates, survey.request.screen), survey.model)
        trial = Trial(summary, survey.flips.likeliest_target())
        best = _choose(candidates, trial)
        return candidates[best], trial.report(best)

    def _without_poisoned(
        self, survey: Survey, cohort: Cohort
    ) -> tuple[list[Repair], Report] | None:
        """A second try, for "clean" data of which a part carries the trigger."""
        last = survey.layers[-1]
        if last.padded:
            return None
        request = replace(survey.request, screen=[Repair(last.site, midway_gate(last))])
        if not (summary := cohort.total(request, survey.model)):  # the data could be read only once
            return None
        again = Survey(request, survey.model, summary)
        # If the two kinds still overlap, the examples set aside were just the hard clean ones.
        if any(doubts(again)) or fit_gate(again.layers[-1].pooled).separation < CLEARLY_APART:
            return None
        repairs, report = self._best(again, cohort)
        aside = survey.flips.total - again.flips.total
        report.notes.append(
            f"{aside} examples of data seem to carry the trigger, and were set aside."
        )
        return (repairs, report) if report.passed else None

    def _candidates(self, model: nn.Module, layers: list[Layer]) -> list[list[Repair]]:
        *early, last = layers
        if not last.rows:
            raise ValueError(
                f"the trigger changes the shape of layer {last.site}; name a later one"
            )
        candidates = []
        if self.gated is not False:
            # Early features still hold what the trigger hides, and the last edit catches the rest.
            final = _gated(last) or Repair(last.site, plain_restore(last))
            stacks = ([first, final] for first in map(_early, early) if first is not None)
            candidates += [[final], *stacks]
        if not self.gated:
            plain = plain_restore(last, most_rank=last.pooled[0].width)
            if can_fold(model, last.site, plain):
                candidates.append([Repair(last.site, plain, fold=True)])
            elif self.gated is False:
                raise ValueError(
                    f"an edit at {last.site} cannot become plain weights: that needs an nn.Linear "
                    "or a convolution with a bias and a weight of its own"
                )
        return candidates


def _gated(layer: Layer, least_separation: float = -float("inf")) -> Repair | None:
    if layer.padded:  # at inference the layer does not know which positions are padding
        return None
    gate = fit_gate(layer.pooled)
    return (
        Repair(layer.site, gated_restore(layer, gate))
        if gate.separation > least_separation
        else None
    )


def _early(layer: Layer) -> Repair | None:
    if not layer.rows:
        return None
    return Repair(layer.site, plain_restore(layer)) if layer.padded else _gated(layer, 2.0)


def _choose(candidates: list[list[Repair]], trial: Trial) -> int:
    passing = [i for i in range(len(candidates)) if trial.report(i).passed]
    best = min(passing or range(len(candidates)), key=trial.distance)
    for index in passing:
        gaps = (trial.disagreement(index, kind) - trial.disagreement(best, kind) for kind in KINDS)
        close = (
            max(gaps) <= _AS_GOOD and trial.distance(index) <= trial.distance(best) + 4 * _AS_GOOD
        )
        if close and all(repair.fold for repair in candidates[index]):
            return index
    return best
