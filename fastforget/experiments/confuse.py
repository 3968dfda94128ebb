"""CONFUSE's Figures 2 to 4 and Table II."""

import copy
import functools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

import fastforget as ff
from fastforget import baselines
from fastforget.experiments import training
from fastforget.experiments.datasets import ADULT_SEX, Labelled
from fastforget.experiments.study import Row, Scale, Study, backdoor_figures, backdoor_score

DATASETS = ("mnist", "cifar10", "adult")
SEEDS = {"default": 1, "paper": 5}
CLIENTS, ATTACKERS, LEAVERS = 20, 2, 4
# The paper says only "3 x 3 pixel pattern". On CIFAR-10 a grey one takes far more rounds to learn.
_TRIGGERS = {"mnist": training.checkerboard(3), "cifar10": ff.triggers.Patch(3, (2, 2), (1, 0, 1))}
_MODELS = {"mnist": "lenet5", "cifar10": "resnet18", "adult": "mlp"}


def scale(name: str, dataset: str) -> Scale:
    if name == "paper":  # which gives the rounds, but no recipe
        return Scale(
            None, None, 50 if dataset == "adult" else 100, {"lr": 0.02}, 4000, repair_rounds=10
        )
    return {
        "mnist": Scale(20_000, None, 12, {"lr": 0.05}, 2000, attack_rounds=8),
        "cifar10": Scale(
            2000,
            1500,
            1,
            {"lr": 0.02, "batch_size": 50},
            attack_rounds=6,
            warm_start=15_000,
            repair_rounds=1,
        ),
        "adult": Scale(None, None, 10, {"lr": 0.02}),
    }[dataset]


def _clients(train: Labelled) -> list[Labelled]:
    return [train.take(part) for part in ff.partition.iid(len(train.labels), CLIENTS)]


