"""The matrices of the benchmarks, with references that do not come from jaxspec."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import networkx
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial

from benchmarks.harness import timed
from jaxspec import datasets

Matrix = np.ndarray | scipy.sparse.csr_array


@dataclass
class Problem:
    """A matrix, with its eigenvalues if they have a closed form."""

    matrix: Matrix
    known_eigenvalues: np.ndarray | None = None

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.matrix)

    def dense(self) -> np.ndarray:
        return (self.matrix.toarray() if self.is_sparse else self.matrix).astype(np.float64)

    @functools.cached_property
    def eigenvalues(self) -> np.ndarray:
        known = self.known_eigenvalues
        return np.linalg.eigvalsh(self.dense()) if known is None else known

    def factored_logdet(self, ordering: str = "MMD_AT_PLUS_A") -> float:
        """By sparse LU with a symmetric ordering, or by dense Cholesky, in float64."""
        if not self.is_sparse:
            return 2 * np.log(np.diag(scipy.linalg.cholesky(self.dense(), overwrite_a=True))).sum()
        factor = scipy.sparse.linalg.splu(
            scipy.sparse.csc_array(self.matrix, dtype=np.float64),
            permc_spec=ordering,
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )
        return np.log(factor.U.diagonal()).sum()

    def best_splu_seconds(self) -> float:
        """The time of sparse LU with the best of its orderings. The given order is tried only
        where its band is narrow, since its fill is otherwise ruinous."""
        rows, columns = self.matrix.nonzero()
        is_narrow = abs(rows - columns).max() <= 150
        orderings = ("MMD_AT_PLUS_A", "COLAMD", *(["NATURAL"] if is_narrow else []))
        best = min(orderings, key=lambda ordering: timed(self.factored_logdet, ordering)[1])
        return min(timed(self.factored_logdet, best)[1] for _ in range(2))


def real(name: str) -> Problem:
    """A matrix of the SuiteSparse collection, in float64."""
    return Problem(scipy.sparse.csr_array(datasets.matrix(name)))


def grid(side: int, axes: int, shift: float) -> Problem:
    """The shifted Dirichlet Laplacian of a square or a cube, in float32."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    matrix = functools.reduce(
        scipy.sparse.kronsum, [line] * axes, shift * scipy.sparse.eye_array(1)
    )
    matrix = scipy.sparse.csr_array(matrix, dtype=np.float32)
    modes = 2 - 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1))
    rounded_shift = float(matrix[0, 0]) - 2 * axes
    return Problem(matrix, functools.reduce(np.add.outer, [modes] * axes).ravel() + rounded_shift)


def strip(width: int, length: int) -> Problem:
    """The Dirichlet Laplacian of a long grid."""
    across, along = (grid(side, 1, 0).matrix for side in (width, length))
    return Problem(scipy.sparse.csr_array(scipy.sparse.kronsum(across, along)))


def random_graph(rows: int) -> Problem:
    """I plus the Laplacian of a graph with three random edges for each row, in float32."""
    ends = np.random.default_rng(0).integers(rows, size=(2, 3 * rows), dtype=np.int32)
    edges = scipy.sparse.csr_array((np.ones(3 * rows), tuple(ends)), (rows, rows))
    edges += edges.T
    matrix = scipy.sparse.diags_array(edges.sum(axis=1) + 1) - edges
    return Problem(scipy.sparse.csr_array(matrix, dtype=np.float32))


def wishart(rows: int) -> Problem:
    """I plus the sample covariance of a quarter as many Gaussian vectors, in float32."""
    samples = np.random.default_rng(0).standard_normal((rows, rows // 4), np.float32)
    return Problem(samples @ samples.T / (rows // 4) + np.eye(rows, dtype=np.float32))


def adjacency(graph: networkx.Graph) -> scipy.sparse.csr_array:
    matrix = networkx.to_scipy_sparse_array(graph, dtype=np.float32)
    indices = (matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32))
    return scipy.sparse.csr_array((matrix.data, *indices), matrix.shape)


def laplacian(graph: networkx.Graph, shift: float) -> Problem:
    """The shifted Laplacian of a graph, in float32."""
    edges = adjacency(graph)
    matrix = scipy.sparse.diags_array(edges.sum(axis=1) + shift) - edges
    return Problem(scipy.sparse.csr_array(matrix, dtype=np.float32))


def regular(rows: int) -> networkx.Graph:
    return networkx.random_regular_graph(6, rows, seed=0)


def power_law(rows: int) -> networkx.Graph:
    return networkx.barabasi_albert_graph(rows, 4, seed=0)


def rbf(distances: np.ndarray) -> np.ndarray:
    return np.exp(-(distances**2) / 2)


def matern(distances: np.ndarray) -> np.ndarray:
    return (1 + 3**0.5 * distances) * np.exp(-(3**0.5) * distances)


def kernel(
    profile: Callable[[np.ndarray], np.ndarray], rows: int, axes: int, span: float, noise: float
) -> Problem:
    """A dense kernel matrix on points drawn from a cube of side `span`, in float32."""
    points = np.random.default_rng(0).uniform(0, span, (rows, axes))
    matrix = profile(scipy.spatial.distance.cdist(points, points)) + noise * np.eye(rows)
    return Problem(matrix.astype(np.float32))


def with_spectrum(values: np.ndarray, dtype: type = np.float64) -> Problem:
    """A dense matrix with these eigenvalues and random eigenvectors."""
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(len(values),) * 2))[0]
    matrix = (vectors * values) @ vectors.T
    return Problem(((matrix + matrix.T) / 2).astype(dtype))
