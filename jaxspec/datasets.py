"""The public data sets that the examples and benchmarks use.

Files live in the folder `JAXSPEC_DATA` if that is set, and in the user's cache otherwise. Each is
downloaded on first use and checked against its SHA-256 on every use. The loaders return NumPy and
SciPy arrays, with indices from 0, and need the extra `data`. Their authors are credited in
docs/data.md.

Example:
    >>> from jaxspec import datasets
    >>> datasets.names("graphs")
    ['facebook', 'email-enron', 'minnesota']
"""

import functools
import importlib
import os
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.io
from scipy.sparse import csr_array

from jaxspec import matrix_market

if TYPE_CHECKING:
    from pooch import Pooch

_GROUPLENS = "https://grouplens.org/datasets/movielens/"


class Split(NamedTuple):
    """A regression problem in float64: inputs of shape (n,) or (n, d), and targets (n,)."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


class Series(NamedTuple):
    """Readings `y` at strictly increasing times `x`, both float64 of shape (n,)."""

    x: np.ndarray
    y: np.ndarray


class Ratings(NamedTuple):
    """One rating a row: int32 `users` and `items`, counted from 0, and float32 `ratings`."""

    users: np.ndarray
    items: np.ndarray
    ratings: np.ndarray


class Video(NamedTuple):
    """I3D `features` (rows, 1024), about one row a second, and `scores` (20 people, frames)."""

    title: str
    features: np.ndarray
    scores: np.ndarray


class Tomograms(NamedTuple):
    """Measurements of ten three-qubit states, and the states that their authors inferred.

    `frequencies` (10, 27, 8) holds, for each state and each Pauli string in `settings`, the share
    of the `shots` that gave each outcome. Outcomes are in binary order, first qubit most
    significant, 0 for the eigenvalue +1. `states` (10, 8, 8) are the maximum-likelihood density
    matrices.
    """

    settings: tuple[str, ...]
    frequencies: np.ndarray
    shots: int
    states: np.ndarray


def fetch(name: str) -> Path:
    """The path of a checked file, such as "graphs/facebook.txt", downloaded if it is missing."""
    store = _store()
    _require_known(name, store.registry)
    path = store.abspath / name
    if path.exists():
        if f"sha256:{_extra('pooch').file_hash(str(path))}" != store.registry[name]:
            raise ValueError(f"{path} does not match its checksum. Delete or replace it.")
        return path
    if name not in store.urls:
        raise FileNotFoundError(
            f"{path} is missing, and MovieLens may not be redistributed. Get it from {_GROUPLENS}: "
            f"copy u1.base, u1.test and u.item from ml-100k.zip into {path.parent}, or pass the "
            "path of ratings.dat from ml-1m.zip or ml-10m.zip to `movielens`. (ml-1m-split.mat is "
            "moviedata.mat from Ruslan Salakhutdinov's matrix factorization code.)"
        )
    try:
        return Path(store.fetch(name))
    except OSError as error:
        raise FileNotFoundError(
            f"Could not download {store.urls[name]} ({type(error).__name__}). Save that file as "
            f"{path}, or set JAXSPEC_DATA to a folder that holds {name}."
        ) from error


def names(kind: str) -> list[str]:
    """The names that `matrix` (kind "matrices") or `graph` (kind "graphs") accepts."""
    _require_known(kind, ["matrices", "graphs"])
    return list(_files(kind))


def matrix(name: str) -> csr_array:
    """A float64 matrix of the SuiteSparse collection, such as "Dubcova1", with both triangles."""
    path = _fetch_stem("matrices", name)
    if path.suffix == ".mtx":
        return csr_array(matrix_market.read(path), dtype=np.float64)
    return csr_array(_read_matlab(path)["Problem"]["A"].item(), dtype=np.float64)


def graph(name: str) -> csr_array:
    """The symmetric 0/1 float64 adjacency matrix of "facebook", "email-enron" or "minnesota"."""
    path = _fetch_stem("graphs", name)
    if path.suffix == ".txt":
        rows, cols = np.loadtxt(path, dtype=np.int32, encoding="utf-8", unpack=True)
    else:
        rows, cols = _read_matlab(path)["A"].nonzero()
    nodes = max(rows.max(), cols.max()) + 1
    edges = csr_array((np.ones(len(rows)), (rows, cols)), shape=(nodes, nodes))
    return csr_array(edges + edges.T > 0, dtype=np.float64)


def minnesota_coordinates() -> np.ndarray:
    """Longitude and latitude (2642, 2) of the nodes of `graph("minnesota")`."""
    return _read_matlab(fetch("graphs/minnesota.mat"))["xy"]


def sound() -> Split:
    """A sound of 60,000 samples on a grid of spacing 1, with 691 of them held out in gaps."""
    columns = ["xtrain", "ytrain", "xtest", "ytest"]
    file = _read_matlab(fetch("gp/sound.mat"), variable_names=columns)
    return Split(*(file[column].ravel().astype(np.float64) for column in columns))


def humidity() -> Series:
    """Relative humidity in Szeged from 2006 to 2016, against hours since the first reading.

    The grid has spacing 1 and a few gaps. Repeated readings are dropped, as are the zeros, which
    mark a missing value.
    """
    pandas = _extra("pandas")
    table = pandas.read_csv(fetch("gp/szeged-weather.csv.zip"))
    table = table[table["Humidity"] > 0]
    times = pandas.to_datetime(table["Formatted Date"], utc=True)
    hours, first = np.unique((times - times.min()) / pandas.Timedelta(hours=1), return_index=True)
    return Series(hours, table["Humidity"].to_numpy()[first])


def uci(name: str, split: int = 0) -> Split:
    """The UCI regression set "pol", "elevators" or "kin40k", in one of its ten 90/10 splits."""
    _require_known(name, ["pol", "elevators", "kin40k"])
    _require_known(split, range(10))
    table = np.loadtxt(fetch(f"gp/{name}.csv.gz"), delimiter=",")
    held_out = np.loadtxt(fetch(f"gp/{name}-test-mask.csv.gz"), delimiter=",", usecols=split) == 1
    train, test = table[~held_out], table[held_out]
    return Split(train[:, :-1], train[:, -1], test[:, :-1], test[:, -1])


def movielens(name: str | os.PathLike[str]) -> tuple[Ratings, Ratings]:
    """Training and test ratings of MovieLens, which is never downloaded: get it from GroupLens.

    `name` is "100k" (GroupLens's first split), "1m" (Salakhutdinov's split), or the path of
    GroupLens's ratings.dat for 1M or 10M, of which a fixed random tenth is held out. Users and
    items are the file's numbers minus 1.
    """
    if name == "100k":
        train, test = (np.loadtxt(fetch(f"movielens/u1.{part}")) for part in ("base", "test"))
    elif name == "1m":
        file = _read_matlab(fetch("movielens/ml-1m-split.mat"))
        train, test = file["train_vec"], file["probe_vec"]
    else:
        table = _read_ratings(Path(name).expanduser())
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        held_out = np.random.RandomState(0).permutation(len(table)) < len(table) // 10
        train, test = table[~held_out], table[held_out]
    return _ratings(train), _ratings(test)


def movielens_titles() -> list[str]:
    """The title of each item of `movielens("100k")`."""
    with fetch("movielens/u.item").open(encoding="latin-1") as file:
        return [line.split("|")[1] for line in file]


def tvsum_videos() -> list[str]:
    """The names of the four videos that `tvsum` accepts."""
    stems = _files("video")
    return [stem.removeprefix("features_") for stem in stems if stem.startswith("features_")]


def tvsum(name: str) -> Video:
    """A video of TVSum, with each frame's importance from 1 to 5 as judged by 20 people."""
    _require_known(name, tvsum_videos())
    with _extra("h5py").File(fetch("video/tvsum50.mat")) as file:
        # MATLAB stores each field of each video behind a reference, and text as code points.
        def read(field: str) -> list[np.ndarray]:
            return [file[reference][()] for reference in file["tvsum50"][field][:, 0]]

        def read_text(field: str) -> list[str]:
            return ["".join(map(chr, codes.ravel())) for codes in read(field)]

        index = read_text("video").index(name)
        title, scores = read_text("title")[index], read("user_anno")[index]
    return Video(title, np.load(fetch(f"video/features_{name}.npy")), scores)


