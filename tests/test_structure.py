"""The layering that docs/architecture.md describes, and the names that docs/api.md promises."""

import ast
import graphlib
import re
from pathlib import Path

import fastforget as ff

ROOT = Path(__file__).parents[1]


def imports():
    """For each module, those of the package that it imports, other than the lazy front door."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "fastforget").rglob("*.py")
    }
    return {
        module: {
            name if (name := f"{node.module}.{alias.name}") in paths else node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastforget")
            for alias in node.names
        }
        for module, path in paths.items()
    }


def test_imports_point_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    table = (ROOT / "docs/architecture.md").read_text().split("| Package |")[1].split("\n\n")[0]
    layers = [*re.findall(r"`(\w+)(?:/|\.py)`", table), "__main__"]
    upward = [
        (module, used)
        for module, uses in graph.items()
        for used in uses
        if layers.index(used.split(".")[1]) > layers.index(module.split(".")[1])
    ]
    assert upward == []


def test_every_public_name_is_typed_and_documented():
    typed = re.findall(r"import \w+ as (\w+)", (ROOT / "fastforget/__init__.pyi").read_text())
    assert sorted(typed) == sorted(dir(ff))
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in dir(ff) if not re.search(rf"[`.]{name}\b", page)] == []
