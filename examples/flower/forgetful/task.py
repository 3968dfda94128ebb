"""Three clients share some of Fashion-MNIST, and the first plants a backdoor."""

import torch
from torch import nn

import fastforget as ff
from fastforget.experiments import datasets, models, training

CLIENTS, TRIGGER = 3, ff.triggers.Patch()


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return models.lenet5()


def client_data(number: int) -> datasets.Labelled:
    own = datasets.fashion_sample().take(slice(1500 * number, 1500 * (number + 1)))
    return training.with_triggered_copies(own, TRIGGER) if number == 0 else own


def test_data() -> datasets.Labelled:
    return datasets.fashion_sample().take(slice(1500 * CLIENTS, None))
