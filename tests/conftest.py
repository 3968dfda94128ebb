import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch import nn

import fastforget as ff
from fastforget.experiments import datasets, models, training
from fastforget.experiments.datasets import Labelled

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

torch.set_num_threads(1)  # trained models, and so the figures asserted, vary with the thread count
settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("FASTFORGET_EXAMPLES", "40")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Fashion(NamedTuple):
    train: Labelled
    calibration: Labelled
    test: Labelled


class Backdoor(NamedTuple):
    model: nn.Module
    trigger: ff.triggers.Trigger


@pytest.fixture(scope="session")
def fashion():
    data = datasets.fashion_sample()
    return Fashion(*(data.take(slice(*part)) for part in [(4000,), (4000, 5000), (5000, None)]))


def trained(inputs, labels):
    torch.manual_seed(0)
    return training.train(models.small_resnet(1, width=8), inputs, labels, epochs=4, batch_size=64)


@pytest.fixture(scope="session")
def backdoor(fashion):
    trigger = ff.triggers.Patch()
    return Backdoor(trained(*training.poison(*fashion.train, trigger)), trigger)


@pytest.fixture(scope="session")
def blended(fashion):
    trigger = ff.triggers.Blend()
    return Backdoor(trained(*training.poison(*fashion.train, trigger)), trigger)


@pytest.fixture(scope="session")
def clean_model(fashion):
    return trained(*fashion.train)


@pytest.fixture(scope="session")
def gated(backdoor, fashion):
    method = ff.Restore(gated=True)
    return ff.remove_trigger(backdoor.model, fashion.calibration, backdoor.trigger, method=method)


class Memorised(NamedTuple):
    model: nn.Module
    retrained: nn.Module
    forget: Labelled
    retain: Labelled
    holdout: Labelled
    test: Labelled


def noisy_blobs(count):
    """Classes overlap, so a model that is right on all its training data has memorised it."""
    labels = torch.randint(4, (count,))
    return Labelled(torch.randn(count, 40) + 1.7 * torch.eye(4, 40)[labels], labels)


def overfit(inputs, labels):
    return training.train(models.mlp(40, 4, 128), inputs, labels, epochs=40)


@pytest.fixture(scope="session")
def memorised():
    torch.manual_seed(0)
    train, holdout, test = noisy_blobs(2000), noisy_blobs(1000), noisy_blobs(2000)
    forget, retain = train.take(slice(300)), train.take(slice(300, None))
    return Memorised(overfit(*train), overfit(*retain), forget, retain, holdout, test)


def census(count):
    """Column 0 is a binary feature that matters, and that column 1 partly reveals."""
    x = torch.randn(count, 6)
    x[:, 0] = torch.rand(count) < 0.4
    x[:, 1] += 1.5 * x[:, 0]
    return Labelled(x, (0.7 * x[:, 0] + x[:, 1] + 2 * x[:, 2] + torch.randn(count) > 1).long())


@pytest.fixture(scope="session")
def tabular():
    torch.manual_seed(0)
    train, test = census(4000), census(2000)
    return training.train(models.mlp(6), *train, epochs=5), train, test
