"""`fastforget demo`: two real backdoors, planted and removed on the CPU."""

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn

import fastforget as ff
from fastforget.core.progress import progress_bar
from fastforget.experiments import datasets, models, training
from fastforget.experiments.datasets import Labelled
from fastforget.experiments.study import backdoor_figures
from fastforget.ops.native import native

TRIGGER = ff.triggers.Patch()


def _table(title: str, model: nn.Module, results: dict[str, ff.Result], test: Labelled) -> Table:
    columns = [
        backdoor_figures(m, test, TRIGGER) for m in (model, *(r.model for r in results.values()))
    ]
    table = Table("% of test images", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for name in ("original", *results):
        table.add_column(name, justify="right")
    for metric in ("clean accuracy", "target class", "attack success", "recovered accuracy"):
        table.add_row(metric, *(f"{column[metric]:.1f}" for column in columns))
    table.add_row("seconds", "", *(f"{r.report.facts['seconds']:.2f}" for r in results.values()))
    return table


def _backdoor(train: Labelled, clean: Labelled, test: Labelled) -> Table:
    torch.manual_seed(0)
    with progress_bar("training a CNN, 10% poisoned") as update:
        poisoned = training.poison(*train, TRIGGER)
        model = training.train(
            models.small_resnet(1), *poisoned, epochs=4, batch_size=64, on_step=update
        )
    results = {
        "InstantForget": ff.remove_trigger(model, clean.inputs, TRIGGER, method="instantforget"),
        "fastforget": ff.remove_trigger(model, clean.inputs, TRIGGER),
    }
    return _table(
        "A white patch turns any garment into a T-shirt. Remove the trigger:", model, results, test
    )


def _federation(train: Labelled, test: Labelled) -> Table:
    clients = [train.take(part) for part in ff.partition.iid(len(train.labels), 4)]
    clients[0] = training.with_triggered_copies(clients[0], TRIGGER)
    torch.manual_seed(0)
    fed = ff.Federation(models.lenet5().to(memory_format=torch.channels_last), clients, lr=0.03)
    model = fed.train(10)
    results = {
        "CONFUSE": fed.fork().forget(clients=[0], method="confuse"),
        "fastforget": fed.forget(clients=[0]),
    }
    return _table(
        "One of four federated clients planted that backdoor. Forget the client:",
        model,
        results,
        test,
    )


def main() -> None:
    data, console = datasets.fashion_sample(), Console()
    train, clean, test = (data.take(slice(*part)) for part in [(4000,), (4000, 5000), (5000, None)])
    console.print(
        f"Fashion-MNIST (Zalando, MIT licence); C++ kernels for {native.instruction_set()}\n"
    )
    console.print(_backdoor(train, clean, test))
    console.print(_federation(train, test))
