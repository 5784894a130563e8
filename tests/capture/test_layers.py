"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python" / "xpufuse"
LAYERS = ["runtime", "ops", "graph", "capture", "llm", "ipex"]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + each.name).split(".") for each in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_none_above_it(layer):
    above = [["xpufuse", each] for each in LAYERS[LAYERS.index(layer) + 1 :]]
    paths = [*(PACKAGE / layer).rglob("*.py")]
    assert paths
    assert [(path, name) for path in paths for name in imported_by(path) if name[:2] in above] == []
