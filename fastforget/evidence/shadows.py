"""Membership attacks that learn from other models: Shokri et al. (2017), and offline RMIA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from fastforget.core.batches import Batch
from fastforget.core.models import private_copy
from fastforget.core.progress import progress_bar
from fastforget.core.sources import Data, Examples, as_dataset, examples
from fastforget.core.training import labelled_logits, margins, seeded
from fastforget.evidence.histogram import Roc, histogram
from fastforget.ops.checks import check_count


@dataclass(frozen=True)
class Shadows:
    """Models trained as the audited one was, on parts of a labelled `pool` that it never saw.

    `members[i, j]` is true if model i trained on example j of the pool.
    """

    models: Sequence[nn.Module]
    pool: Data
    members: Tensor


def train_shadows(
    train: Callable[[Dataset], nn.Module], pool: Data, count: int = 2, *, seed: int = 0
) -> Shadows:
    """Call `train` on random halves of `pool`, each half followed by its complement."""
    check_count("count", count)
    pool, generator = examples(pool, "pool"), torch.Generator().manual_seed(seed)
    halves = [
        torch.randperm(len(pool), generator=generator) % 2 == 0 for _ in range((count + 1) // 2)
    ]
    members = torch.stack([side for half in halves for side in (half, ~half)][:count])
    models = []
    with progress_bar("shadow models") as update:
        for chosen in members:
            models.append(train(as_dataset(pool[chosen])))
            update(len(models) / count)
    return Shadows(models, pool, members)


def _evidence(logits: Tensor, labels: Tensor) -> Tensor:
    """What the shadow attack sees. Giving it the class stands for one attack model a class."""
    p = logits.softmax(1)
    top = p.topk(min(10, p.shape[1])).values
    own = torch.stack(
        [p.gather(1, labels[:, None])[:, 0], margins(logits, labels).clamp(-50, 50) / 10], 1
    )
    return torch.cat([own, top, F.one_hot(labels, p.shape[1])], 1).nan_to_num().cpu()


def _log_ratio(own: Tensor, elsewhere: Tensor, a: float) -> Tensor:
    """RMIA ranks this ratio among a population's. That keeps its order, and so the ROC curve."""
    return 20 * (own.clamp(min=1e-30) / (((1 + a) * elsewhere + 1 - a) / 2 + 1e-30)).log()


class ShadowAttacks:
    @torch.no_grad()
    def __init__(self, shadows: Shadows) -> None:
        if not isinstance(shadows, Shadows):
            raise TypeError("shadows must come from ff.train_shadows, or be an ff.Shadows")
        pool: Examples = examples(shadows.pool, "the shadows' pool")
        members = shadows.members.bool().cpu()
        if members.shape != (len(shadows.models), len(pool)) or members.all() or not members.any():
            raise ValueError("shadows.members must be [models, pool], with members and non-members")
        self.models = [private_copy(model, share_weights=True) for model in shadows.models]
        seen = torch.stack(
            [
                torch.cat([_evidence(*labelled_logits(m, b, "pool")) for b in pool.batches()])
                for m in self.models
            ]
        )
        self.network = self._fit_network(seen.flatten(0, 1), members.flatten())
        self.a = self._choose_a(seen[..., 0], members)

    @staticmethod
    def _fit_network(evidence: Tensor, member: Tensor) -> nn.Module:
        with seeded(nn.Identity(), 0):
            network = nn.Sequential(nn.Linear(evidence.shape[1], 64), nn.ReLU(), nn.Linear(64, 1))
            optimizer = torch.optim.Adam(network.parameters(), 1e-2, weight_decay=1e-4)
            for _ in range(400):
                chosen = torch.randint(len(member), (512,))
                F.binary_cross_entropy_with_logits(
                    network(evidence[chosen])[:, 0],
                    member[chosen].float(),
                    pos_weight=(~member).sum() / member.sum(),
                ).backward()
                optimizer.step()
                optimizer.zero_grad()
        return network

    @staticmethod
    def _choose_a(p: Tensor, members: Tensor) -> float:
        """By attacking the first shadow, with the others that did not train on each example."""
        outside = ~members[1:]
        known, elsewhere = outside.any(0), (p[1:] * outside).sum(0) / outside.sum(0).clamp(min=1)
        sides = (known & members[0], known & ~members[0])
        if not all(side.any() for side in sides):
            return 0.3  # one model, or two complementary ones, leave nothing to choose with

        def auc(a: float) -> float:
            scores = _log_ratio(p[0], elsewhere, a)
            return Roc(*(histogram(scores[side], side[side] * 0, 1) for side in sides)).auc().value

        return max((tenth / 10 for tenth in range(11)), key=auc)

    def reference(self, batch: Batch, name: str) -> Tensor:
        """The mean probability of the true class under the shadows."""
        return torch.stack(
            [_evidence(*labelled_logits(m, batch, name))[:, 0] for m in self.models]
        ).mean(0)

    def scores(self, logits: Tensor, labels: Tensor, reference: Tensor) -> dict[str, Tensor]:
        evidence = _evidence(logits, labels)
        found = {
            "shokri": self.network(evidence)[:, 0],
            "rmia": _log_ratio(evidence[:, 0], reference, self.a),
        }
        return {name: histogram(x, labels, logits.shape[1]) for name, x in found.items()}
