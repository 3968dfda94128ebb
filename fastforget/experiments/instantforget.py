"""InstantForget's Table 1, the ablation of Table 2, and Figure 4."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import fastforget as ff
from fastforget import baselines
from fastforget.experiments.datasets import IMAGE_SETS, Labelled
from fastforget.experiments.study import Scale, Study, backdoor_figures, backdoor_score
from fastforget.experiments.training import poison, with_triggered_copies

DATASETS = tuple(IMAGE_SETS)
SEEDS = {"default": 1, "paper": 5}
CLIENTS, TRIGGER = 10, ff.triggers.Patch(5)


def scale(name: str, dataset: str) -> Scale:
    if name == "paper":  # the epochs, momentum and participation are those of Ferrari, its source
        recipe = {"lr": 1e-4, "momentum": 0.5, "batch_size": 128, "epochs": 5, "participation": 0.4}
        return Scale(None, None, 200, recipe, held_out=1500, repair_rounds=10)
    warm_start = 15_000 if dataset.startswith("cifar") else 6000
    recipe = {"lr": 0.01, "batch_size": 50}
    return Scale(2000, 1500, 1, recipe, attack_rounds=6, warm_start=warm_start, repair_rounds=1)


def _poisoned(study: Study, train: Labelled, validation: Labelled, share: float) -> ff.Federation:
    """A federation whose first client poisons this share of its data."""
    clients = [train.take(part) for part in ff.partition.iid(len(train.labels), CLIENTS)]
    if study.scale.attack_rounds:
        clients[0] = with_triggered_copies(clients[0], TRIGGER, share)
    else:
        clients[0] = Labelled(*poison(*clients[0], TRIGGER, share=share))
    fed = study.federation(
        f"poisoned {share:.0%}", study.first_model("resnet18", train.inputs[0]), clients, [0]
    )
    study.plant(fed, [len(client.labels) for client in clients], 1, TRIGGER, validation)
    return fed


def _rivals(study: Study, train: Labelled) -> dict[str, Sequence[Any]]:
    rounds, mask = study.scale.repair_rounds, TRIGGER.mask(train.inputs[:1])
    draws = 20 if rounds > 1 else 4
    return {
        "retrain": [baselines.Retrain(start=study.first_model("resnet18", train.inputs[0]))],
        "fine-tune": [baselines.FineTune(rounds)],
        "FedCDP": [baselines.FedCDP(0.05, rounds)],
        "FedRecovery": [baselines.FedRecovery(scale=s) for s in (1, 3)],
        "Ferrari": [baselines.Ferrari(lr, draws, mask=mask) for lr in (1e-5, 1e-4)],
    }


def run(study: Study) -> None:
    train, validation, test = study.load(resnet=True)
    fed = _poisoned(study, train, validation, 1.0)
    figures = partial(backdoor_figures, test=test, trigger=TRIGGER)
    compare = partial(study.compare, score=backdoor_score(validation, TRIGGER), figures=figures)

    def leave(method: Any) -> ff.Result:
        return fed.fork().forget(clients=[0], method=method)

    def edit(method: Any, source: ff.Federation = fed) -> ff.Result:
        return ff.remove_trigger(source.model, validation.inputs[:-400], TRIGGER, method=method)

    full = [ff.InstantForget(rank, perturbation="patch_swap", samples=4) for rank in (1, 4)]
    edits: dict[str, Sequence[Any]] = {"InstantForget": full, "fastforget": [ff.Restore()]}
    study.record("table 1", "original", partial(figures, fed.model))
    compare("table 1", leave, _rivals(study, train))
    compare("table 1", edit, edits)
    stages = {
        "Stage I": [replace(method, stages="projection") for method in full],
        "Stage II": [replace(full[0], stages="smoothing")],
    }
    compare("table 2", edit, stages)

    if study.dataset == "mnist" or not study.scale.attack_rounds:
        for share in (0.25, 0.5, 1.0):
            other = fed if share == 1 else _poisoned(study, train, validation, share)
            experiment = f"figure 4, {share:.0%} poisoned"
            study.record(experiment, "original", partial(figures, other.model))
            compare(experiment, partial(edit, source=other), edits)