def _methods(study: Study, fed: ff.Federation, start: nn.Module) -> dict[str, Sequence[Any]]:
    rounds, local = study.scale.repair_rounds, partial(ff.Sgd, momentum=0.0, batch_size=64)
    rates = (0.003, 0.03) if study.dataset == "cifar10" else (0.001, 0.01, 0.1)
    return {
        "retrain": [baselines.Retrain(start=start)],
        "Goldfish": [baselines.Goldfish(-(-fed.rounds // 2), fed.recipe, start=start)],
        "PGD": [baselines.PGD(stop_at=stop, rounds=rounds) for stop in (0.12, 0.55)],
        "CONFUSE": [ff.Confuse(local=local(lr=lr)) for lr in rates],
        "fastforget": ["auto"],
    }


def _backdoor(study: Study) -> None:
    train, validation, test = study.load(resnet=False)
    clients, attackers, trigger = _clients(train), list(range(ATTACKERS)), _TRIGGERS[study.dataset]
    clients[:ATTACKERS] = [
        training.with_triggered_copies(own, trigger) for own in clients[:ATTACKERS]
    ]
    if study.scale.warm_start:  # in so few rounds, an attacker needs more local steps than that
        repeated = (Labelled(*(torch.cat([x] * 4) for x in own)) for own in clients[:ATTACKERS])
        clients[:ATTACKERS] = list(repeated)
    start = study.first_model(_MODELS[study.dataset], train.inputs[0])
    fed = study.federation("poisoned", start, clients, attackers)
    study.plant(fed, [len(client.labels) for client in clients], ATTACKERS, trigger, validation)

    figures = partial(backdoor_figures, test=test, trigger=trigger)
    study.record("figures 2 and 3", "original", partial(figures, fed.model))
    study.compare(
        "figures 2 and 3",
        lambda method: fed.fork().forget(clients=attackers, method=method),
        _methods(study, fed, start),
        backdoor_score(validation, trigger),
        figures,
    )


def _leaky(study: Study) -> tuple[Scale, tuple[Labelled, Labelled, Labelled]]:
    """A scale and data on which the model overfits, and so leaks, in little time."""
    if study.scale.examples is None:
        return study.scale, study.load(resnet=False)
    if study.dataset == "cifar10":  # averaging slows memorising, so the leavers get half the weight
        weights = [CLIENTS / LEAVERS - 1] * LEAVERS + [1] * (CLIENTS - LEAVERS)
        recipe = {"lr": 0.03, "epochs": 3, "batch_size": 40, "weights": weights}
        own = Scale(800, 1000, 6, recipe, 1500, warm_start=study.scale.warm_start)
        return own, study.load(False, own)
    own = Scale(1000, 1000, 60, {"lr": 0.05, "epochs": 5}, 1500)
    parts, generator = study.load(False, own), torch.Generator().manual_seed(study.seed)
    for _, labels in parts:  # LeNet-5 generalises too well to leak unless some labels are wrong
        labels[::4] = torch.randint(10, labels[::4].shape, generator=generator)
    return own, parts


def _membership(study: Study) -> None:
    own, (train, validation, test) = _leaky(study)
    clients, leaving, kind = _clients(train), list(range(LEAVERS)), _MODELS[study.dataset]
    start = study.first_model(kind, train.inputs[0])
    fed = study.federation(f"overfitted on {len(train.labels)}", start, clients, leaving, own)
    forget, retain = (
        Labelled(*map(torch.cat, zip(*part, strict=True)))
        for part in (clients[:LEAVERS], clients[LEAVERS:])
    )
    holdout, pool = validation.take(slice(500)), validation.take(slice(500, None))

    def fit_shadow(data: Dataset[Any]) -> nn.Module:
        inputs, labels = torch.utils.data.default_collate(list(data))  # type: ignore[call-overload]
        epochs = 2 if own.warm_start else 6 if kind == "resnet18" else 60
        return training.train(
            copy.deepcopy(start), inputs, labels, epochs=epochs, lr=0.03, batch_size=50
        )

    shadows = functools.cache(lambda: ff.train_shadows(fit_shadow, pool, 4))

    def figures(model: nn.Module) -> Row:
        report = ff.audit(model, test, forget=forget, retain=retain, shadows=shadows())
        names = (
            "clean accuracy",
            "forget accuracy",
            "loss attack accuracy",
            "shadow attack accuracy",
            "loss attack AUC",
        )
        return {name: report.value(name) for name in names}

    def job(method: Any) -> ff.Result:
        if isinstance(method, baselines.PGD):  # which forgets only whole clients
            return fed.fork().forget(clients=leaving, holdout=holdout, method=method)
        samples = {index: range(len(clients[index].labels)) for index in leaving}
        return fed.fork().forget(samples=samples, holdout=holdout, method=method)

    def score(model: nn.Module) -> float:
        report = ff.audit(model, holdout, forget=forget)
        return abs(report.value("loss attack AUC") - 50) - report.value("clean accuracy")

    study.record("figure 4", "original", partial(figures, fed.model))
    study.compare("figure 4", job, _methods(study, fed, start), score, figures)


def _bias(study: Study) -> None:
    train, validation, test = study.load(resnet=False)
    start = study.first_model("mlp", train.inputs[0])
    fed = study.federation("trained", start, _clients(train), ())

    def figures(model: nn.Module) -> Row:
        report = ff.audit(model, test, columns=ADULT_SEX)
        rates = {
            f"{rate} {name}": report.value(f"{rate}, feature = {value}")
            for rate in ("TPR", "FPR")
            for name, value in (("male", 1), ("female", 0))
        }
        names = (
            "clean accuracy",
            "predictions that flip with the feature",
            "probe AUC, last features",
        )
        return rates | {name: report.value(name) for name in names}

    def score(model: nn.Module) -> float:
        report = ff.audit(model, validation, columns=ADULT_SEX)
        return report.value("predictions that flip with the feature") - report.value(
            "clean accuracy"
        )

    def job(method: Any) -> ff.Result:
        return fed.fork().forget(columns=[ADULT_SEX], method=method)

    every = _methods(study, fed, start)
    methods = {name: every[name] for name in ("retrain", "CONFUSE", "fastforget")}
    study.record("table II", "original", partial(figures, fed.model))
    study.compare("table II", job, methods | {"fastforget, LEACE": ["leace"]}, score, figures)


def run(study: Study) -> None:
    for part in (_bias,) if study.dataset == "adult" else (_backdoor, _membership):
        part(study)
