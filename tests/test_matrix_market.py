"""Matrix Market files as programs write them and as people edit them."""

import bz2
import gzip

import numpy as np
import pytest
import scipy.io
from scipy.sparse import coo_array

from jaxspec import matrix_market

BASE = np.array([[4, 0, 7], [-1, 5, 0], [2, 3, 6]])
COMPLEX = BASE + 0.5j * BASE.T
CLEAN = "%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 4.5\n2 1 -1\n2 2 3\n"


def read(folder, content, name="matrix.mtx"):
    (folder / name).write_bytes(content)
    return coo_array(matrix_market.read(folder / name)).toarray()


@pytest.mark.parametrize("form", [np.asarray, coo_array])
@pytest.mark.parametrize(
    ("matrix", "symmetry"),
    [
        (BASE[:2], "general"),
        (COMPLEX, "general"),
        ((BASE + BASE.T) / 3, "symmetric"),
        (COMPLEX + COMPLEX.conj().T, "hermitian"),
        (BASE - BASE.T, "skew-symmetric"),
        (0 * BASE, "general"),
    ],
)
def test_every_kind_of_file(tmp_path, form, matrix, symmetry):
    scipy.io.mmwrite(tmp_path / "written.mtx", form(matrix), symmetry=symmetry)
    np.testing.assert_array_equal(read(tmp_path, (tmp_path / "written.mtx").read_bytes()), matrix)


def test_a_pattern_holds_ones(tmp_path):
    content = b"%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n"
    assert read(tmp_path, content).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("space.mtx", CLEAN[:-1].encode() + b" "),
        ("return.mtx", CLEAN.replace("\n", "\r\n")[:-1].encode()),
        ("mark.mtx", CLEAN.encode("utf-8-sig")),
        ("blank.mtx", f"\n{CLEAN}\n".encode()),
        ("comment.mtx", CLEAN.replace("\n", "\n% é\n").encode("latin-1")),
        ("upper.mtx", CLEAN.replace("2 1 -1", "1 2 -1").encode()),
        ("matrix.mtx.gz", gzip.compress(CLEAN.encode())),
        ("matrix.mtx.bz2", bz2.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_harmless_changes(tmp_path, name, content):
    assert read(tmp_path, content, name).tolist() == [[4.5, -1], [-1, 3]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("4.5", "0.45D+01", "0.45D"),
        ("4.5", "4,5", "4,5"),
        ("4.5", "4 5", "4 were found"),
        ("real", "integer", "4.5.*integer"),
        ("2 2 3\n1", "2 2 4\n1 2 -1\n1", "both triangles"),
        ("2 2 3\n1", "2 2 2\n1", "promises 2 entries"),
        ("2 2 3\n1", "2,2,3\n1", "rows, columns, entries"),
        ("1 1 4.5", "0 0 4.5", "count from 1"),
        ("symmetric", "skew-symmetric", "zero diagonal"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, old, new, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, CLEAN.replace(old, new).encode())
