"""Forgetting input columns with an affine map of the inputs, fitted from their moments."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastforget.core.anatomy import Anatomy
from fastforget.core.batches import Batch
from fastforget.core.cohort import Summary, add_up, section
from fastforget.core.columns import table_of
from fastforget.core.edited import Edited, edits_of
from fastforget.core.models import logits_of, private_copy
from fastforget.core.moments import Moments, accumulate, check_width, zero_sums
from fastforget.core.shares import Shares, on_member
from fastforget.core.sites import Site
from fastforget.core.task import Task
from fastforget.core.updates import Update, moved
from fastforget.evidence import backdoor
from fastforget.evidence.feature import add_flips, flips, spread_out
from fastforget.evidence.measure import tallies
from fastforget.evidence.report import Report
from fastforget.evidence.tally import count
from fastforget.instant.edit import Edit
from fastforget.instant.repairs import Repair, can_fold, repaired


@on_member
def input_moments(model: nn.Module, shares: Shares) -> Summary:
    sums = None
    for batch in shares.shareable(shares.member.kept()).batches():
        x = table_of(batch, shares.member.name)
        check_width(x.shape[1], shares.member.name)
        sums = zero_sums(width=x.shape[1], device=x.device) if sums is None else sums
        accumulate(sums, x)
    return {} if sums is None else {"sums": sums}


def _inverse(covariance: Tensor) -> Tensor:
    """A pseudo-inverse that does not depend on the columns' units; one-hot groups are singular."""
    scale = covariance.diagonal().clamp(min=1e-20).rsqrt()
    scales = scale.outer(scale)
    return torch.linalg.pinv(covariance * scales, rtol=1e-6, hermitian=True) * scales


def _prediction(covariance: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    weights = covariance.new_zeros(len(covariance), int(chosen.sum()))
    weights[others] = _inverse(covariance[others][:, others]) @ covariance[others][:, chosen]
    return weights


@dataclass(frozen=True)
class Impute:
    """Replaces the columns by their linear prediction from the others; the default for columns."""

    def change(self, covariance: Tensor, chosen: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """A and B such that `(x - mean) @ A @ B.T` is added, once the columns are at their mean."""
        return _prediction(covariance, chosen, others), torch.eye(len(covariance)).to(covariance)[
            :, chosen
        ]


@dataclass(frozen=True)
class Leace(Impute):
    """Also erases what the other columns reveal linearly (LEACE; Belrose et al., 2023).

    The columns become constant. The others move as little as they can while losing their
    covariance with them, by a map that does not read the forgotten columns.
    """

    def change(self, covariance: Tensor, chosen: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        read, cross = (
            _prediction(covariance, chosen, others),
            covariance[:, chosen] * others[:, None],
        )
        return -read @ _inverse(cross.T @ read), cross


def ignored_columns(model: nn.Module, width: int) -> Tensor:
    """Columns that an earlier job has erased, by an attached edit or in the first layer."""
    ignored = torch.zeros(width, dtype=torch.bool)
    while isinstance(model, Edited):
        if model.side == "input" and isinstance(edit := model.edit, Edit):
            ignored |= (edit.B @ edit.A.T + torch.eye(width).to(edit.A)).eq(0).all(0).cpu()
        model = model.inner
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Linear)), None)
    return (
        ignored | first.weight.eq(0).all(0).cpu()
        if first and first.in_features == width
        else ignored
    )


def blanking(chosen: Tensor) -> Edit:
    """Sets the chosen columns to 0."""
    columns = torch.eye(len(chosen))[:, chosen]
    return Edit(-columns, columns, torch.zeros(len(chosen)))


def erasing(model: nn.Module, erasure: Edit) -> nn.Module:
    """`model` after the erasure: folded into its first layer if that alone reads the inputs."""
    assert erasure.center is not None
    attached = repaired(model, [Repair(Site("", "input"), erasure)])
    noise = torch.randn(16, len(erasure.center), generator=torch.Generator().manual_seed(0))
    x = erasure.center.cpu() + noise * (1 + erasure.center.cpu().abs())
    try:
        anatomy = Anatomy(model, Batch(x))
    except IndexError:  # it looks columns up in an embedding, so no first layer reads them all
        return attached
    for site, shape in anatomy.events:
        layer = anatomy.modules[site.module]
        if site.side == "input" and type(layer) is nn.Linear:
            if shape[1:] == x.shape[1:] and can_fold(model, site, erasure):
                folded = repaired(model, [Repair(site, erasure, fold=True)])
                found, wanted = logits_of(folded, x), logits_of(attached, x)
                if (found - wanted).abs().max() <= 1e-4 * wanted.abs().max():
                    return folded
            break
    return attached


