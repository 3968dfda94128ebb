"""One seed of one paper on one data set, with every model and result kept for a later run."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastforget as ff
from fastforget.core.files import write_atomically
from fastforget.experiments import datasets, models, training
from fastforget.experiments.datasets import Labelled
from fastforget.triggers import Trigger

Row = dict[str, Any]
Job = Callable[[Any], ff.Result]
Score = Callable[[nn.Module], float]
PLANTED = 90.0  # attack success on validation data at which the attackers stop


@dataclass(frozen=True)
class Scale:
    """`examples` are shared among the clients. Another `held_out` are for validation."""

    examples: int | None
    test: int | None
    rounds: int
    recipe: dict[str, Any]  # keywords of Federation
    held_out: int = 1000
    attack_rounds: int = 0  # at most, after `rounds`, in which the attackers' weight is inflated
    warm_start: int = 0  # other examples, on which the first model is trained centrally
    repair_rounds: int = 2  # for rivals that train


class PassCounter:
    """Counts examples through any copy of a model: a forward pass as 1, with backward as 3."""

    passes = 0

    def __call__(self, model: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        PassCounter.passes += len(args[0]) * (3 if torch.is_grad_enabled() else 1)


@dataclass
class Study:
    dataset: str
    seed: int
    scale: Scale
    data: Path | None
    folder: Path
    on_step: Callable[[str], None]
    device: str = "cpu"
    rows: list[Row] = field(default_factory=list)

    def load(self, resnet: bool, scale: Scale | None = None) -> tuple[Labelled, Labelled, Labelled]:
        """Training, validation and test data."""
        scale = scale or self.scale
        # The warm start is shared, so its examples must be the same ones at every scale.
        whole, most = self.scale if scale.warm_start else scale, None
        if whole.examples is not None:
            most = max(whole.examples + whole.held_out + whole.warm_start, whole.test or 0)
        train, test = datasets.load(self.dataset, self.data, most)
        train = train.take(
            torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(self.seed))
        )
        parts = [
            train.take(slice(scale.held_out, None)).take(slice(scale.examples)),
            train.take(slice(scale.held_out)),
            test.take(slice(scale.test)),
            train.take(slice(len(train.labels) - scale.warm_start, None)),
        ]
        if resnet and train.inputs.shape[1] == 1:
            parts = [Labelled(F.pad(x, (2, 2, 2, 2)).repeat(1, 3, 1, 1), y) for x, y in parts]
        self.warm_data = parts[3]
        return parts[0], parts[1], parts[2]

    def model(self, kind: str, example: torch.Tensor) -> nn.Module:
        torch.manual_seed(self.seed)
        classes = datasets.IMAGE_SETS.get(self.dataset, 2)
        model = models.mlp(len(example)) if kind == "mlp" else getattr(models, kind)(classes)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model.eval()(example[None])
        self.flops = counter.get_total_flops()
        model.register_forward_pre_hook(PassCounter())
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def first_model(self, kind: str, example: torch.Tensor) -> nn.Module:
        """What training, and retraining, start from. Call it after `load`."""
        model, path = self.model(kind, example), self.folder / "warm start.safetensors"
        if len(self.warm_data.labels):
            if not path.exists():
                self.on_step(f"{self.dataset}: training the warm start")
                self.folder.mkdir(parents=True, exist_ok=True)
                weights = training.train(model, *self.warm_data, epochs=1, lr=0.03).state_dict()
                write_atomically(
                    path, safetensors.torch.save({k: x.contiguous() for k, x in weights.items()})
                )
            model.load_state_dict(safetensors.torch.load_file(path))
        return model

    def federation(
        self,
        name: str,
        model: nn.Module,
        clients: Sequence[Labelled],
        history: Sequence[int],
        scale: Scale | None = None,
    ) -> ff.Federation:
        scale = scale or self.scale
        self.on_step(f"{self.dataset}: training {name}")
        fed = ff.Federation(
            model,
            clients,
            seed=self.seed,
            checkpoint=self.folder / name,
            history=history,
            **scale.recipe,
        )
        fed.train(max(0, scale.rounds - fed.rounds))
        return fed

    def plant(
        self,
        fed: ff.Federation,
        sizes: list[int],
        attackers: int,
        trigger: Trigger,
        validation: Labelled,
    ) -> None:
        """Few rounds do not plant a backdoor, so the attackers claim as much weight as the rest."""
        boost = sum(sizes[attackers:]) / sum(sizes[:attackers])
        fed.weights = [
            size * (boost if index < attackers else 1) for index, size in enumerate(sizes)
        ]
        while fed.rounds < self.scale.rounds + self.scale.attack_rounds:
            report = ff.audit(
                fed.model, validation.take(slice(500)), trigger=trigger, target=0, variants=False
            )
            if report.value("attack success") >= PLANTED and fed.rounds > self.scale.rounds:
                break
            fed.train(1)
        fed.weights = None

    def record(self, experiment: str, method: str, measure: Callable[[], Row]) -> None:
        # Another release may have other methods, so its results do not count; its models do.
        path = self.folder / ff.__version__ / f"{experiment} - {method}.json"
        if not path.exists():
            self.on_step(f"{self.dataset}: {experiment}: {method}")
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(measure()).encode())
        row = json.loads(path.read_text())
        self.rows.append(
            {"experiment": experiment, "dataset": self.dataset, "method": method} | row
        )

    def compare(
        self,
        experiment: str,
        job: Job,
        methods: Mapping[str, Sequence[Any]],
        score: Score,
        figures: Callable[[nn.Module], Row],
    ) -> None:
        """Records each method's `figures`, and its cost, at the setting with the lowest `score`."""

        def measure(settings: Sequence[Any]) -> Row:
            model, cost = self._best(job, settings, score)
            return figures(model) | cost

        for name, settings in methods.items():
            self.record(experiment, name, partial(measure, settings))

    def _best(self, job: Job, settings: Sequence[Any], score: Score) -> tuple[nn.Module, Row]:
        tried: list[tuple[float, int, nn.Module, Row]] = []
        for setting in settings:
            before = PassCounter.passes
            try:
                result = job(setting)
            except ff.UnlearningFailed as failure:
                result = failure.result
            except ff.ClientError:  # this setting diverged
                continue
            cost = {
                "seconds": result.report.facts["seconds"],
                "GFLOPs": (PassCounter.passes - before) * self.flops / 1e9,
            }
            tried.append(
                (score(result.model) if len(settings) > 1 else 0.0, len(tried), result.model, cost)
            )
        if not tried:
            raise ValueError(f"every setting diverged: {settings}")
        return min(tried)[2:]


def backdoor_figures(model: nn.Module, test: Labelled, trigger: Trigger) -> Row:
    report = ff.audit(model, test, trigger=trigger, target=0, variants=False)
    row = {
        name: report.value(name)
        for name in ("clean accuracy", "attack success", "recovered accuracy")
    }
    return row | {
        "target class": ff.audit(model, test.take(test.labels == 0)).value("clean accuracy")
    }


def backdoor_score(validation: Labelled, trigger: Trigger) -> Score:
    def score(model: nn.Module) -> float:
        report = ff.audit(
            model, validation.take(slice(-400, None)), trigger=trigger, target=0, variants=False
        )
        return report.value("attack success") - 2 * report.value("clean accuracy")

    return score
