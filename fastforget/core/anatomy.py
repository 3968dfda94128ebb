"""Finds the head and the trunk of any classifier by watching one forward pass."""

import difflib
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastforget.core.batches import Batch
from fastforget.core.models import call, read_logits
from fastforget.core.sites import Change, Site, tapped

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _matrices(module: nn.Module) -> int:
    return sum(weight.dim() > 1 for weight in module.parameters())


class Anatomy:
    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        # Three examples, because few other dimensions of a feature tensor are ever 3 long.
        self.probe = batch[torch.arange(3) % len(batch)]
        self.events: list[tuple[Site, torch.Size]] = []

        def note(site: Site) -> Change:
            def record(features: Tensor) -> Tensor:
                self.events.append((site, features.shape))
                return features

            return record

        sites = [
            Site(name, side)
            for name, module in self.modules.items()
            for side in ("input", "output")
            if not isinstance(module, torch.jit.ScriptModule)
        ]
        with torch.no_grad(), tapped(model, {site: note(site) for site in sites}):
            self.classes = read_logits(call(model, self.probe.inputs)).shape[1]
        self.visits = Counter(site for site, _ in self.events)
        self.shapes = dict(self.events)

    def head(self) -> Site:
        """The input of the last layer with a weight matrix."""
        for site, _ in reversed(self.events):
            module = self.modules[site.module]
            own = site.module and any(w.dim() > 1 for w in module.parameters(recurse=False))
            if (
                site.side == "input"
                and (own or isinstance(module, nn.Linear))
                and self._usable(site)
            ):
                return self._oriented(site)
        raise ValueError(
            "found no layer to edit: the model must call a submodule with weights, such as "
            "nn.Linear, once a pass, and must not be TorchScript"
        )

    def trunk(self) -> list[Site]:
        """The inputs of the blocks between the first layer and the head, in the order they run."""
        blocks, head = set(self._blocks("", self.model)), self.head()
        found, started = [], False
        for site, _ in self.events:
            if site.module == head.module:
                break
            inside_head = head.module.startswith(site.module + ".")
            if started and site.side == "input" and site.module in blocks and not inside_head:
                found += [self._oriented(site)] if self._usable(site) else []
            started |= site.side == "output" and site.module in blocks
        return found

    def named(self, layer: str) -> Site:
        """A module's output, or its input for "name:input". The head's name means its input."""
        name, _, side = layer.partition(":")
        if name not in self.modules or not name or side not in ("", "input", "output"):
            near = difflib.get_close_matches(name, self.modules, 5, 0.4)
            names = near or [site.module for site in [*self.trunk()[-4:], self.head()]]
            raise ValueError(
                f"layer {layer!r} is not in the model; near matches: {', '.join(names)}"
            )
        if not side and name == self.head().module:
            return self.head()
        site = Site(name, side or "output")
        if not self._usable(site):
            raise ValueError(
                f"layer {layer!r} must give features with one row an example, once a pass; "
                f"it gave {self.visits[site]}, shaped {list(self.shapes.get(site, ()))} "
                "for 3 examples"
            )
        return self._oriented(site)

    def shape(self, site: Site) -> torch.Size:
        return self.shapes[Site(site.module, site.side)]

    def _usable(self, site: Site) -> bool:
        return self.visits[site] == 1 and self.shapes[site][0] == len(self.probe)

    def _blocks(self, name: str, module: nn.Module) -> Iterator[str]:
        """Opens lists and wrappers, and leaves residual blocks whole."""
        most = max(2, 0.6 * _matrices(self.model))
        for part, child in module.named_children():
            path = f"{name}.{part}" if name else part
            if isinstance(child, _LISTS) or _matrices(child) > most:
                yield from self._blocks(path, child)
            elif _matrices(child):
                yield path

    def _oriented(self, site: Site) -> Site:
        """The next layer that reads the features tells where their channels are."""
        shape = self.shapes[site]
        axis = 1 if len(shape) > 3 else -1
        for later, _ in self.events[[event for event, _ in self.events].index(site) :]:
            reader = self.modules[later.module]
            if later.side == "input" and isinstance(reader, CONVOLUTIONS):
                axis = 1 if reader.in_channels == shape[1] else axis
                break
            if later.side == "input" and isinstance(reader, nn.Linear):
                axis = -1 if reader.in_features == shape[-1] else axis
                break
        return Site(site.module, site.side, axis if len(shape) > 2 else -1)
