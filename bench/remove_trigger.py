"""Quality and time of remove_trigger with defaults, from 1,000 held-out images."""

import torch
from torch import Tensor, nn

import fastforget as ff
from bench import zoo
from bench.timing import Row, race, record
from fastforget.experiments.datasets import Labelled

CALIBRATION = 1000


@torch.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(200)]).argmax(1)


def quality(model: nn.Module, test: Labelled, triggered: Tensor) -> Row:
    clean, attacked, target = (
        predict(model, test.inputs),
        predict(model, triggered),
        test.labels == 0,
    )
    hits = {
        "clean": clean == test.labels,
        "target_class": clean[target] == 0,
        "attack": attacked[~target] == 0,
        "recovered": attacked == test.labels,
    }
    return {name: 100 * hit.float().mean().item() for name, hit in hits.items()}


def measure(dataset: str, name: str) -> list[Row]:
    data, trigger = zoo.splits(dataset), zoo.TRIGGERS[name]
    model, images = zoo.backdoored(dataset, name), data.validation.inputs[:CALIBRATION]
    suspects = trigger(data.validation.inputs[CALIBRATION : CALIBRATION + 50])
    test = data.test
    triggered, both = trigger(test.inputs), torch.cat([images, trigger(images)])
    jobs = {
        "auto": lambda: zoo.attempt(ff.remove_trigger, model, images, trigger),
        "instantforget": lambda: zoo.attempt(
            ff.remove_trigger, model, images, trigger, method="instantforget"
        ),
        "50 suspects": lambda: zoo.attempt(ff.remove_trigger, model, images, suspects=suspects),
        "clean only": lambda: zoo.attempt(ff.remove_trigger, model, images),
    }
    seconds = race(jobs | {"forward": lambda: predict(model, both)}, rounds=3)
    case = {"dataset": dataset, "trigger": name}
    rows = [
        case | {"model": label} | quality(other, test, triggered)
        for label, other in (("original", model), ("retrained", zoo.backdoored(dataset, None)))
    ]
    for label, job in jobs.items():
        result = job()
        cost = {
            "times_forward": seconds[label] / seconds["forward"],
            "passed": result.report.passed,
        }
        layers = {"layers": " ".join(result.report.facts["layers"])}
        rows.append(
            case | {"model": label} | quality(result.model, test, triggered) | cost | layers
        )
    return rows


def main() -> None:
    cases = [(dataset, name) for dataset in zoo.EPOCHS for name in zoo.TRIGGERS]
    record("remove_trigger", [row for case in cases for row in measure(*case)])
