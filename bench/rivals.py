"""The default against each rival that suits a task. A rival's setting is the one closest to
retraining on validation data, and its time is that of that setting alone."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

import fastforget as ff
from bench import zoo
from bench.timing import Row, cpu_seconds, record
from fastforget.baselines import (
    PGD,
    SSD,
    FedCDP,
    FedOSD,
    FedRecovery,
    Ferrari,
    FineTune,
    Goldfish,
    NegGradPlus,
    SalUn,
)
from fastforget.experiments import datasets, models, training
from fastforget.experiments.datasets import Labelled

Grid = Mapping[str, Sequence[Any]]
Job = Callable[..., ff.Result]
Audit = Callable[[nn.Module, Labelled], ff.Report]


def _timed(job: Job, setting: Any) -> tuple[nn.Module, float]:
    """Short jobs get the least of three times, so that none pays for a first import."""
    run = partial(zoo.attempt, job, method=setting)
    result, seconds = cpu_seconds(run)
    again = [cpu_seconds(run)[1] for _ in range(2 if seconds < 3 else 0)]
    return result.model, min([seconds, *again])


def contest(task: str, dataset: str, job: Job, grid: Grid, audit: Audit) -> list[Row]:
    data, rows = zoo.splits(dataset), []
    validation = data.validation.take(slice(-2000, None))  # the first 1,000 are the methods' own
    for name, settings in {"auto": ["auto"], **grid}.items():
        tried = []
        for setting in settings:
            with contextlib.suppress(ff.ClientError):  # it diverged
                model, seconds = _timed(job, setting)
                tried.append((audit(model, validation).gap, seconds, model))
        if tried:
            _, seconds, model = min(tried, key=lambda entry: entry[0])
            row = {"task": task, "dataset": dataset, "model": name}
            row |= {"gap": audit(model, data.test).gap, "cpu_seconds": seconds}
            rows.append(row | {"settings_tried": len(settings)})
            print(rows[-1], "validation gaps:", [round(entry[0], 2) for entry in tried], flush=True)
    return rows


def _training_rivals(epochs: int, rates: Sequence[float], batch_size: int = 128) -> Grid:
    recipes = [ff.Sgd(epochs, lr, batch_size, weight_decay=5e-4) for lr in rates]
    return {
        "finetune": [FineTune(1, recipe) for recipe in recipes],
        "salun": [SalUn(recipe) for recipe in recipes],
        "neggrad+": [NegGradPlus(beta, recipes[0]) for beta in (0.95, 0.99)],
        "ssd": [SSD(alpha) for alpha in (1.5, 2.5, 4, 10)],
        "confuse": [
            ff.Confuse(local=ff.Sgd(1, lr, 64, 0.0)) for lr in (1e-5, 1e-4, 3e-4, 1e-3, 1e-2)
        ],
    }


def trigger() -> list[Row]:
    model, patch = zoo.backdoored("fashion", "patch"), zoo.TRIGGERS["patch"]
    job = partial(
        ff.remove_trigger, model, zoo.splits("fashion").validation.take(slice(1000)), patch
    )
    grid = {
        "instantforget": [
            ff.InstantForget(rank, basis=basis) for rank in (1, 2) for basis in ("pca", "fisher")
        ],
        "fedcdp": [FedCDP(share, 5) for share in (0.05, 0.2)],
        "ferrari": [Ferrari(lr, 8) for lr in (1e-5, 1e-4, 1e-3)],
        **{
            name: settings
            for name, settings in _training_rivals(5, (0.005, 0.05)).items()
            if name != "confuse"
        },
    }
    audit = partial(
        ff.audit, trigger=patch, target=0, retrained=zoo.backdoored("fashion", None), variants=False
    )
    return contest("trigger", "fashion", job, grid, audit)


def clients() -> list[Row]:
    data = zoo.clients("mnist", "iid")
    torch.manual_seed(0)
    model = models.lenet5().to(memory_format=torch.channels_last)
    fed = ff.Federation(
        model, data, history=zoo.POISONERS, checkpoint=zoo.CACHE / "fed-with-history", **zoo.RECIPE
    )
    fed.train(zoo.ROUNDS["mnist"] - fed.rounds)
    local = ff.Sgd(1, 0.02, 64)
    grid = {
        "confuse": [
            ff.Confuse(others_train=False, recovery=2, local=ff.Sgd(1, lr, 64, 0.0))
            for lr in (1e-3, 1e-2)
        ],
        "finetune": [FineTune(3, ff.Sgd(1, 0.1, 64, weight_decay=5e-3))],
        "fedcdp": [FedCDP(share, 2) for share in (0.1, 0.3)],
        "fedrecovery": [FedRecovery(scale=scale) for scale in (1, 2, 4, 8, 16)],
        "ferrari": [Ferrari(lr, 4, mask=zoo.PATTERN.mask(data[0].inputs)) for lr in (1e-5, 1e-4)],
        "goldfish": [Goldfish(3)],
        "pgd": [PGD(stop_at=stop, rounds=1) for stop in (0.12, 0.55)],
        "salun": [SalUn(local, rounds=2)],
        "ssd": [SSD(alpha) for alpha in (1.5, 2, 3, 4, 6)],
        "neggrad+": [NegGradPlus(beta, local) for beta in (0.9, 0.99)],
        "fedosd": [FedOSD(3, 1, ff.Sgd(1, lr, 200, 0.0)) for lr in (0.01, 0.05)],
    }
    audit = partial(
        ff.audit,
        trigger=zoo.PATTERN,
        target=0,
        retrained=zoo.federated("mnist", "iid", False),
        variants=False,
    )
    return contest(
        "clients",
        "mnist",
        lambda method: fed.fork().forget(clients=zoo.POISONERS, method=method),
        grid,
        audit,
    )


def samples() -> list[Row]:
    forget, retain, holdout = zoo.memorised_request()
    job = partial(ff.forget, zoo.memorised(), forget, retain, holdout=holdout)
    audit = partial(
        ff.audit,
        forget=forget,
        retain=retain.take(slice(2000)),
        retrained=zoo.memorised(zoo.FORGOTTEN, seed=1),
    )
    grid = {**_training_rivals(5, (0.013, 0.04, 0.1)), "goldfish": [Goldfish(5)]}
    return contest("samples", "cifar10", job, grid, audit)


def one_class() -> list[Row]:
    train = zoo.splits("mnist").train.take(slice(20_000))
    torch.manual_seed(0)
    original, retrained = (
        zoo.cached(
            f"mnist-{name}",
            models.lenet5(),
            lambda model, own=own: training.train(model, *own, epochs=4),
        )
        for name, own in (("original", train), ("without-9", train.take(train.labels != 9)))
    )
    grid = {
        **_training_rivals(1, (0.01, 0.05)),
        "fedcdp": [FedCDP(share, 1) for share in (0.05, 0.2)],
    }
    return contest(
        "class",
        "mnist",
        partial(ff.forget_class, original, train, 9),
        grid,
        partial(ff.audit, classes=9, retrained=retrained),
    )


def feature() -> list[Row]:
    job = partial(ff.forget_feature, zoo.adult(True), zoo.splits("adult").train, datasets.ADULT_SEX)
    grid = {
        name: settings
        for name, settings in _training_rivals(2, (0.01, 0.1)).items()
        if name in ("finetune", "confuse")
    }
    grid["ferrari"] = [Ferrari(lr) for lr in (1e-5, 1e-4, 1e-3)]
    return contest(
        "feature",
        "adult",
        job,
        grid,
        partial(ff.audit, columns=datasets.ADULT_SEX, retrained=zoo.adult(False)),
    )


def main() -> None:
    record(
        "rivals",
        [row for task in (trigger, one_class, feature, clients, samples) for row in task()],
    )
