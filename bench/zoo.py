"""Data splits and trained models for the benchmarks, cached on disk.

FASTFORGET_DATA is the folder that holds the data sets; see docs/benchmarks.md.
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import fastforget as ff
from fastforget import triggers
from fastforget.experiments import datasets, models, training
from fastforget.experiments.datasets import CACHE, Labelled

TRIGGERS: dict[str, triggers.Trigger] = {
    "patch": triggers.Patch(),
    "blend": triggers.Blend(),
    "sinusoid": triggers.Sinusoid(),
    "warp": triggers.Warp(),
}
EPOCHS = {"cifar10": 7, "fashion": 3}
HELD_OUT = 5000


class Splits(NamedTuple):
    train: Labelled
    validation: Labelled
    test: Labelled


@functools.cache
def splits(name: str) -> Splits:
    """The last 5,000 training images are kept out of training, for fitting and tuning."""
    folder = os.environ.get("FASTFORGET_DATA")
    train, test = datasets.load(name, Path(folder) if folder else None)
    return Splits(train.take(slice(-HELD_OUT)), train.take(slice(-HELD_OUT, None)), test)


def cached(key: str, model: nn.Module, fit: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """`fit(model)`, run once and then read from the cache."""
    path = CACHE / f"{key}.pt"
    if not path.exists():
        start = time.perf_counter()
        weights = fit(model).state_dict()
        print(f"trained {key} in {time.perf_counter() - start:.0f} s", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(weights, path)
    model.load_state_dict(torch.load(path))
    return model.to(memory_format=torch.channels_last).eval()


def backdoored(dataset: str, trigger: str | None) -> nn.Module:
    """A model trained with 10% of its data poisoned; for `None`, retrained without that 10%."""
    train = splits(dataset).train

    def fit(model: nn.Module) -> nn.Module:
        if trigger is None:
            data = tuple(train.take(slice(len(train.labels) // 10, None)))
        else:
            data = training.poison(*train, TRIGGERS[trigger])
        return training.train(model, *data, epochs=EPOCHS[dataset])

    torch.manual_seed(0)
    model = models.small_resnet(train.inputs.shape[1])
    return cached(f"{dataset}-{trigger or 'retrained'}", model, fit)


MEMORISED, FORGOTTEN, MEMORISING_EPOCHS = 10_000, 1000, 20


def train_to_memorise(model: nn.Module, data: Labelled, seed: int = 0) -> nn.Module:
    return training.train(model, *data, epochs=MEMORISING_EPOCHS, seed=seed)


def memorised(start: int = 0, stop: int = MEMORISED, seed: int = 0) -> nn.Module:
    """A model trained on a slice of CIFAR-10 until it knows every image."""
    data = splits("cifar10").train.take(slice(start, stop))
    torch.manual_seed(seed)
    key = f"cifar10-memorised-{start}-{stop}-{seed}"
    return cached(key, models.small_resnet(), lambda model: train_to_memorise(model, data, seed))


def memorised_request() -> tuple[Labelled, Labelled, Labelled]:
    """What `memorised()` is to forget and to retain, and a holdout."""
    train, validation, _ = splits("cifar10")
    parts = slice(FORGOTTEN), slice(FORGOTTEN, MEMORISED)
    return train.take(parts[0]), train.take(parts[1]), validation.take(slice(1000))


POISONERS, PATTERN = [0, 1], training.checkerboard(5)
RECIPE = {"lr": 0.05, "weight_decay": 5e-4, "progress": False}
ROUNDS = {"mnist": 16, "cifar10": 19}


def clients(dataset: str, partition: str) -> list[Labelled]:
    """Twenty, of which two hold a triggered copy of each of their images as well."""
    train = splits(dataset).train
    parts = (
        ff.partition.iid(len(train.labels), 20)
        if partition == "iid"
        else ff.partition.dirichlet(train.labels, 20)
    )
    found = [train.take(part) for part in parts]
    return [
        training.with_triggered_copies(own, PATTERN) if i in POISONERS else own
        for i, own in enumerate(found)
    ]


def federated(dataset: str, partition: str, poisoned: bool) -> nn.Module:
    def fit(model: nn.Module) -> nn.Module:
        data = clients(dataset, partition)[0 if poisoned else len(POISONERS) :]
        fed = ff.Federation(model.to(memory_format=torch.channels_last), data, **RECIPE)
        fed.train(16)
        if poisoned:  # on CIFAR-10 the backdoor takes only once the poisoners overstate their data
            fed.weights = [
                len(own.labels) * (4 if i in POISONERS else 1) for i, own in enumerate(data)
            ]
        return fed.train(ROUNDS[dataset] - 16)

    torch.manual_seed(0)
    model = models.lenet5() if dataset == "mnist" else models.small_resnet()
    return cached(
        f"fed-{dataset}-{partition}-{'poisoned' if poisoned else 'retrained'}", model, fit
    )


def attempt(job: Callable[..., ff.Result], *arguments: object, **keywords: object) -> ff.Result:
    """A failed default is measured like any other result."""
    try:
        return job(*arguments, **keywords)
    except ff.UnlearningFailed as failure:
        return failure.result


def adult(with_sex: bool) -> nn.Module:
    inputs, labels = splits("adult").train

    def fit(model: nn.Module) -> nn.Module:
        if with_sex:
            return training.train(model, inputs, labels, epochs=10)
        training.train(
            model, inputs.index_fill(1, torch.tensor(datasets.ADULT_SEX), 0), labels, epochs=10
        )
        model[0].weight.data[:, datasets.ADULT_SEX] = 0
        return model

    torch.manual_seed(0)
    return cached(
        f"adult-{'original' if with_sex else 'retrained'}", models.mlp(inputs.shape[1]), fit
    )
