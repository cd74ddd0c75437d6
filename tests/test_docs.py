"""The examples in the README and the manual run, each page's in order."""

import os
import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, code in EXAMPLES.items() if code])
def test_examples_run(page):
    if "datasets" in EXAMPLES[page] and "JAXSPEC_DATA" not in os.environ:
        pytest.skip("JAXSPEC_DATA is not set")
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        exec(compile(EXAMPLES[page], page, "exec"), {"__name__": "__main__"})