def bikes() -> Path:
    """The path of bikes.mp4, a short clip with scene cuts."""
    return fetch("video/bikes.mp4")


def ions(name: str = "024") -> Tomograms:
    """Tomography of the trapped-ion triple "024" or "531"."""
    _require_known(name, ["024", "531"])
    h5py = _extra("h5py")
    with h5py.File(fetch("quantum/reconstructions.h5")) as file:
        states = file[f"rho_{name}"][()]
    with h5py.File(fetch("quantum/tomograms.h5")) as file:
        measured = file[f"ions_{name}"]
        return Tomograms(tuple(measured.attrs["tomo_order"]), measured[()], 200, states)


_read_matlab = functools.partial(scipy.io.loadmat, spmatrix=False)


def _extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"jaxspec.datasets needs {module}: install the extra `data`.") from error


def _store() -> Pooch:
    pooch = _extra("pooch")
    store = pooch.create(os.environ.get("JAXSPEC_DATA") or pooch.os_cache("jaxspec"), base_url="")
    store.load_registry(Path(__file__).with_suffix(".txt"))
    return store


def _files(folder: str) -> dict[str, str]:
    return {Path(file).stem: file for file in _store().registry if file.startswith(f"{folder}/")}


def _fetch_stem(folder: str, stem: str) -> Path:
    files = _files(folder)
    _require_known(stem, files)
    return fetch(files[stem])


def _require_known(choice: object, known: Collection[object]) -> None:
    if choice not in known:
        raise ValueError(f"{choice!r} is not one of {', '.join(map(repr, known))}.")


def _read_ratings(path: Path) -> np.ndarray:
    if not path.is_file():
        raise FileNotFoundError(
            f'{path} is not a file. Pass "100k", "1m", or the path of ratings.dat from '
            f"ml-1m.zip or ml-10m.zip at {_GROUPLENS}."
        )
    try:
        # The separator is "::", so every second field is empty.
        return np.loadtxt(path, delimiter=":", usecols=(0, 2, 4), ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path} must have lines of the form user::item::rating::time.") from error


def _ratings(table: np.ndarray) -> Ratings:
    users, items = (table[:, column].astype(np.int32) - 1 for column in (0, 1))
    return Ratings(users, items, table[:, 2].astype(np.float32))
