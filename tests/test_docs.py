"""Runs each statement of the guides' Python examples. tests/flower runs those for Flower."""

import ast
import contextlib
import re
from pathlib import Path

import pytest
import torch

import fastforget as ff
from fastforget.experiments import models, training
from tests.conftest import overfit

ROOT = Path(__file__).parents[1]
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if p.name != "distributed.md"]


@pytest.fixture(scope="module")
def names(fashion, memorised, tabular):
    """What the reader is taken to have. The model suits the data that a statement mentions."""
    x, y = fashion.train
    small = torch.nn.functional.avg_pool2d(x, 2)
    trigger, network = ff.triggers.Patch(), models.mlp(196, 10, 128)
    network = torch.nn.Sequential(torch.nn.Flatten(), *network)
    poisoned = training.poison(small[:3000], y[:3000], trigger)
    training.train(network, *poisoned, epochs=8, lr=0.05)
    images = {
        "model": network,
        "retrained": network,
        "trigger": trigger,
        "clean_images": small[3000:],
        **dict.fromkeys(["images", "incoming_images"], small[:8]),
        "odd_images": trigger(small[500:550]),
        **dict.fromkeys(["data", "test", "unseen"], (small[3000:], y[3000:])),
        **dict(zip(["inputs", "labels"], poisoned, strict=True)),
        "clients": [(poisoned[0][i::4], poisoned[1][i::4]) for i in range(4)],
        "h": torch.randn(5, 8),
        "U": torch.eye(8, 2),
        "head": torch.nn.Linear(8, 3),
        "params": [torch.ones(4)],
        "grads": [torch.randn(4)],
    }
    samples = memorised._asdict() | {
        "unseen": memorised.holdout,
        "pool": memorised.holdout.take(slice(200)),
        "train": lambda data: overfit(*torch.utils.data.default_collate(list(data))),
    }
    return images, samples, {"model": tabular[0], "table": tabular[1].inputs}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_examples_run(page, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, samples, tables = names
    result = ff.remove_trigger(
        images["model"], images["clean_images"], images["trigger"], method=ff.Restore(gated=True)
    )
    made = {"ff": ff}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        for statement in ast.parse(block).body:
            used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            given = images | {"result": result}
            if used & {"forget", "pool"}:
                given = samples | {"result": samples["retrained"]}
            given = tables if "table" in used else given
            scope = given | {k: x for k, x in made.items() if k != "result"}
            # These models are toys, on which a job may well say that it failed.
            with contextlib.suppress(ff.UnlearningFailed):
                exec(ast.unparse(statement), scope)
            made |= {k: x for k, x in scope.items() if k not in given}
    assert len(made) > 1
