"""python -m jaxspec."""

import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from matrices import eigenvalues, grid_laplacian, needs_data

from jaxspec import datasets
from jaxspec.__main__ import main

HEADER = "%%MatrixMarket matrix coordinate real general\n"


def printed_estimate(capsys):
    return map(
        float, re.search(r"(\S+) \+/- (\S+) .95% interval (\S+)", capsys.readouterr().out).groups()
    )


def test_demonstration_agrees_with_the_exact_answers(capsys, optimized):
    main([])
    text = capsys.readouterr().out
    value, stderr = map(float, re.search(r"(\S+) \+/- (\S+)", text).groups())
    exact, best = map(float, re.findall(r"exact +(\S+)", text))
    assert abs(value - exact) < 4 * stderr < 1e-3 * exact
    np.testing.assert_allclose(float(re.search(r"Adam +(\S+)", text)[1]), best, rtol=0.01)


def test_windows_file_with_a_function_and_a_tolerance(tmp_path, capsys):
    matrix, path = grid_laplacian(8) + scipy.sparse.eye_array(64), tmp_path / "grid.mtx"
    scipy.io.mmwrite(path, matrix, symmetry="symmetric")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    main([str(path), "--function", "inverse", "--rtol", "2e-3"])
    value, stderr, lower = printed_estimate(capsys)
    assert abs(value - (1 / eigenvalues(matrix)).sum()) < 4 * stderr
    assert 0 < value - lower <= 2e-3 * value


@pytest.mark.parametrize(
    "text, cause",
    [
        (None, "No such file"),
        ("", "Matrix Market"),
        ("1,2\n2,1\n", "Matrix Market"),
        (HEADER + "2 2 2\n1 1 1.0\n", "promises 2 entries"),
        (HEADER + "2 3 1\n1 1 1.0\n", "square"),
        (HEADER + "9000000000 9000000000 1\n1 1 1.0\n", "rows"),
        (HEADER + "2 2 2\n1 1 1.0\n2 2 -1.0\n", "not positive definite"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, text, cause):
    path = tmp_path / "matrix.mtx"
    if text is not None:
        path.write_text(text)
    with pytest.raises(SystemExit, match=cause) as exit:
        main([str(path)])
    assert "\n" not in exit.value.code


@needs_data
@pytest.mark.parametrize(
    "name, exact",
    [("shallow_water1", 1889747.080313), ("Dubcova1", 2801.483507), ("Chem97ZtZ", 7129.130652)],
)
def test_real_matrices(tmp_path, capsys, name, exact):
    scipy.io.mmwrite(tmp_path / "matrix.mtx", datasets.matrix(name))
    main([str(tmp_path / "matrix.mtx")])
    value, stderr, _ = printed_estimate(capsys)
    assert abs(value - exact) < 4 * stderr + 5e-7  # The references have six decimals.
