"""The row-wise operators on fresh shapes, in each dtype, thread count and instruction set."""

import itertools
import math
import os
import random

import torch

from bench import confusion, project_smooth
from bench.cases import Case, measure, summarise
from bench.timing import record
from fastforget.ops.native import native

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KINDS = ("project", "project", "project + backward", "smooth", "smooth", "confusion")
_MOST_WORK = 3e7  # elements, so that the rivals fit in memory and in time


def draw(kind: str, dtype: torch.dtype, dice: random.Random) -> Case:
    def between(low: int, high: float) -> int:
        return round(math.exp(dice.uniform(math.log(low), math.log(max(low, high)))))

    d, classes, samples, gated = (
        between(16, 4096),
        between(2, 20_000),
        between(1, 256),
        dice.choice([0.02, 1.0]),
    )
    rank = between(1, min(64, d))
    if kind == "confusion":
        return confusion.case(between(1, min(1e6, _MOST_WORK / classes)), classes, dtype)
    if kind == "smooth":
        rows = between(1, min(1e6, _MOST_WORK / max(d, classes * samples, d * classes / 100)))
        return project_smooth.smoothing(rows, d, rank, classes, samples, dtype, gated)
    return project_smooth.projection(
        between(1, min(1e6, _MOST_WORK / d)), d, rank, dtype, gated, "backward" in kind
    )


def main() -> None:
    seed = int(os.environ.get("FASTFORGET_SEED", random.randrange(10**6)))
    dice, rows, threads, first = (
        random.Random(seed),
        [],
        torch.get_num_threads(),
        native.instruction_set(),
    )
    sets = [name for name in native.instruction_sets() if name != "baseline"] or [first]
    for dtype, kind, count in itertools.product(DTYPES, KINDS, sorted({1, min(2, threads)})):
        torch.set_num_threads(count)
        case = draw(kind, dtype, dice)
        for name in sets:
            native.use_instruction_set(name)
            rows.append(measure(case) | {"seed": seed})
    torch.set_num_threads(threads)
    native.use_instruction_set(first)
    record("random_shapes", rows)
    summarise(rows, "operator", "dtype")
