"""Imports point one way."""

import ast
from pathlib import Path

import jaxspec

LAYERS = [
    {"applications", "__main__"},
    {"__init__"},
    {"plot"},
    {"verbs"},
    {"methods"},
    {"degree"},
    {"probes", "functions"},
    {"preconditioners"},
    {"operators"},
    {"optim"},
    {"arrays"},
    {"_jax"},
    {"datasets"},
    {"matrix_market"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
ALONE = {"matrix_market"}
ROOT = Path(jaxspec.__file__).parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = [*(prefix + alias.name).split("."), None]
                if package == "jaxspec":
                    yield part if part in DEPTH else "__init__"


def test_imports_point_down_the_layers():
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for other in set(imported_parts(path)) - {own}:
            assert own not in ALONE and DEPTH[other] > DEPTH[own], f"{path} imports {other}"
