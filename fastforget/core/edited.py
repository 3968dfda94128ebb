"""Attaches edits to a model so that no way of saving it can drop them unnoticed.

An edit wraps its layer, which renames that layer's weights. A state_dict of the repaired model
therefore does not fit the plain architecture, where a hook would have vanished in silence.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fastforget.core.models import private_copy
from fastforget.core.sites import change_arguments, change_first


class Attachment(nn.Module):
    """An edit that can be rebuilt from its buffers and settings, which are its keywords."""

    def __init__(self, tensors: dict[str, Tensor | None], settings: dict[str, Any]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            own = None if tensor is None else tensor.detach().float().contiguous().clone()
            self.register_buffer(name, own)
        self.settings = settings

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def scores(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """For `forward`'s arguments, a score an example that is 1 or more where the gate opens."""
        return None

    def _apply(self, fn: Any, recurse: bool = True) -> "Attachment":
        # Follow the model's device but not its dtype: a gate rounded to 16 bits drifts.
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)


class Seal:
    """Remembers the weights that an edit was fitted to, and notices when they have moved."""

    DRIFT = 0.01  # above the rounding of a cast to bfloat16

    def __init__(self, model: nn.Module) -> None:
        self.weights = [weight for weight in model.parameters() if weight.numel()]
        self.samples = [self._sample(weight) for weight in self.weights]
        self.checked = -1

    @staticmethod
    def _sample(weight: Tensor) -> Tensor:
        spread = torch.linspace(0, weight.numel() - 1, 64, dtype=torch.float64).long()
        return weight.detach().take(spread.to(weight.device)).to("cpu", torch.float32)

    def check(self) -> None:
        writes = sum([0 if weight.is_inference() else weight._version for weight in self.weights])
        if writes == self.checked:
            return
        for weight, sample in zip(self.weights, self.samples, strict=True):
            if (self._sample(weight) - sample).norm() > self.DRIFT * sample.norm() + 1e-6:
                raise RuntimeError(
                    "the weights have changed since this edit was fitted, so it no longer holds. "
                    "Fit it again: ff.remove_trigger(ff.remove_edits(model), data, trigger)"
                )
        self.checked = writes


class Edited(nn.Module):
    """A layer with an edit on its "input", on its "output", or "around" it."""

    def __init__(self, inner: nn.Module, edit: Attachment, side: str) -> None:
        super().__init__()
        self.inner, self.edit, self.side = inner, edit, side
        self.seal: Seal | None = None
        self.train(inner.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not tracing and self.seal is not None and not self.training:
            self.seal.check()
        if self.side == "around":
            return self.edit(self.inner, *args, **kwargs)
        if self.side == "output":
            return change_first(self.inner(*args, **kwargs), self.edit)
        args, kwargs = change_arguments(args, kwargs, self.edit)
        return self.inner(*args, **kwargs)

    def train(self, mode: bool = True) -> "Edited":
        if self.seal is not None:
            self.seal.checked = -1  # fused optimisers do not count their writes
        return super().train(mode)

    @property
    def wrapped_type(self) -> type[nn.Module]:
        return self.inner.wrapped_type if isinstance(self.inner, Edited) else type(self.inner)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "inner":
                raise
            return getattr(self.inner, name)


def replace_module(model: nn.Module, name: str, new: nn.Module) -> nn.Module:
    """Returns the root, which is `new` itself if `name` is empty."""
    if not name:
        return new
    old = model.get_submodule(name)
    for parent in list(model.modules()):
        for key, child in parent._modules.items():
            if child is old:  # a model may hold one layer under several names
                parent._modules[key] = new
    return model


def attach(model: nn.Module, name: str, edit: Attachment, side: str) -> nn.Module:
    return replace_module(model, name, Edited(model.get_submodule(name), edit, side))


def edits_of(model: nn.Module) -> list[tuple[str, Edited]]:
    """Outermost first, which is the order in which `attach` can rebuild them."""
    return [(name, module) for name, module in model.named_modules() if isinstance(module, Edited)]


def _refuse_save_pretrained(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "save_pretrained cannot store an edit, and the backdoor would return on loading. "
        "Use result.save(folder) and ff.load(folder, model), or torch.export."
    )


def fitted_edits(model: nn.Module) -> list[Edited]:
    """Those that depend on the weights, which an edit of the model's own input does not."""
    return [
        e
        for name, e in edits_of(model)
        if e.side != "input" or set(name.split(".")) - {"", "inner"}
    ]


def seal(model: nn.Module) -> nn.Module:
    """Ties the model's edits, if it has any, to its present weights."""
    for number, edited in enumerate(fitted_edits(model)):
        edited.seal = None if number else Seal(model)
    if edits_of(model):
        for module in model.modules():
            if hasattr(type(module), "save_pretrained") and edits_of(module):
                vars(module)["save_pretrained"] = _refuse_save_pretrained
        if hasattr(model, "save_pretrained"):
            vars(model)["save_pretrained"] = _refuse_save_pretrained
    return model


def without_edits(
    model: nn.Module, *, share_weights: bool = False, only_fitted: bool = False
) -> nn.Module:
    model = private_copy(model, share_weights=share_weights)
    fitted = fitted_edits(model)
    for name, edited in reversed(edits_of(model)):
        if edited in fitted or not only_fitted:
            model = replace_module(model, name, edited.inner)
    for module in model.modules():
        if vars(module).get("save_pretrained") is _refuse_save_pretrained:
            del module.save_pretrained
    return model


def remove_edits(model: nn.Module) -> nn.Module:
    """A copy without its attached trigger edits. Changed weights and erased columns stay."""
    return seal(without_edits(model, only_fitted=True))
