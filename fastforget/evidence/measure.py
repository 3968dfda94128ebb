"""One pass of several models over labelled data, into sums."""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.core.batches import Batch
from fastforget.core.cohort import Summary, add_up, prefixed, section
from fastforget.core.training import labelled_logits, margins
from fastforget.evidence.histogram import histogram
from fastforget.evidence.tally import Tally, count


def outcome(logits: Tensor, labels: Tensor, *, with_margins: bool) -> Summary:
    found = {"tally": count(labels, logits)}
    if with_margins:
        found["margins"] = histogram(margins(logits, labels), labels, logits.shape[1])
        losses = F.cross_entropy(logits, labels, reduction="none")
        found["loss"] = losses.nan_to_num(100.0).clamp(max=100).double().sum().cpu()
    return found


@torch.no_grad()
def measure(
    models: Mapping[str, nn.Module],
    batches: Iterable[Batch],
    split: str,
    *,
    with_margins: bool = True,
) -> Summary:
    """Entries are named "split/column/quantity"."""
    return add_up(
        prefixed(
            f"{split}/{column}",
            outcome(*labelled_logits(model, batch, split), with_margins=with_margins),
        )
        for batch in batches
        for column, model in models.items()
    )


def by_column(summary: Summary, split: str, quantity: str) -> dict[str, Tensor]:
    entries = ((*key.rpartition("/"), value) for key, value in section(summary, split).items())
    return {column: value for column, _, name, value in entries if name == quantity}


def tallies(summary: Summary, split: str) -> dict[str, Tally]:
    return {column: Tally(counts) for column, counts in by_column(summary, split, "tally").items()}
