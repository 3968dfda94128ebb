"""Removing a backdoor."""

from typing import Any

from torch import nn

from fastforget.baselines import RIVALS
from fastforget.core.cohort import Alone, Cohort, Member
from fastforget.core.models import private_copy
from fastforget.core.ranks import Group, Ranks, cohort_of
from fastforget.core.shares import Target
from fastforget.core.sources import Data
from fastforget.core.task import Task
from fastforget.evidence.report import Report
from fastforget.instant.auto import Restore
from fastforget.instant.paper import InstantForget
from fastforget.instant.repairs import Repair, repaired
from fastforget.instant.survey import Survey, SurveyRequest
from fastforget.instant.unknown import repair_unknown
from fastforget.jobs.frame import choose_method, run
from fastforget.jobs.unlearn import unlearn
from fastforget.result import Result
from fastforget.triggers import Trigger

METHODS: dict[str, type] = {"auto": Restore, "restore": Restore, "instantforget": InstantForget}


def remove_trigger(
    model: nn.Module,
    data: Data,
    trigger: Trigger | None = None,
    *,
    suspects: Data | None = None,
    method: Any = "auto",
    layer: str = "auto",
    group: Group = None,
) -> Result:
    """Make a copy of `model` ignore a backdoor trigger, from forward passes over clean `data`.

    `trigger` maps a batch of inputs to the same batch with the trigger. If it is not known, pass
    a few dozen `suspects` that seem to carry it, or neither. `layer` names the module whose
    output is edited. Labels are optional and serve only the report. With a process `group`, each
    rank passes its own shard of the data and all get the same result.
    """
    check_arguments(trigger, layer)
    if trigger is not None:
        if suspects is not None:
            raise ValueError("pass trigger or suspects, not both")
        return remove_known(model, cohort_of(Member(data, trigger), group), method, layer)
    if method != "auto" or group is not None:
        raise ValueError("without a trigger, method must be 'auto' and group must be None")
    odd = None if suspects is None else Member(suspects, name="suspects")
    return run(
        model, lambda m: _finish(m, *repair_unknown(m, Member(data), odd, layer)), strict=True
    )


def check_arguments(trigger: Trigger | None, layer: str) -> None:
    if trigger is not None and (not callable(trigger) or isinstance(trigger, type)):
        raise TypeError(
            f"trigger must map a batch to a batch, as Patch() does; got {trigger!r:.80}"
        )
    if not isinstance(layer, str) or not layer:
        raise TypeError(f"layer must be 'auto' or the name of a module, got {layer!r:.80}")


def remove_known(
    model: nn.Module, cohort: Cohort, method: Any, layer: str, federated: bool = False
) -> Result:
    settings, strict = choose_method(method, METHODS | RIVALS), method == "auto"
    if federated and strict and layer != "auto":
        settings = Restore(check=False)  # with nothing to choose, one exchange is enough
    if isinstance(settings, Restore | InstantForget):
        return run(model, lambda m: _finish(m, *settings(m, cohort, layer, strict)), strict=strict)
    if isinstance(cohort, Ranks):
        raise ValueError("with a process group, method must be a training-free one")
    if isinstance(cohort, Alone):
        cohort.member.everything()  # training reads the data more than once
    request, own = SurveyRequest(""), private_copy(model, share_weights=True)
    attacked = Survey(request, own, cohort.total(request, own)).flips.likeliest_target()
    return unlearn(Task(model, cohort, Target(attacked=attacked)), settings, "Trigger removal")[0]


def _finish(model: nn.Module, repairs: list[Repair], report: Report) -> tuple[nn.Module, Report]:
    report.facts["layers"] = [str(repair.site) for repair in repairs if repair.site.module]
    report.notes.append("An edit hides a backdoor; the layers before it still know the trigger.")
    return repaired(model, repairs), report
