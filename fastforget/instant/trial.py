"""Tries candidate repairs on held-out pairs. An accurate gate alone proves nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastforget.core.cohort import Member, Summary, add_up, prefixed, section
from fastforget.core.gates import logits_and_scores
from fastforget.core.models import logits_of
from fastforget.evidence import backdoor
from fastforget.evidence.report import Report
from fastforget.evidence.tally import Figure, Tally, count
from fastforget.instant.pairs import held_out
from fastforget.instant.repairs import Repair, repaired

KINDS = ("clean", "triggered")


@dataclass(frozen=True)
class TrialRequest:
    candidates: Sequence[Sequence[Repair]]
    screen: Sequence[Repair] = ()

    @torch.no_grad()
    def answer(self, model: nn.Module, member: Member) -> Summary:
        models = {str(i): repaired(model, repairs) for i, repairs in enumerate(self.candidates)}
        total: Summary = {}
        for pair in held_out(member, repaired(model, self.screen) if self.screen else None):
            wanted = logits_of(model, pair[0].inputs)
            labels = wanted.argmax(1) if pair[0].labels is None else pair[0].labels
            found = {"unlabelled": torch.tensor(int(pair[0].labels is None))}
            for kind, batch in zip(KINDS, pair, strict=True):
                if batch is None:
                    continue
                before = wanted if kind == "clean" else logits_of(model, batch.inputs)
                found[f"original/{kind}/tally"] = count(labels, before)
                for name, candidate in models.items():
                    outcome = _compare(*logits_and_scores(candidate, batch), wanted, labels)
                    found |= prefixed(f"{name}/{kind}", outcome)
            total = add_up([total, found])
        return total


def _compare(logits: Tensor, scores: Tensor | None, wanted: Tensor, labels: Tensor) -> Summary:
    excess = (logits.softmax(1) - wanted.softmax(1)).nan_to_num(1.0).clamp(min=0)
    return {
        "tally": count(labels, logits),
        "changed": (logits.argmax(1) != wanted.argmax(1)).sum().cpu(),
        "excess": excess.sum(0).double().cpu(),  # probability that each class has gained
        **({} if scores is None else {"gated": (scores >= 1).sum()}),
    }


@dataclass(frozen=True)
class Trial:
    """How each candidate's outputs compare with the original model's on the clean inputs."""

    summary: Summary
    target: int | None

    def __post_init__(self) -> None:
        if not self.summary:
            raise ValueError("data has too few examples to hold any out")

    @property
    def examples(self) -> int:
        return Tally(self.summary["original/clean/tally"]).total

    def disagreement(self, candidate: int, kind: str) -> float:
        return 100 * float(self.summary[f"{candidate}/{kind}/changed"]) / self.examples

    def distance(self, candidate: int) -> float:
        """Total variation, in points: on a few hundred examples, far steadier than accuracy."""
        clean, triggered = (self.summary[f"{candidate}/{kind}/excess"] for kind in KINDS)
        # A changed clean answer, and probability left on the target, are the costly errors.
        return (
            100
            * float(2 * clean.sum() + triggered.sum() + 2 * triggered[self.target])
            / self.examples
        )

    def report(self, candidate: int) -> Report:
        report = Report(f"Trigger removal, checked on {self.examples} held-out examples")
        word = "agreement" if self.summary["unlabelled"] else "accuracy"
        if self.summary["unlabelled"]:
            report.notes.append("Without labels, the original's answers on clean inputs stand in.")
        own = section(self.summary, str(candidate))
        clean, triggered = (
            {
                "original": Tally(self.summary[f"original/{kind}/tally"]),
                "unlearned": Tally(own[f"{kind}/tally"]),
            }
            if f"{kind}/tally" in own
            else {}
            for kind in KINDS
        )
        backdoor.add_accuracy(report, clean, word=word)
        if triggered and self.target is not None:
            backdoor.add_attack(report, clean, triggered, self.target, word=word)
            report.facts["target class"] = self.target
        for kind in KINDS:
            if f"{kind}/gated" in own:
                backdoor.add_gate(report, kind, Figure.rate(own[f"{kind}/gated"], self.examples))
        return report
