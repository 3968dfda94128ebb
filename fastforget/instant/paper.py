"""InstantForget as printed."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastforget.core.cohort import Cohort, Member, Summary, add_up
from fastforget.core.models import call, raw_logits
from fastforget.core.sites import Site, recorded
from fastforget.evidence.report import Report
from fastforget.instant.doubts import doubts
from fastforget.instant.edit import Edit
from fastforget.instant.pairs import held_out
from fastforget.instant.perturbations import PERTURBATIONS, swap_offsets
from fastforget.instant.projection import fit_projector
from fastforget.instant.repairs import Repair, can_fold
from fastforget.instant.restore import halves, total
from fastforget.instant.smoothing import HeadSmoothing, ModelSmoothing, trigger_scores
from fastforget.instant.survey import Layer, Survey, SurveyRequest
from fastforget.instant.trial import Trial, TrialRequest
from fastforget.ops.aggregate import RULES
from fastforget.ops.checks import check_choice, check_count, check_number
from fastforget.ops.smooth import MAX_SAMPLES

_BINS = 4096


@dataclass(frozen=True, eq=False)
class InstantForget:
    """Subspace projection (Stage I), then gated randomised smoothing (Stage II).

    The paper gives no values for these settings. `tau` defaults to the score that
    `false_positives` of held-out clean inputs reach, and `mask` to where the trigger changes them.
    """

    rank: int = 1
    alpha: float = 1.0
    basis: str = "pca"  # or "fisher": Eq. 7, stacked with rank - 1 principal directions
    ridge: float = 0.01  # lambda of Eq. 7, as a share of the mean variance
    iterations: int = 1
    stages: str = "both"  # or "projection", "smoothing"
    perturbation: str = "feature_noise"  # or "mask_noise", "patch_mean", "patch_swap"
    aggregate: str = "probs"
    sigma: float = 1.0
    samples: int = 16
    tau: float | None = None
    false_positives: float = 0.01
    mask: Tensor | None = None

    def __post_init__(self) -> None:
        check_count("rank", self.rank)
        check_count("iterations", self.iterations, high=100)
        check_count("samples", self.samples, high=MAX_SAMPLES)
        for name in ("alpha", "false_positives"):
            check_number(name, getattr(self, name), high=1.0)
        for name in ("ridge", "sigma", "tau"):
            check_number(name, getattr(self, name) or 0.0)
        check_choice("basis", self.basis, ("pca", "fisher"))
        check_choice("stages", self.stages, ("both", "projection", "smoothing"))
        check_choice("perturbation", self.perturbation, ("feature_noise", *PERTURBATIONS))
        check_choice("aggregate", self.aggregate, RULES)

    def __call__(
        self, model: nn.Module, cohort: Cohort, layer: str, strict: bool
    ) -> tuple[list[Repair], Report]:
        request = SurveyRequest("" if layer == "auto" else layer, subspace=False)
        survey = Survey(request, model, cohort.total(request, model))
        repairs = self._fit(model, cohort, survey.layers[0])
        trial = Trial(cohort.total(TrialRequest([repairs]), model), survey.flips.likeliest_target())
        report = trial.report(0)
        report.failures[:0] = doubts(survey)
        report.facts["method"] = "instantforget"
        return repairs, report

    def _fit(self, model: nn.Module, cohort: Cohort, layer: Layer) -> list[Repair]:
        site, pairs = layer.site, total(layer.rows or layer.pooled)
        if self.rank > pairs.width // 2:
            raise ValueError(
                f"rank is {self.rank}, but layer {site} has {pairs.width // 2} features"
            )
        A, B = fit_projector(pairs, self.rank, self.basis, self.ridge, self.alpha, self.iterations)
        projection, U = Edit(A, B, axis=site.axis), B[:, : self.rank]
        noisy_features = self.perturbation == "feature_noise"
        # A full projection removes all noise along U, which leaves Stage II nothing to do.
        if self.stages == "projection" or (
            self.stages == "both" and noisy_features and self.alpha == 1
        ):
            return [Repair(site, projection, can_fold(model, site, projection))]

        scores = total(layer.pooled).select(halves(pairs)[0])
        top = 10 * float((U[:, 0] @ scores.spread(0 * scores.mean) @ U[:, 0]).sqrt()) + 1e-30
        found = cohort.total(CalibrationRequest(site, U[:, 0].float(), top), model)
        if not found:
            raise ValueError("data has too few examples to hold any out")
        above = found["histogram"].flip(0).cumsum(0).flip(0) / found["histogram"].sum()
        tau = (
            int((above > self.false_positives).sum()) * top / _BINS
            if self.tau is None
            else self.tau
        )
        settings = {
            "tau": tau,
            "sigma": self.sigma,
            "samples": self.samples,
            "aggregate": self.aggregate,
        }

        if noisy_features and self.iterations == 1 and not found["after the layer"]:
            alpha = self.alpha if self.stages == "both" else 0.0
            smoothing = HeadSmoothing(U, alpha=alpha, project="all", **settings)
            return [Repair(Site(site.module, "around"), smoothing)]
        repairs = [Repair(site, projection)] if self.stages == "both" else []
        if repairs and site.side == "output":  # the gate reads the layer inside the edit
            site = Site(f"{site.module}.inner", site.side, site.axis)
        mask = None if noisy_features else self._mask(found)
        around = ModelSmoothing(U, mask, site=site.key, perturbation=self.perturbation, **settings)
        return [*repairs, Repair(Site("", "around"), around)]

    def _mask(self, found: Summary) -> Tensor:
        if "changed" not in found:
            raise ValueError(f"{self.perturbation} needs inputs that are one floating-point tensor")
        mask = found["changed"] > 0
        if self.mask is not None:
            try:
                mask = torch.as_tensor(self.mask).bool().expand(mask.shape)
            except RuntimeError:
                raise ValueError(f"mask does not fit inputs of shape {list(mask.shape)}") from None
        if not mask.any() or (self.perturbation == "patch_mean" and mask.all()):
            raise ValueError(f"{self.perturbation} needs a trigger that covers part of the input")
        if self.perturbation == "patch_swap":
            if mask.dim() < 2:
                raise ValueError("patch_swap needs images")
            swap_offsets(mask)
        return mask


@dataclass(frozen=True)
class CalibrationRequest:
    """A histogram of clean gate scores up to `top`, and where the trigger changes the input."""

    site: Site
    direction: Tensor
    top: float

    @torch.no_grad()
    def answer(self, model: nn.Module, member: Member) -> Summary:
        layer = model.get_submodule(self.site.module)
        linear = self.site.side == "input" and type(layer) is nn.Linear

        total: Summary = {}
        for clean, triggered in held_out(member):
            with recorded(model, self.site) as seen:
                logits = raw_logits(call(model, clean.inputs))
            h = seen.pop()
            scores = trigger_scores(h, self.direction.to(h.device), self.site.axis)
            is_head = linear and logits.shape[-1] > 1 and torch.equal(layer(h), logits)
            found = {
                "histogram": scores.clamp(max=self.top).histc(_BINS, 0, self.top).cpu(),
                "after the layer": torch.tensor(int(not is_head)),
            }
            x, y = clean.inputs, None if triggered is None else triggered.inputs
            if isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point():
                found |= {"changed": (x != y).any(0).long().cpu()} if x.shape == y.shape else {}
            total = add_up([total, found])
        return total
