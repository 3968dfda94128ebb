"""The one pass over the data: moments of paired features at a few layers, by fold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fastforget.core.anatomy import Anatomy
from fastforget.core.batches import Batch, check_finite
from fastforget.core.cohort import Member, Summary, add_up, prefixed, section
from fastforget.core.models import logits_of
from fastforget.core.moments import Moments, accumulate, check_width, zero_sums
from fastforget.core.sites import Change, Site, as_positions, tapped
from fastforget.core.sources import labels_of
from fastforget.evidence.tally import Tally, count
from fastforget.instant.pairs import FOLDS, Pairs, read_pairs
from fastforget.instant.repairs import Repair, repaired
from fastforget.ops.operator import working_dtype

_POSITIONS = 64  # read from each example's feature map or token sequence
_WIDE = 1024  # "auto" skips wider layers, and fits a wider head in a subspace
_DISTINCT = 4096  # distinct examples are counted up to here


def head_subspace(model: nn.Module, site: Site) -> Tensor | None:
    """For a wide linear head, a basis of what it reads, filled up with seeded random directions."""
    head = model.get_submodule(site.module)
    if site.side != "input" or not isinstance(head, nn.Linear) or head.in_features <= _WIDE:
        return None
    extra = max(512 - head.out_features, head.out_features)
    if 1.5 * (head.out_features + extra) > head.in_features:
        return None
    generator = torch.Generator().manual_seed(0)
    random = torch.randn(head.in_features, extra, generator=generator).to(head.weight.device)
    return torch.linalg.qr(torch.cat([head.weight.detach().T.float(), random], 1)).Q


class _Reader:
    """Takes one site's features from a forward pass: some positions, and the mean of all."""

    def __init__(self, site: Site, subspace: Tensor | None) -> None:
        self.site, self.subspace = site, subspace
        self.sums: Summary = {}
        self.waiting: dict[str, list[tuple[Tensor, Tensor]]] = {}  # rows, and their folds
        self.aligned = True

    def tap(self, batch: Batch, digests: Tensor, found: dict[Site, tuple[Tensor, ...]]) -> Change:
        def read(features: Tensor) -> Tensor:
            x, dtype = as_positions(features, self.site.axis), working_dtype(features)
            examples, positions, _ = x.shape
            real = batch.padding_mask
            if real is None or real.shape != (examples, positions):
                pooled, real = (
                    x.mean(1, dtype=dtype),
                    x.new_ones(examples, positions, dtype=torch.bool),
                )
            else:
                real = real.to(x.device)
                pooled = torch.where(real[..., None], x, 0).sum(1, dtype=dtype)
                pooled = pooled / real.sum(1, keepdim=True).clamp(min=1)
                self.sums["padded"] = torch.ones(())
            if positions > _POSITIONS:
                # Each example starts at its own offset, so that together they cover every position.
                steps = torch.arange(_POSITIONS) * positions // _POSITIONS
                index = ((digests[:, None] // 7 + steps) % positions).to(x.device)
                x = x[torch.arange(examples, device=x.device)[:, None], index]
                real = real.gather(1, index)
            rows = x.to(dtype, copy=True)  # the model may go on to change its features in place
            if self.subspace is not None:
                pooled, rows = pooled @ self.subspace.to(dtype), rows @ self.subspace.to(dtype)
            found[self.site] = (pooled, rows, real, torch.tensor(positions))
            return features

        return read

    def add(self, pairs: Pairs, *reads: tuple[Tensor, ...]) -> None:
        pooled, rows, real, positions = zip(*reads, strict=True)
        means = torch.cat(pooled, 1)
        check_finite(means, f"for {pairs.name}, layer {self.site}")  # they cover every position
        self._add("pooled", means, pairs.folds)
        self.aligned &= bool(positions[0] == positions[-1])
        if positions[0] > 1 and self.aligned:
            folds = torch.where(real[0] & real[-1], pairs.folds[:, None].to(real[0].device), FOLDS)
            self._add("rows", torch.cat(rows, 2).flatten(0, 1), folds.flatten())
        elif not self.aligned:
            self.sums["unaligned"] = torch.ones(())

    def _add(self, kind: str, rows: Tensor, folds: Tensor) -> None:
        waiting = self.waiting.setdefault(kind, [])
        waiting.append((rows, folds.to(rows.device)))
        # Adding a few rows to wide sums takes nearly as long as adding many.
        if sum(len(part) for part, _ in waiting) >= rows.shape[1]:
            self._flush(kind)

    def _flush(self, kind: str) -> None:
        first, *others = waiting = self.waiting.pop(kind)
        rows, folds = map(torch.cat, zip(*waiting, strict=True)) if others else first
        if kind not in self.sums:
            self.sums[kind] = zero_sums(FOLDS, width=rows.shape[1], device=rows.device)
        chosen = folds.argsort().split(folds.bincount().tolist())
        for sums, index in zip(self.sums[kind], chosen, strict=False):
            accumulate(sums, rows.index_select(0, index))

    def summary(self) -> Summary:
        for kind in list(self.waiting):
            self._flush(kind)
        return prefixed(f"site/{self.site.key}", self.sums)


@dataclass(frozen=True)
class SurveyRequest:
    layer: str = "auto"  # a layer's name, "auto" for a few layers, or "" for the head alone
    subspace: bool = True  # whether a wide head may be read in a subspace
    screen: Sequence[Repair] = ()  # gates whose flagged examples are left out

    @torch.no_grad()
    def answer(self, model: nn.Module, member: Member) -> Summary:
        readers: list[_Reader] = []
        tallies: Summary = {}
        distinct: set[int] = set()
        for pairs in read_pairs(member, repaired(model, self.screen) if self.screen else None):
            readers = readers or self._readers(model, pairs.clean)
            reads, logits = [], []
            for batch in (pairs.clean, pairs.triggered):
                if batch is not None:
                    found: dict[Site, tuple[Tensor, ...]] = {}
                    with tapped(
                        model, {r.site: r.tap(batch, pairs.digests, found) for r in readers}
                    ):
                        logits.append(logits_of(model, batch.inputs))
                    reads.append(found)
            for reader in readers:
                reader.add(pairs, *(found[reader.site] for found in reads))
            tallies = add_up([tallies, _tally(pairs, logits)])
            if len(distinct) < _DISTINCT:
                distinct.update(pairs.digests.tolist())
        if not readers:
            return {}
        summary = add_up(reader.summary() for reader in readers)
        orders = {f"site/{r.site.key}/order": torch.tensor(i) for i, r in enumerate(readers)}
        return summary | orders | tallies | {"distinct": torch.tensor(len(distinct))}

    def _readers(self, model: nn.Module, batch: Batch) -> list[_Reader]:
        anatomy = Anatomy(model, batch)
        sites = [anatomy.head() if self.layer in ("auto", "") else anatomy.named(self.layer)]
        if self.layer == "auto":
            trunk = [site for site in anatomy.trunk() if anatomy.shape(site)[site.axis] <= _WIDE]
            spread = sorted({0, round(0.2 * len(trunk)), round(0.5 * len(trunk))})
            sites = [trunk[index] for index in spread if index < len(trunk)] + sites
        readers = [_Reader(s, head_subspace(model, s) if self.subspace else None) for s in sites]
        for reader in readers:
            width = anatomy.shape(reader.site)[reader.site.axis]
            if reader.subspace is None:
                check_width(width, f"layer {reader.site}")
        return readers


def _tally(pairs: Pairs, logits: list[Tensor]) -> Summary:
    for part in logits:
        check_finite(part.amax(1), f"for {pairs.name}, the model's output")
    predicted, classes = logits[0].argmax(1), logits[0].shape[1]
    unlabelled = pairs.clean.labels is None
    labels = predicted if unlabelled else labels_of(pairs.clean, classes, pairs.name)
    return {
        "flips": count(predicted, logits[-1]),
        "classes": labels.bincount(minlength=classes).cpu(),
    }


@dataclass(frozen=True)
class Layer:
    """Moments of the rows `[clean, triggered]` at one site, for each fold that has any."""

    site: Site
    pooled: list[Moments]  # one row an example
    rows: list[Moments]  # one row a position; empty if the trigger moved the positions
    padded: bool
    subspace: Tensor | None


@dataclass(frozen=True)
class Survey:
    request: SurveyRequest
    model: nn.Module
    summary: Summary

    def __post_init__(self) -> None:
        if "flips" not in self.summary:
            raise ValueError(
                "data is empty, the trigger changes none of it, or no client has enough to share"
            )

    @property
    def flips(self) -> Tally:
        """Predictions with the trigger, scored against those without it."""
        return Tally(self.summary["flips"])

    @cached_property
    def layers(self) -> list[Layer]:
        """In the order they run."""
        sites = section(self.summary, "site")
        keys = [key.removesuffix("/order") for key in sites if key.endswith("/order")]
        keys.sort(key=lambda key: int(sites[f"{key}/order"]))
        return [self._layer(Site.from_key(key), section(sites, key)) for key in keys]

    def _layer(self, site: Site, sums: Summary) -> Layer:
        pooled, rows = (
            [Moments(fold) for fold in folds if fold[-1, -1] > 0]
            for folds in (sums["pooled"], sums.get("rows", sums["pooled"]))
        )
        if len(pooled) < 2:
            raise ValueError(f"data has {self.flips.total} examples, too few to fit anything")
        subspace = head_subspace(self.model, site) if self.request.subspace else None
        return Layer(site, pooled, [] if "unaligned" in sums else rows, "padded" in sums, subspace)
