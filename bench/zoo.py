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

from fastforget import triggers
from fastforget.experiments import datasets, models, training
from fastforget.experiments.datasets import Labelled

CACHE = Path(os.environ.get("FASTFORGET_CACHE", Path.home() / ".cache/fastforget"))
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
    root = Path(os.environ.get("FASTFORGET_DATA", "data"))
    read, folder = {
        "cifar10": (datasets.read_parquet, "cifar10"),
        "mnist": (datasets.read_idx, "MNIST/raw"),
        "fashion": (datasets.read_idx, "FashionMNIST/raw"),
    }[name]
    train, test = read(root / folder, "train"), read(root / folder, "test")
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


MEMORISED, FORGOTTEN = 10_000, 1000


def train_to_memorise(model: nn.Module, data: Labelled, seed: int = 0) -> nn.Module:
    return training.train(model, *data, epochs=20, seed=seed)


def memorised(start: int = 0, stop: int = MEMORISED, seed: int = 0) -> nn.Module:
    """A model trained on a slice of CIFAR-10 until it knows every image."""
    data = splits("cifar10").train.take(slice(start, stop))
    torch.manual_seed(seed)
    key = f"cifar10-memorised-{start}-{stop}-{seed}"
    return cached(key, models.small_resnet(), lambda model: train_to_memorise(model, data, seed))
