"""InstantForget's Stage II as edits around a head or a whole model (Algorithm 2)."""

from typing import Any

import torch
from torch import Tensor, nn

from fastforget.core.edited import Attachment
from fastforget.core.models import raw_logits, read_logits
from fastforget.core.sites import Change, Site, as_positions, change_arguments, recorded, tapped
from fastforget.instant.perturbations import PERTURBATIONS
from fastforget.ops.aggregate import aggregate
from fastforget.ops.edit import edit
from fastforget.ops.noise import draw_seed
from fastforget.ops.project_smooth import project_smooth

_TINY = 1e-30


def trigger_scores(features: Tensor, direction: Tensor, axis: int) -> Tensor:
    """Eq. 10, on the mean over positions."""
    return (as_positions(features, axis).float().mean(1) * direction).sum(1).abs()


class HeadSmoothing(Attachment):
    """Feature noise at the input of a linear head, in one fused call."""

    U: Tensor

    def __init__(self, U: Tensor, **settings: Any) -> None:
        super().__init__({"U": U}, settings)

    def forward(self, head: nn.Module, h: Tensor) -> Tensor:
        return project_smooth(h, self.U, head, **self.settings)

    def scores(self, head: nn.Module, h: Tensor) -> Tensor:
        return (trigger_scores(h, self.U[:, 0], -1) + _TINY) / (self.settings["tau"] + _TINY)


class ModelSmoothing(Attachment):
    """Runs the model again on perturbed copies of the examples that pass the gate."""

    U: Tensor
    mask: Tensor | None

    def __init__(self, U: Tensor, mask: Tensor | None = None, **settings: Any) -> None:
        super().__init__({"U": U, "mask": mask}, settings)
        self.site = Site.from_key(settings["site"])

    def forward(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output, scores = self._scored(model, args, kwargs)
        rule, logits = self.settings["aggregate"], read_logits(output)
        pooled, gated = aggregate(logits[None], rule), (scores >= 1).nonzero()[:, 0]
        if len(gated):
            args = tuple(_rows(x, gated, len(scores)) for x in args)
            kwargs = {key: _rows(x, gated, len(scores)) for key, x in kwargs.items()}
            samples = (
                1 if self.settings["perturbation"] == "patch_mean" else self.settings["samples"]
            )
            # A pass for each draw, so that memory stays that of the caller's batch.
            draws = [read_logits(self._draw(model, args, kwargs)) for _ in range(samples)]
            pooled = pooled.index_put((gated,), aggregate(torch.stack(draws), rule))
        return _with_logits(output, pooled)

    def scores(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return self._scored(model, args, kwargs)[1]

    def _scored(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        with recorded(model, self.site) as seen:
            output = model(*args, **kwargs)
        scores = trigger_scores(seen[0], self.U[:, 0], self.site.axis)
        return output, (scores + _TINY) / (self.settings["tau"] + _TINY)

    def _draw(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        sigma, axis = self.settings["sigma"], self.site.axis
        taps: dict[Site, Change] = {}
        if self.mask is None:
            rest = (None, None, None, draw_seed(None, self.U.device), 0.0, 0.0, True, sigma)
            taps[self.site] = lambda h: edit(h.movedim(axis, -1), self.U, self.U, *rest).movedim(
                -1, axis
            )
        else:
            perturb, mask = PERTURBATIONS[self.settings["perturbation"]], self.mask.bool()
            args, kwargs = change_arguments(
                args, kwargs, lambda x: perturb(x, mask, sigma).to(x.dtype)
            )
        with tapped(model, taps):
            return model(*args, **kwargs)


def _rows(value: Any, index: Tensor, examples: int) -> Any:
    return value[index] if isinstance(value, Tensor) and value.shape[:1] == (examples,) else value


def _with_logits(output: Any, logits: Tensor) -> Any:
    """The model's output, in its own form, with other logits."""
    old = raw_logits(output)
    if old.numel() != logits.numel():  # a single logit
        logits = logits[:, 1] - logits[:, 0]
    new = logits.reshape(old.shape).to(old.dtype)
    if isinstance(output, Tensor):
        return new
    if isinstance(output, dict):
        return type(output)(**{key: new if x is old else x for key, x in output.items()})
    if isinstance(output, tuple | list):
        items = [new if x is old else x for x in output]
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    output.logits = new
    return output
