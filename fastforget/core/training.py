"""The pieces that every gradient-based method shares."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.core.batches import Batch
from fastforget.core.models import anchor, logits_of
from fastforget.core.sources import Examples, labels_of
from fastforget.ops.checks import check_count, check_number

Loss = Callable[[Tensor, Tensor], Tensor]


@contextlib.contextmanager
def seeded(model: nn.Module, *keys: int) -> Iterator[torch.Generator]:
    """Dropout and shuffling depend on `keys` alone, and the caller's random state is kept."""
    seed, device = hash(keys) % 2**63, anchor(model).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield torch.Generator().manual_seed(seed + 1)


def epoch(data: Examples, batch_size: int, generator: torch.Generator) -> Iterator[Batch]:
    """Shuffled batches of even size: a tiny last one would upset BatchNorm."""
    if len(data):
        parts = data.shuffled(generator).indices.tensor_split(-(-len(data) // batch_size))
        yield from map(data.fetch, parts)


def endless(data: Examples, batch_size: int, generator: torch.Generator) -> Iterator[Batch]:
    passes = (epoch(data, batch_size, generator) for _ in itertools.count()) if len(data) else ()
    return itertools.chain.from_iterable(passes)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    """A model that was frozen whole, for inference, is thawed."""
    if not any(weight.requires_grad for weight in model.parameters()):
        model.requires_grad_()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("model has no weights to change")
    return weights


def labelled_logits(model: nn.Module, batch: Batch, name: str) -> tuple[Tensor, Tensor]:
    logits = logits_of(model, batch.inputs)
    return logits, labels_of(batch, logits.shape[1], name).to(logits.device)


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """log(p / (1 - p)) of the labelled class, which does not saturate as the loss does."""
    others = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return logits.gather(1, labels[:, None])[:, 0] - others


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _set_training(model: nn.Module, batch: Batch) -> None:
    if model.training != (len(batch) > 1):  # BatchNorm has no statistics of one example
        model.train(len(batch) > 1)


@dataclass(frozen=True)
class Sgd:
    """A training recipe."""

    epochs: int = 1
    lr: float = 0.02
    batch_size: int = 32
    momentum: float = 0.9
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        for name in ("lr", "momentum", "weight_decay"):
            check_number(name, getattr(self, name))

    def optimizer(self, weights: Iterable[nn.Parameter]) -> torch.optim.SGD:
        weights = list(weights)
        fused = all(weight.is_cpu or weight.is_cuda for weight in weights)
        return torch.optim.SGD(
            weights, self.lr, self.momentum, weight_decay=self.weight_decay, fused=fused
        )

    def fit(
        self,
        model: nn.Module,
        data: Examples,
        generator: torch.Generator,
        name: str,
        loss: Loss = F.cross_entropy,
    ) -> nn.Module:
        """Trains in place, and leaves the model in evaluation mode."""
        optimizer = self.optimizer(trainable(model))
        for _ in range(self.epochs):
            for batch in epoch(data, self.batch_size, generator):
                _set_training(model, batch)
                descend(optimizer, loss(*labelled_logits(model, batch, name)))
        return model.eval()


def mean_gradient(model: nn.Module, data: Examples, name: str) -> list[Tensor | None]:
    """Of the cross-entropy, for each of `trainable(model)`."""
    weights = trainable(model)
    for batch in data.batches():
        (
            F.cross_entropy(*labelled_logits(model, batch, name), reduction="sum") / len(data)
        ).backward()
    grads = [weight.grad for weight in weights]
    model.zero_grad()
    return grads
