"""What every job does before and after its method runs."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fastforget.core.edited import edits_of, seal
from fastforget.core.models import private_copy
from fastforget.core.weights import digests
from fastforget.evidence.report import Report
from fastforget.result import Result, UnlearningFailed

Work = Callable[[nn.Module], tuple[nn.Module, Report]]


def choose_method(method: Any, named: Mapping[str, type]) -> Any:
    """The settings object for a name, or the caller's own if it suits this job."""
    if isinstance(method, str) and method in named:
        return named[method]()
    if isinstance(method, tuple(named.values())):
        return method
    error = ValueError if isinstance(method, str) else TypeError
    raise error(
        f"method must be one of {', '.join(map(repr, named))} "
        f"or the settings of one; got {method!r}"
    )


def name_of(settings: Any, named: Mapping[str, type]) -> str:
    names = {kind: name for name, kind in named.items()}
    return names.get(type(settings), type(settings).__name__)


def kind_of(model: nn.Module) -> str:
    return "hides the behaviour at inference" if edits_of(model) else "changes the weights"


def run(model: nn.Module, work: Work, *, strict: bool) -> Result:
    """Runs `work` on a private copy. If `strict`, a failed verdict raises."""
    start = time.perf_counter()
    with torch.inference_mode(False), torch.no_grad():
        model = private_copy(model)
        base = digests(model)
        model, report = work(model)
        model.zero_grad()
        result = Result(seal(model.eval()), report, base)
    report.facts.setdefault("kind", kind_of(model))
    report.facts["seconds"] = time.perf_counter() - start
    if strict and not report.passed:
        raise UnlearningFailed(result)
    return result
