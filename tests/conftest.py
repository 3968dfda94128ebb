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
