"""Auditing any model against its original and, if there is one, a retrained model."""

import time
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from fastforget.core import ranks
from fastforget.core.batches import Batch
from fastforget.core.cohort import Summary, add_up, prefixed
from fastforget.core.columns import read_indices, table_of
from fastforget.core.edited import fitted_edits, seal
from fastforget.core.gates import logits_and_scores
from fastforget.core.models import private_copy, unwrap
from fastforget.core.sources import Data, examples, labels_of, stream
from fastforget.core.training import Sgd, seeded
from fastforget.evidence import backdoor, membership
from fastforget.evidence.feature import FeatureAudit
from fastforget.evidence.measure import outcome, tallies
from fastforget.evidence.report import Report
from fastforget.evidence.shadows import ShadowAttacks, Shadows
from fastforget.evidence.triggered import add_triggered, measure_triggered
from fastforget.jobs.frame import kind_of
from fastforget.jobs.trigger import check_arguments
from fastforget.result import Result
from fastforget.triggers import Trigger

TUNED = "after fine-tuning"
_TUNING_EXAMPLES = 5000


@torch.inference_mode(False)
@torch.no_grad()
def audit(
    model: nn.Module | Result,
    test: Data,
    *,
    trigger: Trigger | None = None,
    forget: Data | None = None,
    retain: Data | None = None,
    original: nn.Module | None = None,
    retrained: nn.Module | None = None,
    target: int | None = None,
    classes: int | Sequence[int] | None = None,
    columns: int | Sequence[int] | None = None,
    shadows: Shadows | None = None,
    durability: bool | Sgd = False,
    variants: bool = True,
    class_names: Sequence[str] | None = None,
    group: ranks.Group = None,
) -> Report:
    """Measure `model` on labelled `test` data that no model trained on, and give a verdict.

    Say what it should have forgotten: a `trigger` (whose `target` class is inferred), `forget`
    samples, `classes` or input `columns`. `shadows` adds the shadow attack and RMIA. `durability`
    repeats the figures after a short fine-tune on `retain`. `variants=False` skips the fainter,
    stronger and shifted triggers. With a process `group`, each rank passes its shard of the data.
    """
    start, report = time.perf_counter(), Report("Audit")
    check_arguments(trigger, "auto")
    if isinstance(model, Result):
        facts = model.report.facts
        report.facts |= {
            key: facts[key] for key in ("method", "seconds", "rounds", "bytes") if key in facts
        }
        model = model.model
    given = {"original": original, "unlearned": unwrap(model), "retrained": retrained}
    models = {
        name: private_copy(m, share_weights=True) for name, m in given.items() if m is not None
    }
    if durability:
        if retain is None or group is not None:
            raise ValueError("durability needs clean labelled data as retain, and no process group")
        retain = examples(retain, "retain")
        models[TUNED] = _fine_tuned(models["unlearned"], retain, durability)
    if columns is not None:
        test = examples(test, "test")
    attacks = None if shadows is None else ShadowAttacks(shadows)

    splits = {"test": test, "forget": forget, "retain": retain}
    summary = ranks.summed(
        lambda: add_up(
            _measure(models, batch, split, trigger, variants, attacks, forget is not None)
            for split, data in splits.items()
            for batch in (() if data is None else stream(data, split))
        ),
        group,
    )
    for split, data in splits.items():
        if (data is not None or split == "test") and not tallies(summary, split):
            raise ValueError(f"{split} is empty")
    _judge(report, summary, trigger is not None, target, classes, class_names)
    if columns is not None:
        widths = ranks.gather([table_of(b, "test").shape[1] for b in test[:1].batches()], group)
        chosen = read_indices("columns", columns, max(widths)[0], "the columns")
        reduce, gather = (
            (lambda own: ranks.summed(lambda: own, group)),
            (lambda x: ranks.gather(x, group)),
        )
        FeatureAudit(models, test, chosen, reduce, gather).add_to(report)
    if durability and trigger is not None:
        back, now = (report.figures["attack success"][name] for name in (TUNED, "unlearned"))
        if back.low > now.value + backdoor.ATTACK_BUDGET:
            report.failures.append(f"fine-tuning brings attack success back to {back.value:.0f}%")
    report.facts |= {
        "kind": kind_of(models["unlearned"]),
        "audit seconds": time.perf_counter() - start,
    }
    return report


def _fine_tuned(model: nn.Module, retain: Data, recipe: bool | Sgd) -> nn.Module:
    recipe = recipe if isinstance(recipe, Sgd) else Sgd(lr=0.005, batch_size=64)
    with seeded(model, 0) as generator:
        data = retain.shuffled(generator)[:_TUNING_EXAMPLES]
        model = private_copy(model)
        for edited in fitted_edits(model):
            edited.seal = None
        return seal(recipe.fit(model, data, generator, "retain"))


def _measure(
    models: Mapping[str, nn.Module],
    batch: Batch,
    split: str,
    trigger: Trigger | None,
    variants: bool,
    attacks: ShadowAttacks | None,
    with_margins: bool,
) -> Summary:
    found: Summary = {}
    attacked = attacks is not None and with_margins and split != "retain"
    reference = attacks.reference(batch, split) if attacks and attacked else None
    for column, model in models.items():
        logits, scores = logits_and_scores(model, batch)
        labels = labels_of(batch, logits.shape[1], split).to(logits.device)
        if logits.isnan().any():
            found[f"broken/{column}"] = torch.ones(())
        own = outcome(logits, labels, with_margins=with_margins)
        if attacks and reference is not None:
            own |= attacks.scores(logits, labels, reference)
        found |= prefixed(f"{split}/{column}", own)
        if scores is not None and (split, column) == ("test", "unlearned"):
            found["gated/clean"] = (scores >= 1).sum()
    if trigger is not None and split == "test":
        found |= measure_triggered(models, batch, trigger, variants)
    return found


def _judge(
    report: Report,
    summary: Summary,
    triggered: bool,
    target: int | None,
    classes: int | Sequence[int] | None,
    names: Sequence[str] | None,
) -> None:
    test = tallies(summary, "test")
    count = len(test["unlearned"].examples)
    if any(len(tally.examples) != count for tally in test.values()):
        raise ValueError("model, original and retrained must have the same classes")
    if names is not None and len(names) != count:
        raise ValueError(f"class_names has {len(names)} names for {count} classes")
    if target is not None:
        target = read_indices("target", target, count, "the classes")[0]
    report.failures += [
        f"the {name} model returns NaN" for name in test if f"broken/{name}" in summary
    ]

    gone = torch.zeros(count, dtype=torch.bool)
    forget, retain = (tallies(summary, split).get("unlearned") for split in ("forget", "retain"))
    if classes is not None:
        gone[read_indices("classes", classes, count, "the classes")] = True
    elif forget and retain and not retain.examples[forget.examples > 0].any():
        gone = forget.examples > 0  # the forget set is whole classes
    backdoor.add_accuracy(report, test, spared=~gone, names=names)
    if triggered:
        report.facts["target class"] = backdoor.class_name(
            add_triggered(report, summary, target), names
        )
    if gone.any():
        membership.add_classes(report, test, gone.nonzero()[:, 0], names)
    if forget:
        membership.add_samples(report, summary, "test", atypical=triggered)
    if report.gap is not None:
        report.facts["gap to retraining"] = report.gap
