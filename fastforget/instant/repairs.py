"""Puts edits into a model: attached to a layer, or folded into its weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fastforget.core.anatomy import CONVOLUTIONS
from fastforget.core.edited import Attachment, attach
from fastforget.core.models import anchor, private_copy
from fastforget.core.sites import Site
from fastforget.instant.edit import Edit


@dataclass(frozen=True)
class Repair:
    site: Site
    edit: Attachment
    fold: bool = False


def repaired(model: nn.Module, repairs: Sequence[Repair]) -> nn.Module:
    """A new model that shares its unchanged weights with `model`."""
    model = private_copy(model, share_weights=True)
    # Wrapping a layer renames what is inside it, so inner layers go first.
    for repair in sorted(repairs, key=lambda repair: -len(repair.site.module)):
        edit = repair.edit.to(anchor(model).device)
        if repair.fold and isinstance(edit, Edit):
            _fold(model.get_submodule(repair.site.module), edit, repair.site.side)
        else:
            model = attach(model, repair.site.module, edit, repair.site.side)
    return model


def can_fold(model: nn.Module, site: Site, edit: Edit) -> bool:
    layer = model.get_submodule(site.module)
    if edit.gate is not None or type(layer) not in (nn.Linear, *CONVOLUTIONS):
        return False
    assert isinstance(layer, (nn.Linear, *CONVOLUTIONS))
    owners = sum(w is layer.weight for _, w in model.named_parameters(remove_duplicate=False))
    needs_bias = edit.center is not None or edit.shift is not None
    # A tied weight is tied again on loading, and a new bias would not fit the architecture.
    return (
        owners == 1
        and (layer.bias is not None or not needs_bias)
        and getattr(layer, "groups", 1) == 1
        and site.axis == (-1 if isinstance(layer, nn.Linear) else 1)
    )


@torch.no_grad()
def _fold(layer: nn.Module, edit: Edit, side: str) -> None:
    """Exact, except at the zero-padded border of a convolution whose input is shifted."""
    assert isinstance(layer, (nn.Linear, *CONVOLUTIONS))
    A, B = edit.A.double(), edit.B.double()
    offset = A.new_zeros(len(A)) if edit.shift is None else edit.shift.double()
    if edit.center is not None:
        offset = offset - B @ (edit.center.double() @ A)
    weight = layer.weight.double().reshape(*layer.weight.shape[:2], -1)
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.double()
    if side == "input":
        bias = bias + weight.sum(2) @ offset
        weight = weight + (weight.mT @ B @ A.T).mT
    else:
        bias = bias + B @ (bias @ A) + offset
        weight = weight + (B @ (A.T @ weight.flatten(1))).view_as(weight)
    for name, value in (("weight", weight), ("bias", bias)):
        if (old := getattr(layer, name)) is not None:
            new = torch.empty_like(old).copy_(value.reshape(old.shape))
            setattr(layer, name, nn.Parameter(new, old.requires_grad))
