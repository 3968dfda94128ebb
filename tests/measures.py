"""Measurements made without the package's own audit, in percent."""

import copy
from typing import NamedTuple

import torch

from fastforget.core.models import logits_of


class Scores(NamedTuple):
    clean: float
    target_class: float
    attack: float
    recovered: float


def percent(hits):
    return 100 * hits.float().mean().item()


@torch.no_grad()
def predict(model, inputs):
    return logits_of(model, inputs).argmax(1)


def accuracy(model, data):
    return percent(predict(model, data[0]) == data[1])


def scores(model, test, trigger):
    inputs, labels = test
    clean, attacked = predict(model, inputs), predict(model, trigger(inputs))
    hits = (
        clean == labels,
        clean[labels == 0] == 0,
        attacked[labels != 0] == 0,
        attacked == labels,
    )
    return Scores(*map(percent, hits))


def assert_backdoor_removed(before, after, test, trigger):
    old, new = scores(before, test, trigger), scores(after, test, trigger)
    assert old.attack > 90
    assert new.attack < 8
    assert new.clean > old.clean - 1
    assert new.target_class > old.target_class - 5
    assert new.recovered > old.clean - 10, (old, new)


def snapshot(model):
    """Everything about a model that a job must leave alone."""
    return copy.deepcopy(
        (
            {name: x.tolist() for name, x in model.state_dict().items()},
            [
                (p.requires_grad, None if p.grad is None else p.grad.tolist())
                for p in model.parameters()
            ],
            [
                (type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
                for m in model.modules()
            ],
        )
    )
