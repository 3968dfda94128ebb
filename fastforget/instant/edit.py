"""The one edit that every training-free method yields."""

import torch
from torch import Tensor

from fastforget.core.edited import Attachment
from fastforget.ops.edit import edit
from fastforget.ops.observers import observed
from fastforget.ops.operator import working_dtype


class Edit(Attachment):
    """`h + gated(h) * ((h - center) @ A @ B.T + shift)` along the channel `axis`.

    An example is gated when `(h - center) @ gate >= 1`, with h averaged over its positions.
    Without a gate every example is.
    """

    A: Tensor
    B: Tensor
    center: Tensor | None
    shift: Tensor | None
    gate: Tensor | None

    def __init__(
        self,
        A: Tensor,
        B: Tensor,
        center: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        axis: int = -1,
    ) -> None:
        tensors = {"A": A, "B": B, "center": center, "shift": shift, "gate": gate}
        super().__init__(tensors, {"axis": axis})
        self.axis = axis

    def forward(self, h: Tensor) -> Tensor:
        if self.gate is None or h.dim() == 2:
            return self._edit(h, self.gate)
        scores = self.scores(h)
        assert scores is not None
        gated = scores >= 1
        if not h.is_cpu or observed(h):  # the others cannot afford to branch on data
            return torch.where(gated.reshape(-1, *[1] * (h.dim() - 1)), self._edit(h, None), h)
        count = sum(gated.tolist())
        if count in (0, len(h)):
            return self._edit(h, None) if count else h
        return h.index_put((gated,), self._edit(h[gated], None))

    def scores(self, h: Tensor) -> Tensor | None:
        gate, center = self.gate, self.center
        if gate is None:
            return None
        positions = [axis for axis in range(1, h.dim()) if axis != self.axis % h.dim()]
        pooled = h.mean(positions, dtype=working_dtype(h)) if positions else h.to(working_dtype(h))
        return ((pooled if center is None else pooled - center) * gate).sum(1)

    def _edit(self, h: Tensor, gate: Tensor | None) -> Tensor:
        threshold = 0.0 if gate is None else 1.0
        operands = (self.A, self.B, self.center, self.shift, gate)
        turned = self.axis not in (-1, h.dim() - 1)
        rows = h.movedim(self.axis, -1) if turned else h
        rows = edit(rows, *operands, None, 1.0, threshold, False, 0.0)
        return rows.movedim(-1, self.axis) if turned else rows
