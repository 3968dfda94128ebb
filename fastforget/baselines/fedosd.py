"""FedOSD (Pan et al., 2025): unlearn along a direction orthogonal to the other clients' updates."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastforget.core.cohort import Summary
from fastforget.core.fedavg import train_locally
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.task import Task
from fastforget.core.training import Sgd
from fastforget.core.updates import difference, mean_update, moved, weighted
from fastforget.evidence.report import Report


@dataclass(frozen=True)
class FedOSD:
    """The server holds one update for each staying client."""

    rounds: int = 5
    recovery: int = 1
    recipe: Sgd = Sgd(lr=0.005, batch_size=200, momentum=0.0)

    def __call__(self, task: Task, report: Report) -> nn.Module:
        if not task.target.clients:
            raise ValueError("FedOSD forgets whole clients of a federation")
        model, start = task.model, _weights(task.model)
        for number in range(self.rounds + self.recovery):
            unlearning = number < self.rounds
            request = task.call(bounded_steps, recipe=self.recipe)
            answers = task.cohort.answers(request, model, None if unlearning else task.staying)
            steps = {index: _flat(model, summary) for index, summary in answers if summary}
            others = torch.stack([step for index, step in steps.items() if index in task.staying])
            if unlearning:
                own = torch.stack([steps[index] for index in task.target.clients]).mean(0)
                gram = torch.linalg.pinv((others @ others.T).double(), rtol=1e-6).float()
                step = _rescaled(own - gram @ (others @ own) @ others, own)
            else:  # without its part along the way back, so that the model does not drift there
                away = nn.functional.normalize(_weights(model) - start, dim=0)
                step = _rescaled(others - (others @ away).outer(away), others).mean(0)
            named = dict(model.named_parameters())
            parts = step.split([weight.numel() for weight in named.values()])
            model = moved(
                model,
                {name: x.view(w.shape) for (name, w), x in zip(named.items(), parts, strict=True)},
            )
        return model


def _weights(model: nn.Module) -> Tensor:
    return torch.cat([weight.detach().flatten().float() for weight in model.parameters()])


def _flat(model: nn.Module, summary: Summary) -> Tensor:
    update = mean_update(summary)
    return torch.cat(
        [update.get(name, torch.zeros_like(w)).flatten() for name, w in model.named_parameters()]
    )


def _rescaled(step: Tensor, like: Tensor) -> Tensor:
    return nn.functional.normalize(step, dim=-1) * like.norm(dim=-1, keepdim=True)


def _bounded_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return -(1 - logits.softmax(1).gather(1, labels[:, None]) / 2).log().mean()


@on_member
def bounded_steps(model: nn.Module, shares: Shares, recipe: Sgd) -> Summary:
    if not len(shares.forget):
        return train_locally(model, shares, recipe)
    local = recipe.fit(
        private_copy(model), shares.forget, shares.generator, "forget", _bounded_loss
    )
    return weighted(difference(local, model), len(shares.forget))
