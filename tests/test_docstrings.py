"""Every public name has an example, and every example in the source runs."""

import ast
import doctest
import importlib
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import KEY

import jaxspec as js

PACKAGE = Path(js.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}
REFERENCE = Path(__file__).parent.parent / "docs" / "reference.md"
PUBLIC = re.findall(r"^::: (\S+)", REFERENCE.read_text(encoding="utf-8"), re.M)


def examples(source):
    """The strings that hold an example. `doctest` itself would miss those of constants."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and ">>> " in str(node.value):
            yield node


@pytest.mark.parametrize("file", [file for file, source in SOURCES.items() if ">>> " in source])
def test_examples_print_what_they_show(file):
    names, runner = (
        {"jax": jax, "jnp": jnp, "np": np, "js": js, "key": KEY},
        doctest.DocTestRunner(),
    )
    with jax.enable_x64(False):
        for node in examples(SOURCES[file]):
            runner.run(
                doctest.DocTestParser().get_doctest(node.value, names, file, file, node.lineno)
            )
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_function_and_class_has_an_example(module):
    module = importlib.import_module(module)
    public = [getattr(module, name) for name in getattr(module, "__all__", ())]
    # An alias of one of JAX's classes has its docstring after the assignment.
    own = [x for x in public if inspect.isclass(x) or inspect.isfunction(x) if x is not js.Refusal]
    assert [x.__name__ for x in own if ">>> " not in (x.__doc__ or "")] == []
