"""Changes to a model's weights and buffers, in a form that can be averaged."""

import itertools

import torch
from torch import Tensor, nn

from fastforget.core.cohort import Summary, prefixed, section
from fastforget.core.models import private_copy

Update = dict[str, Tensor]


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight appears once, which it does not in a state_dict."""
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: x.detach() for name, x in named if x.dtype != torch.bool}


def difference(after: nn.Module, before: nn.Module) -> Update:
    """Of the tensors that changed, in float32 or better."""
    update, old = {}, state_of(before)
    for name, new in state_of(after).items():
        if not torch.equal(new, old[name]):
            dtype = torch.promote_types(new.dtype, torch.float32)
            update[name] = new.to(dtype) - old[name].to(dtype)
    return update


def moved(model: nn.Module, update: Update, scale: float = 1.0) -> nn.Module:
    """A copy with `scale * update` added. Counters move by whole steps and stay integers."""
    model = private_copy(model)
    state = state_of(model)
    for name, step in update.items():
        step = step.to(state[name].device)
        if state[name].is_floating_point():
            state[name].add_(step, alpha=scale)
        else:
            state[name].add_((scale * step).round().to(state[name].dtype))
    return model


def weighted(update: Update, weight: float) -> Summary:
    """An answer whose sum over members `mean_update` can read. It overwrites `update`."""
    scaled = {name: step.mul_(weight) for name, step in update.items()}
    return prefixed("update", scaled) | {
        "weight": torch.tensor(weight, dtype=torch.float64),
        "senders": torch.tensor(1),
    }


def mean_update(total: Summary) -> Update:
    return {name: step / float(total["weight"]) for name, step in section(total, "update").items()}


def norm(update: Update) -> float:
    return sum(float(step.square().sum()) for step in update.values()) ** 0.5
