import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.linalg import eigsh, splu
from scipy.special import entr

from jaxspec import datasets

pooch = pytest.importorskip("pooch")
needs_data = pytest.mark.skipif(not os.environ.get("JAXSPEC_DATA"), reason="needs JAXSPEC_DATA")


@pytest.fixture(autouse=True)
def requested(monkeypatch):
    """Cut off the network, and record the addresses that were asked for."""
    addresses = []

    def offline(self, url, *args):
        addresses.append(url)
        raise ConnectionError("no network")

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", offline)
    return addresses


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSPEC_DATA", str(tmp_path))
    return tmp_path


def test_without_a_network_the_error_says_which_file_to_put_where(folder, requested):
    with pytest.raises(FileNotFoundError) as error:
        datasets.graph("facebook")
    assert requested[0] in str(error.value)
    assert str(folder / "graphs" / "facebook.txt") in str(error.value)


def test_the_default_folder_is_the_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("JAXSPEC_DATA", raising=False)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
    with pytest.raises(FileNotFoundError) as error:
        datasets.bikes()
    assert str(tmp_path / "jaxspec" / "video" / "bikes.mp4") in str(error.value)


def test_a_download_is_checked_and_kept(folder, monkeypatch):
    edges = b"# unsorted, repeated, and in one direction\n2 1\n0 1\n0 1\n"
    served = [edges, b"not the file"]
    monkeypatch.setattr(
        pooch.HTTPDownloader, "__call__", lambda _, url, to, __: Path(to).write_bytes(served.pop())
    )
    store = datasets._store()
    store.registry["graphs/facebook.txt"] = f"sha256:{hashlib.sha256(edges).hexdigest()}"
    monkeypatch.setattr(datasets, "_store", lambda: store)

    with pytest.raises(ValueError, match="does not match"):
        datasets.graph("facebook")
    for _ in range(2):
        assert datasets.graph("facebook").toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


def test_a_changed_file_is_refused_and_left_alone(folder, requested):
    path = folder / "video" / "bikes.mp4"
    path.parent.mkdir()
    path.write_text("mine")
    with pytest.raises(ValueError, match="checksum"):
        datasets.bikes()
    assert path.read_text() == "mine" and not requested


@pytest.mark.parametrize("name", ["100k", "1m", "10m"])
def test_movielens_is_never_downloaded(folder, requested, name):
    with pytest.raises(FileNotFoundError, match="grouplens"):
        datasets.movielens(name)
    assert not requested


def test_movielens_reads_a_file_from_grouplens(tmp_path):
    path = tmp_path / "ratings.dat"
    path.write_text("".join(f"{i + 1}::{2 * i + 1}::3.5::978300760\n" for i in range(30)))
    train, test = datasets.movielens(path)
    assert len(test.users) == 3 and sorted([*train.users, *test.users]) == list(range(30))
    assert np.all(train.items == 2 * train.users) and np.all(train.ratings == 3.5)
    path.write_text("1,2,3.5,978300760\n")
    with pytest.raises(ValueError, match="user::item"):
        datasets.movielens(path)


def test_unknown_names_list_the_known_ones():
    with pytest.raises(ValueError, match="Dubcova1"):
        datasets.matrix("dubcova")
    with pytest.raises(ValueError, match="8, 9"):
        datasets.uci("pol", split=10)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pooch", None)
    with pytest.raises(ImportError, match="extra `data`"):
        datasets.sound()


@needs_data
@pytest.mark.parametrize(
    ("name", "nonzeros", "logdet"),
    [("Dubcova1", 253_009, 2801.483507), ("1138_bus", 4054, 4240.821185)],
)
def test_matrices(name, nonzeros, logdet):
    matrix = datasets.matrix(name)
    assert matrix.format == "csr" and matrix.nnz == nonzeros
    pivots = splu(matrix.tocsc()).U.diagonal()
    assert np.log(np.abs(pivots)).sum() == pytest.approx(logdet, abs=1e-5)


@needs_data
def test_graphs():
    sizes = {
        "facebook": (4039, 176_468),
        "email-enron": (36_692, 367_662),
        "minnesota": (2642, 6606),
    }
    graphs = {name: datasets.graph(name) for name in datasets.names("graphs")}
    assert {name: (graph.shape[0], graph.nnz) for name, graph in graphs.items()} == sizes
    assert all(np.all(graph.data == 1) and (graph != graph.T).nnz == 0 for graph in graphs.values())
    assert eigsh(graphs["facebook"], 1)[0] == pytest.approx(162.373942)
    assert datasets.minnesota_coordinates().shape == (2642, 2)


@needs_data
def test_regression_sets():
    sound = datasets.sound()
    assert [len(column) for column in sound] == [59_309, 59_309, 691, 691]
    np.testing.assert_array_equal(np.sort(np.r_[sound.x_train, sound.x_test]), np.arange(1, 60_001))
    hours, humidity = datasets.humidity()
    assert len(hours) == 96_453 - 24 - 22 and np.diff(hours).min() == 1 and np.all(hours % 1 == 0)
    assert humidity.min() > 0 and humidity.max() == 1
    first, second = datasets.uci("pol"), datasets.uci("pol", split=1)
    assert first.x_train.shape == (13_500, 26) and first.y_test.shape == (1500,)
    assert not np.array_equal(first.y_test, second.y_test)


@needs_data
@pytest.mark.parametrize(
    ("name", "sizes", "users"), [("100k", [80_000, 20_000], 943), ("1m", [900_000, 100_209], 6040)]
)
def test_movielens(name, sizes, users):
    try:
        train, test = datasets.movielens(name)
    except FileNotFoundError:
        pytest.skip("MovieLens comes from GroupLens")
    assert [len(train.ratings), len(test.ratings)] == sizes
    assert (train.users.min(), train.users.max()) == (0, users - 1)
    assert np.unique(train.ratings).tolist() == [1, 2, 3, 4, 5]
    if name == "100k":
        assert datasets.movielens_titles()[0] == "Toy Story (1995)"


@needs_data
def test_videos():
    assert len(datasets.tvsum_videos()) == 4 and datasets.bikes().is_file()
    for name in datasets.tvsum_videos():
        video = datasets.tvsum(name)
        people, frames = video.scores.shape
        assert people == 20 and 24 < frames / len(video.features) < 33


@needs_data
def test_ions():
    ions = datasets.ions("024")
    assert ions.frequencies.shape == (10, 27, 8) and len(ions.settings) == 27
    counts = ions.frequencies * ions.shots
    np.testing.assert_allclose(counts, counts.round(), atol=1e-9)
    entropy = entr(np.linalg.eigvalsh(ions.states[0]).clip(0)).sum()
    assert entropy == pytest.approx(0.280894, abs=1e-6)
    # The order of outcomes: in the Z basis they are the diagonal, up to shot noise of 0.5/√200.
    in_z = ions.frequencies[:, ions.settings.index("ZZZ")]
    np.testing.assert_allclose(in_z, np.einsum("sii->si", ions.states).real, atol=4 * 0.036)