def refolded(model: nn.Module, erasure: Edit | None) -> nn.Module:
    """A copy of a model that trained on erased inputs, again unable to read the columns."""
    return private_copy(model if erasure is None or edits_of(model) else erasing(model, erasure))


def _unexplained(residual: Tensor, own: Tensor) -> Tensor:
    """The share of variance that a prediction misses, along each independent direction."""
    scale = own.diagonal().clamp(min=1e-20).rsqrt()
    values, vectors = torch.linalg.eigh(own * scale.outer(scale))
    whitening = (scale[:, None] * vectors / values.sqrt())[:, values > 1e-5]
    return torch.linalg.eigvalsh(whitening.T @ residual @ whitening)


def fit_erasure(task: Task, method: Impute | None, report: Report) -> tuple[Edit, Tensor]:
    """The erasure, and which columns it erases."""
    total = task.total(input_moments, task.model)
    if not total:
        raise ValueError("data is empty, or no client has enough of it to share a summary")
    moments = Moments(total["sums"].cpu())
    covariance, chosen = moments.spread(), task.target.column_mask(Batch(moments.mean[None]))
    others = ~chosen & ~ignored_columns(task.model, moments.width)
    if not others.any():
        raise ValueError("columns covers every column that the model reads, so nothing is left")
    blank = torch.eye(moments.width, dtype=torch.float64)[:, chosen]
    A = _prediction(covariance, chosen, others) - blank
    unexplained = _unexplained(A.T @ covariance @ A, covariance[chosen][:, chosen])
    if len(unexplained):
        report.facts["share of the feature's variance in other columns"] = float(
            1 - unexplained.mean()
        )
    if type(method) is Impute and (unexplained < 1e-4).any():
        raise ValueError(
            "the other columns determine some of these exactly, so removing them would change "
            "nothing. List every column of a feature, such as all of its one-hot columns."
        )
    # The columns cancel exactly, and not just to rounding, if that comes first and is about 0.
    A, B = (method or Impute()).change(covariance, chosen, others)
    A, B = torch.cat([-blank, A], 1), torch.cat([blank, B], 1)
    center = moments.mean * ~chosen
    return Edit(A, B, center, (center - moments.mean) @ A @ B.T), chosen


@on_member
def measure_columns(
    model: nn.Module,
    shares: Shares,
    update: Update,
    erasure: Edit | None,
    columns: Sequence[int],
) -> Summary:
    after = moved(model, update) if erasure is None else erasing(moved(model, update), erasure)
    parts = []
    for batch in shares.shareable(shares.member.kept(), 10_000).batches():
        x = table_of(batch, shares.member.name)
        values = spread_out(x[:, list(columns)].unique(dim=0))
        with torch.no_grad():
            labels = logits_of(model, x).argmax(1) if batch.labels is None else batch.labels
            for column, own in (("original", model), ("unlearned", after)):
                tally = count(labels, logits_of(own, x))
                parts.append(
                    {
                        f"data/{column}/tally": tally,
                        f"flips/{column}": flips(own, x, columns, values),
                    }
                )
    return add_up(parts)


def check_columns(task: Task, report: Report, update: Update, erasure: Edit | None) -> None:
    arguments = {
        "update": update,
        "erasure": erasure,
        "columns": task.target.columns,
    }
    summary = task.total(measure_columns, task.model, None, **arguments)
    found = tallies(summary, "data")
    backdoor.add_accuracy(report, found)
    if erasure is not None:  # what the feature was worth is lost by any method, retraining too
        report.notes += [f"Without the feature, {failure}." for failure in report.failures]
        report.failures.clear()
    add_flips(report, section(summary, "flips"), found["unlearned"].total)
