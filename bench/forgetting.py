"""The default method at client, sample, class and feature level, against retraining."""

import itertools

import torch

import fastforget as ff
from bench import zoo
from bench.remove_trigger import predict, quality
from bench.timing import Row, cpu_seconds, record
from fastforget.experiments import datasets, models, training


def client_level(dataset: str, partition: str) -> list[Row]:
    test, clients = zoo.splits(dataset).test, zoo.clients(dataset, partition)
    original, retrained = (
        zoo.federated(dataset, partition, poisoned) for poisoned in (True, False)
    )
    fed = ff.Federation(original, clients, **zoo.RECIPE)
    result, seconds = cpu_seconds(lambda: zoo.attempt(fed.forget, clients=zoo.POISONERS))
    staying = ff.Federation(retrained, clients[len(zoo.POISONERS) :], **zoo.RECIPE)
    retraining = zoo.ROUNDS[dataset] * cpu_seconds(lambda: staying.train(1))[1]
    before, after = (
        (predict(m, test.inputs) == test.labels).float() for m in (original, result.model)
    )
    worst = max(100 * float((before - after)[test.labels == label].mean()) for label in range(10))
    own = {
        "worst_class_loss": worst,
        "rounds": result.report.facts["rounds"],
        "times_faster": retraining / seconds,
    }
    return [
        {"task": "clients", "dataset": f"{dataset} {partition}", "model": name}
        | quality(model, test, zoo.PATTERN(test.inputs))
        | (own if name == "auto" else {})
        for name, model in (
            ("original", original),
            ("retrained", retrained),
            ("auto", result.model),
        )
    ]


def sample_level() -> list[Row]:
    data, original = zoo.splits("cifar10"), zoo.memorised()
    forget, retain, holdout = zoo.memorised_request()
    result, seconds = cpu_seconds(
        lambda: zoo.attempt(ff.forget, original, forget, retain, holdout=holdout)
    )
    retraining = (
        zoo.MEMORISING_EPOCHS
        * cpu_seconds(lambda: training.train(models.small_resnet(), *retain, epochs=1))[1]
    )
    retrained, again = (zoo.memorised(zoo.FORGOTTEN, seed=seed) for seed in (1, 2))
    rows = []
    for name, model in (("original", original), ("retrained again", again), ("auto", result.model)):
        report = ff.audit(model, data.test, forget=forget, retain=retain, retrained=retrained)
        figures = {
            "clean": "clean accuracy",
            "forget": "forget accuracy",
            "retain": "retain accuracy",
            "auc": "loss attack AUC",
        }
        row = {"task": "samples", "dataset": "cifar10", "model": name, "gap": report.gap}
        rows.append(row | {key: report.value(metric) for key, metric in figures.items()})
    rows[-1]["times_faster"] = retraining / seconds
    return rows


def class_level(dataset: str, label: int) -> list[Row]:
    data, original = zoo.splits(dataset), zoo.backdoored(dataset, None)
    result = zoo.attempt(ff.forget_class, original, data.train.take(slice(-10_000, None)), label)
    report = ff.audit(result, data.test, original=original, classes=label)
    return [
        {"task": f"class {label}", "dataset": dataset, "model": name}
        | {
            "clean": report.value("clean accuracy", column),
            "forget": report.value("forgotten class accuracy", column),
        }
        for name, column in (("original", "original"), ("auto", "unlearned"))
    ]


def feature_level() -> list[Row]:
    data, sex = zoo.splits("adult"), datasets.ADULT_SEX
    original, retrained = zoo.adult(with_sex=True), zoo.adult(with_sex=False)
    results = {
        name: ff.forget_feature(original, data.train, sex, method=name).model
        for name in ("auto", "leace")
    }
    rows = []
    for name, model in {"original": original, "retrained": retrained, **results}.items():
        report = ff.audit(model, data.test, columns=sex)
        figures = {
            "clean": "clean accuracy",
            "flips": "predictions that flip with the feature",
            "probe_auc": "probe AUC, last features",
        }
        for rate, (group, value) in itertools.product(("TPR", "FPR"), (("men", 1), ("women", 0))):
            figures[f"{rate.lower()}_{group}"] = f"{rate}, feature = {value}"
        rows.append(
            {"task": "sex", "dataset": "adult", "model": name}
            | {k: report.value(m) for k, m in figures.items()}
        )
    return rows


@torch.no_grad()
def main() -> None:
    rows = [
        row
        for case in itertools.product(zoo.ROUNDS, ("iid", "dirichlet"))
        for row in client_level(*case)
    ]
    rows += [
        *sample_level(),
        *class_level("cifar10", 3),
        *class_level("fashion", 6),
        *feature_level(),
    ]
    record("forgetting", rows)
