"""Reads the gates of a repaired model, which makes it a detector of triggered inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastforget.core.batches import Batch
from fastforget.core.edited import Attachment, edits_of
from fastforget.core.models import logits_of, private_copy
from fastforget.core.sources import Data, stream


class Detection(NamedTuple):
    scores: Tensor  # the highest of the model's gate scores, for each example
    flagged: Tensor  # scores >= 1


def logits_and_scores(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The scores are None if the model has no gate."""
    scores: list[Tensor] = []

    def watch(edit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert isinstance(edit, Attachment)
        found = edit.scores(*args, **kwargs)
        if found is not None and found.shape == (len(batch),):
            scores.append(found.float())

    hooks = [e.edit.register_forward_pre_hook(watch, with_kwargs=True) for _, e in edits_of(model)]
    try:
        logits = logits_of(model, batch.inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return logits, torch.stack(scores).amax(0).cpu() if scores else None


@torch.no_grad()
def detect(model: nn.Module, data: Data) -> Detection:
    """Score each example with the gates of a model that `remove_trigger` returned."""
    model, found = private_copy(model, share_weights=True), [torch.empty(0)]
    for batch in stream(data):
        scores = logits_and_scores(model, batch)[1]
        if scores is None:
            raise ValueError(
                "model has no gate. To be sure of one, remove the trigger with "
                "method=ff.Restore(gated=True)"
            )
        found.append(scores)
    return Detection(torch.cat(found), torch.cat(found) >= 1)
