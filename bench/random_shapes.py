"""The row-wise operators on fresh shapes, in each dtype and thread count.

FASTFORGET_SEED repeats an earlier draw, and FASTFORGET_SHAPES says how many each operator gets in
each dtype.
"""

import itertools
import math
import os
import random
from collections.abc import Callable

import torch

from bench import confusion, project_smooth
from bench.cases import Case, Recipe

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KINDS = ("project", "project + backward", "smooth", "smooth + backward", "confusion")
_MOST_WORK = {"cpu": 3e7, "cuda": 2e8}  # elements, so that the rivals fit in memory and in time


def draw(
    kind: str, dtype: torch.dtype, work: float, dice: random.Random
) -> tuple[Callable[..., Case], tuple[object, ...]]:
    def between(low: int, high: float) -> int:
        return round(math.exp(dice.uniform(math.log(low), math.log(max(low, high)))))

    def rows(each: float) -> int:
        return between(1, min(1e6, work / each))

    d, classes, samples = between(16, 4096), between(2, 20_000), between(1, 256)
    rank, rest = between(1, min(64, d)), (dtype, dice.choice([0.02, 1.0]), "backward" in kind)
    if kind == "confusion":
        return confusion.case, (rows(classes), classes, dtype)
    if kind.startswith("smooth"):
        each = max(d, max(classes, rank) * samples, d * classes / 100)
        return project_smooth.smoothing, (rows(each), d, rank, classes, samples, *rest)
    return project_smooth.projection, (rows(d), d, rank, *rest)


def recipes(device: torch.device) -> list[Recipe]:
    seed = int(os.environ.get("FASTFORGET_SEED", random.randrange(10**6)))
    dice, found = random.Random(seed), []
    count = int(os.environ.get("FASTFORGET_SHAPES", 12))
    for kind, dtype, number in itertools.product(KINDS, DTYPES, range(count)):
        drawn = draw(kind, dtype, _MOST_WORK[device.type], dice)
        threads = {"threads": 1 + number % 2} if device.type == "cpu" else {}
        found.append(Recipe(*drawn, {"seed": seed} | threads))
    return found
