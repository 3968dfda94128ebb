"""The one implementation behind forget, forget_class, forget_feature and a federation's forget."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from fastforget.baselines import RIVALS, Retrain
from fastforget.confuse.columns import (
    Impute,
    Leace,
    blanking,
    check_columns,
    erasing,
    fit_erasure,
    ignored_columns,
)
from fastforget.confuse.judging import fill_report, judge
from fastforget.confuse.paper import Confuse
from fastforget.confuse.protected import Protected
from fastforget.core.cohort import Alone
from fastforget.core.edited import edits_of, fitted_edits
from fastforget.core.models import logits_of, private_copy
from fastforget.core.task import Task
from fastforget.core.updates import difference, state_of
from fastforget.evidence.report import Report
from fastforget.instant.edit import Edit
from fastforget.jobs.frame import choose_method, name_of, run
from fastforget.result import Result

FOR_EXAMPLES: dict[str, type] = {
    "auto": Protected,
    "protected": Protected,
    "confuse": Confuse,
    **RIVALS,
}
FOR_COLUMNS: dict[str, type] = {
    "auto": Impute,
    "impute": Impute,
    "leace": Leace,
    "confuse": Confuse,
    **RIVALS,
}


def unlearn(task: Task, method: Any, title: str) -> tuple[Result, Edit | None]:
    """For columns, also returns the erasure that keeps them out of later training."""
    named = FOR_COLUMNS if task.target.columns else FOR_EXAMPLES
    settings, erasure = choose_method(method, named), None

    def work(original: nn.Module) -> tuple[nn.Module, Report]:
        nonlocal erasure
        report = Report(title, facts={"method": name_of(settings, named)})
        own = dataclasses.replace(task, model=original)
        if not task.target.columns:
            return _forget_examples(own, settings, report), report
        model, erasure = _forget_columns(own, settings, report)
        return model, report

    return run(task.model, work, strict=method == "auto"), erasure


def _forget_examples(task: Task, settings: Any, report: Report) -> nn.Module:
    original, task = task.model, _for_training(task)
    trained = settings(task, report)
    if not isinstance(settings, Protected):  # which judges itself as it goes
        _check(task, trained, report)
    return _in_form_of(original, trained)


def _forget_columns(task: Task, settings: Any, report: Report) -> tuple[nn.Module, Edit]:
    original, closed_form = task.model, isinstance(settings, Impute)
    erasure, chosen = fit_erasure(task, settings if closed_form else None, report)
    if closed_form:
        check_columns(task, report, {}, erasure)
        return erasing(original, erasure), erasure
    task = _for_training(task)
    trained = settings(task, report)
    # A model retrained on blank columns must see them blank from now on too.
    blank = blanking(chosen) if isinstance(settings, Retrain) else None
    check_columns(task, report, difference(trained, task.model), blank)
    model = _in_form_of(original, trained)
    return (model, erasure) if blank is None else (erasing(model, blank), blank)


def _for_training(task: Task) -> Task:
    erasure = task.erasure or _earlier_erasure(task)
    return dataclasses.replace(task, model=_trainable_copy(task.model), erasure=erasure)


def _check(task: Task, model: nn.Module, report: Report) -> None:
    before, after = judge(task, task.model, difference(model, task.model), (0.0, 1.0), "forget")
    fill_report(report, task, before, after, atypical=task.target.attacked is not None)
    if task.target.attacked is not None:
        report.unverified.clear()
        if "forget accuracy" in report.figures:
            shares = report.figures["triggered inputs given the target class"] = report.figures.pop(
                "forget accuracy"
            )
            retained = before.tally("retain")
            assert retained is not None
            if (
                shares["unlearned"].low
                > 10 + 100 * retained.examples[task.target.attacked] / retained.total
            ):
                report.failures.append(
                    f"{shares['unlearned'].value:.0f}% of triggered inputs still get the target"
                )


def _earlier_erasure(task: Task) -> Edit | None:
    """Training must see erased columns blank, or the first layer would learn to read them again."""
    if not isinstance(task.cohort, Alone) or edits_of(task.model):
        return None
    x = next(task.cohort.member.everything()[:16].batches()).inputs
    if (
        not isinstance(x, Tensor)
        or x.dim() != 2
        or not (ignored := ignored_columns(task.model, x.shape[1])).any()
    ):
        return None
    same = torch.equal(logits_of(task.model, x), logits_of(task.model, x * ~ignored.to(x.device)))
    return blanking(ignored) if same else None


def _trainable_copy(model: nn.Module) -> nn.Module:
    if fitted_edits(model):
        raise ValueError(
            "model has a trigger edit, which changing the weights would spoil. Forget from "
            "ff.remove_edits(model), and remove the trigger afterwards."
        )
    model = private_copy(model)
    # Small steps vanish in 16 bits.
    return model.float() if any(w.element_size() == 2 for w in model.parameters()) else model


def _in_form_of(original: nn.Module, trained: nn.Module) -> nn.Module:
    """The trained weights, with the original's dtypes and requires_grad flags."""
    model, values = private_copy(original), state_of(trained)
    for name, tensor in state_of(model).items():
        tensor.copy_(values[name])
    return model
