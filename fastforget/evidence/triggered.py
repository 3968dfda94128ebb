"""A trigger, its fainter, stronger and shifted forms, and the gates' errors, on test data."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from fastforget.core.batches import Batch, apply_trigger
from fastforget.core.cohort import Summary
from fastforget.core.gates import logits_and_scores
from fastforget.core.sources import labels_of
from fastforget.evidence import backdoor
from fastforget.evidence.measure import tallies
from fastforget.evidence.report import Report
from fastforget.evidence.tally import Figure, count
from fastforget.triggers import Trigger

FORMS = ("fainter", "stronger", "shifted")


def _forms(batch: Batch, trigger: Trigger, varied: bool) -> Iterator[tuple[str, Batch]]:
    triggered = apply_trigger(trigger, batch, "test")
    yield "triggered", triggered
    x, y = batch.inputs, triggered.inputs
    if (
        varied
        and isinstance(x, Tensor)
        and isinstance(y, Tensor)
        and x.is_floating_point()
        and x.shape == y.shape
    ):
        yield "fainter", Batch(x.lerp(y.to(x), 0.5), batch.labels)
        yield "stronger", Batch(x.lerp(y.to(x), 1.5), batch.labels)
        if x.dim() == 4:
            moved = apply_trigger(trigger, Batch(x.roll((-2, -2), (2, 3))), "test").inputs
            assert isinstance(moved, Tensor)
            yield "shifted", Batch(moved.roll((2, 2), (2, 3)), batch.labels)


def measure_triggered(
    models: Mapping[str, nn.Module], batch: Batch, trigger: Trigger, varied: bool
) -> Summary:
    found = {}
    for form, changed in _forms(batch, trigger, varied):
        for column, model in models.items():
            logits, scores = logits_and_scores(model, changed)
            found[f"{form}/{column}/tally"] = count(
                labels_of(batch, logits.shape[1], "test"), logits
            )
            if scores is not None and (form, column) == ("triggered", "unlearned"):
                found["gated/triggered"] = (scores >= 1).sum()
    return found


def add_triggered(report: Report, summary: Summary, target: int | None) -> int:
    """Returns the target class, which is inferred from the triggered mistakes unless given."""
    clean, triggered = tallies(summary, "test"), tallies(summary, "triggered")
    if target is None:
        target = triggered.get("original", triggered["unlearned"]).likeliest_target()
    backdoor.add_attack(report, clean, triggered, target)
    for form in FORMS:
        if found := tallies(summary, form):
            backdoor.add_attack(report, clean, found, target, form=form)
    if "original" in triggered and triggered["original"].mistaken_for(target).high < 30:
        report.unverified.append("the original shows no backdoor with this trigger")
    for kind in ("clean", "triggered"):
        if f"gated/{kind}" in summary:
            backdoor.add_gate(
                report, kind, Figure.rate(summary[f"gated/{kind}"], clean["unlearned"].total)
            )
    return target
