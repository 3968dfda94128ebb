"""FedCDP (Wang et al., 2022): prune the channels most particular to a class, then fine-tune."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastforget.core.anatomy import CONVOLUTIONS
from fastforget.core.cohort import Summary, add_up, section
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.sites import Change, Site, tapped
from fastforget.core.task import Task
from fastforget.core.training import Sgd, labelled_logits
from fastforget.evidence.report import Report


@dataclass(frozen=True)
class FedCDP:
    """Unless classes are being forgotten, the class is the commonest label of the forget set."""

    share: float = 0.05
    rounds: int = 3
    recipe: Sgd | None = None

    def __call__(self, task: Task, report: Report) -> nn.Module:
        total = task.total(
            class_responses, task.model, None, most=max(256, 5120 // len(task.cohort.ids))
        )
        if not (responses := section(total, "layer")):
            raise ValueError("FedCDP prunes convolutions, and the model has none")
        classes = list(task.target.classes) or [int(total["forgotten"].argmax())]
        scores = {
            name: _tf_idf(x / total["seen"].clamp(min=1)[:, None], classes)
            for name, x in responses.items()
        }
        cut = torch.cat(list(scores.values())).quantile(1 - self.share)
        model = private_copy(task.model)
        for name, score in scores.items():
            _prune(model, name, score > cut)
        return task.trained(model, self.rounds, self.recipe)


def _prune(model: nn.Module, name: str, channels: Tensor) -> None:
    """Also in the BatchNorm that follows, whose shift a pruned channel would still emit."""
    modules, layer = list(model.modules()), model.get_submodule(name)
    later = [m for m in modules[modules.index(layer) + 1 :] if list(m.parameters(False))]
    norms = [m for m in later[:1] if getattr(m, "num_features", None) == len(channels)]
    for weight in (w for m in (layer, *norms) for w in m.parameters(False)):
        weight.detach()[channels] = 0


def _tf_idf(response: Tensor, classes: list[int]) -> Tensor:
    own = response[classes]
    frequency = (own / own.sum(1, keepdim=True).clamp(min=1e-30)).amax(0)
    spread = (response >= response.mean(0)).sum(0)
    return frequency * ((1 + len(response)) / (1 + spread)).log()


@on_member
@torch.no_grad()
def class_responses(model: nn.Module, shares: Shares, most: int) -> Summary:
    means: Summary = {}

    def keep(name: str) -> Change:
        def record(output: Tensor) -> Tensor:
            means[name] = output.relu().flatten(2).mean(2).float()
            return output

        return record

    taps = {
        Site(name, "output"): keep(name)
        for name, m in model.named_modules()
        if isinstance(m, CONVOLUTIONS)
    }
    total: Summary = {}
    share = min(1.0, most / max(1, len(shares.forget) + len(shares.retain)))
    for data in (shares.forget, shares.retain):
        for batch in shares.shareable(data, round(share * len(data))).batches():
            with tapped(model, taps):
                logits, labels = labelled_logits(model, batch, shares.member.name)
            member = nn.functional.one_hot(labels, logits.shape[1]).float().T
            found = {f"layer/{name}": member @ x for name, x in means.items()}
            counts = {"seen": member.sum(1), "forgotten": member.sum(1) * (data is shares.forget)}
            total = add_up([total, found | counts])
    return total
