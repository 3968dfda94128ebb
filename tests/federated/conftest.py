import pytest
import torch

import fastforget as ff
from fastforget.experiments import models, training
from fastforget.experiments.datasets import Labelled

TRIGGER = ff.triggers.Patch(3)


@pytest.fixture(scope="session")
def small(fashion):
    """Fashion-MNIST at 14 pixels, which a test can federate many times."""
    return [Labelled(torch.nn.functional.avg_pool2d(x, 2), y) for x, y in fashion]


def network():
    torch.manual_seed(0)
    layers = [
        torch.nn.Conv2d(1, 8, 3, stride=2),
        torch.nn.BatchNorm2d(8),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
    ]
    return torch.nn.Sequential(*layers, *models.mlp(288, 10))


def poisoned_clients(train, count):
    clients = [train.take(part) for part in ff.partition.iid(len(train.labels), count)]
    return [training.with_triggered_copies(clients[0], TRIGGER), *clients[1:]]


@pytest.fixture(scope="session")
def trained_federation(small):
    fed = ff.Federation(network(), poisoned_clients(small[0], 5), lr=0.03, history=[0])
    fed.train(8)
    return fed


@pytest.fixture
def fed(trained_federation):
    return trained_federation.fork()
