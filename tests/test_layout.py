"""Imports point one way, between folders and between files."""

import ast
import graphlib
from pathlib import Path

import jaxspec

LAYERS = [
    {"applications", "__main__", "numpyro"},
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
# `jaxspec.operators` also exports the preconditioners, which are built on its files.
REEXPORTS = {("operators/__init__", "preconditioners")}

ROOT = Path(jaxspec.__file__).parent
FILES = {path.relative_to(ROOT).with_suffix("").as_posix(): path for path in ROOT.rglob("*.py")}


def file_of(parts):
    """The file that defines a dotted name within the package."""
    names = [name for name in ("/".join(parts), "/".join([*parts, "__init__"])) if name in FILES]
    return names[0] if names else file_of(parts[:-1])


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = (prefix + alias.name).split(".")
                if package == "jaxspec":
                    yield file_of(parts)


IMPORTS = {name: set(imported(path)) for name, path in FILES.items()}


def test_imports_point_down_the_layers():
    for name, others in IMPORTS.items():
        own = name.split("/")[0]
        for layer in {other.split("/")[0] for other in others} - {own}:
            assert DEPTH[layer] > DEPTH[own] or (name, layer) in REEXPORTS, f"{name}: {layer}"


def test_no_files_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= IMPORTS.keys()


def test_no_file_imports_the_facade_of_its_own_folder():
    for name, others in IMPORTS.items():
        folder = name.rpartition("/")[0]
        assert f"{folder}/__init__" not in others, name
