"""The applications on real data, each beside an independent answer.

    python -m benchmarks.applications [networks] [video] [sensors] [ions] [ising] [curvature]
    python -m benchmarks.applications ising-20 tomography-14 frames-100000

The second line holds the large cases. Seconds include compilation. Decoding bikes.mp4 needs PyAV.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
import scipy.special
import scipy.stats

import jaxspec as js
from benchmarks.harness import print_machine, print_table, timed
from jaxspec import datasets
from jaxspec.applications import networks, quantum, selection

KEY = jax.random.key(0)
Rows = Iterator[list[Any]]


def log_estrada(matrix: Any) -> float:
    """From all the eigenvalues of a small graph, or the 8 that dominate a social network."""
    if matrix.shape[0] < 3000:
        return scipy.special.logsumexp(np.linalg.eigvalsh(matrix.toarray()))
    return scipy.special.logsumexp(scipy.sparse.linalg.eigsh(matrix, 8, which="LA")[0])


def network_rows(k: int = 50) -> Rows:
    for name in ("minnesota", "facebook", "email-enron"):
        yield [name, *_network_row(datasets.graph(name), k)]


def _network_row(matrix: Any, k: int) -> list[Any]:
    rng, size, exact = np.random.default_rng(0), matrix.shape[0], log_estrada(matrix)
    sample = rng.choice(size, 32, replace=False)
    units = scipy.sparse.eye_array(size, format="csc")[:, sample].toarray()
    central = np.log(np.sum(scipy.sparse.linalg.expm_multiply(matrix / 2, units) ** 2, axis=0))
    errors = abs(np.asarray(networks.log_subgraph_centrality(matrix, key=KEY))[sample] - central)

    def gain(pairs: Any) -> float:
        new = [(i, j) for i, j in pairs if i != j and not matrix[i, j]][:k]
        added = scipy.sparse.csr_array((np.ones(k), np.transpose(new)), matrix.shape)
        return log_estrada(matrix + added + added.T) - exact

    degrees = matrix.sum(axis=1)
    hubs = np.argsort(-degrees)[:200][np.transpose(np.triu_indices(200, 1))]
    by_degree = hubs[np.argsort(-degrees[hubs].prod(axis=1), stable=True)]
    choices = (networks.edges_to_add(matrix, k, key=KEY), by_degree, rng.choice(size, (2 * k, 2)))
    index = f"{networks.log_estrada_index(matrix, key=KEY):.5f} ({exact:.5f})"
    return [index, f"{np.median(errors):.1g}, {errors.max():.1g}", *map(gain, choices)]


def gaussian(x: np.ndarray, y: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-scipy.spatial.distance.cdist(x, y, "sqeuclidean") / width)


def greedy(points: np.ndarray, width: float, k: int) -> list[int]:
    """Exact greedy selection, which is Cholesky's factorization with pivoting."""
    residuals, factor, items = np.ones(len(points)), np.zeros((k, len(points))), []
    for step in range(k):
        items.append(item := int(residuals.argmax()))
        column = gaussian(points[[item]], points, width)[0] - factor[:, item] @ factor
        factor[step] = column / np.sqrt(residuals[item])
        residuals -= factor[step] ** 2
    return items


def summary(points: np.ndarray, k: int) -> tuple[np.ndarray, list[Any]]:
    """The picks under a Gaussian kernel of median width, and log dets beside them."""
    width = np.median(scipy.spatial.distance.pdist(points[:: len(points) // 1000 + 1]) ** 2)
    scaled = points / np.sqrt(width)
    kernel = js.operators.Kernel(lambda x, y: jnp.exp(-jnp.sum((x - y) ** 2)), scaled, store=False)
    picked, seconds = timed(functools.partial(selection.diverse, kernel, k, key=KEY))
    choices = (picked, selection.diverse(kernel, k, key=KEY, steps=0), greedy(points, width, k))
    logdets = (np.linalg.slogdet(gaussian(points[x], points[x], width))[1] for x in choices)
    return picked, [f"{k} of {len(points):,}", seconds, *(f"{x:.3f}" for x in logdets)]


def video_rows() -> Rows:
    """A summary has 15% of the rows. Its importance is the mean of TVSum's scores, from 1 to 5."""
    for name in datasets.tvsum_videos():
        _, features, scores = datasets.tvsum(name)
        parts = np.array_split(scores.mean(axis=0), len(features))
        importance, k = np.array([part.mean() for part in parts]), round(0.15 * len(features))
        picked, cells = summary(features.astype(float), k)
        uniform = ((np.arange(k) + 0.5) * len(features) / k).astype(int)
        chance = f"{importance.mean():.2f} ± {importance.std() * (0.85 / k) ** 0.5:.2f}"
        yield [name, *cells, importance[picked].mean(), importance[uniform].mean(), chance]
    import av

    with av.open(datasets.bikes()) as clip:
        frames = [
            x.to_ndarray(width=16, height=8, format="rgb24").ravel() for x in clip.decode(video=0)
        ]
    yield ["bikes.mp4", *summary(np.array(frames, float), 8)[1], "", "", ""]


def frame_rows() -> Rows:
    """Simulated features: 500 shots of 200 frames, each a random walk from its own start."""
    rng = np.random.default_rng(0)
    shots = rng.normal(size=(500, 1, 16)) + 0.03 * rng.normal(size=(500, 200, 16)).cumsum(axis=1)
    yield ["simulated", *summary(shots.reshape(-1, 16), 100)[1], "", "", ""]


def sensor_rows(k: int = 30) -> Rows:
    """The prior's precision is the Laplacian of the Minnesota roads plus 0.01."""
    roads = datasets.graph("minnesota")
    precision = (scipy.sparse.diags_array(roads.sum(axis=1) + 0.01) - roads).tocsr()
    prior, size = np.linalg.inv(precision.toarray()), roads.shape[0]

    def variance(items: Any) -> str:
        readings = prior[np.ix_(items, items)] + np.eye(len(items))
        drop = np.trace(np.linalg.solve(readings, prior[items] @ prior[items].T))
        return f"{np.trace(prior) - drop:.1f}"

    posterior, rival = prior.copy(), []
    for _ in range(k):
        rival.append(j := np.argmax(np.sum(posterior**2, axis=0) / (posterior.diagonal() + 1)))
        posterior -= np.outer(posterior[j], posterior[j]) / (posterior[j, j] + 1)
    picked, seconds = timed(lambda: selection.a_optimal(precision, np.arange(size), k, key=KEY))
    chance = np.random.default_rng(0).choice(size, k, replace=False)
    yield [k, seconds, *map(variance, (picked, rival, chance)), f"{np.trace(prior):.1f}"]


def fidelity(first: np.ndarray, second: np.ndarray) -> float:
    return np.sqrt(np.maximum(np.linalg.eigvals(first @ second).real, 0)).sum() ** 2


def ion_rows() -> Rows:
    for name in ("024", "531"):
        measured, fidelities = datasets.ions(name), []
        for frequencies, theirs in zip(measured.frequencies, measured.states, strict=True):
            strings, means, stderr = quantum.pauli_means(
                measured.settings, frequencies, measured.shots
            )
            state = quantum.max_entropy(strings, means, stderr=stderr, key=KEY)
            fidelities.append(fidelity(np.asarray(state.to_dense()), theirs))
        yield [name, len(fidelities), min(fidelities), np.median(fidelities), max(fidelities)]


def chain(qubits: int, words: tuple[str, ...] = ("ZZ", "X")) -> list[str]:
    """Each word at each place on an open chain."""
    places = ((word, i) for word in words for i in range(qubits + 1 - len(word)))
    return [("I" * i + word).ljust(qubits, "I") for word, i in places]


def free_fermions(coefficients: jax.Array, beta: Any) -> jax.Array:
    """The exact log Z of Σ c ZZ + Σ c X on an open chain (Lieb, Schultz and Mattis, 1961)."""
    couplings, fields = jnp.split(coefficients, [len(coefficients) // 2])
    modes = jnp.linalg.svd(jnp.diag(fields) + jnp.diag(couplings, 1), compute_uv=False)
    return jnp.sum(jnp.logaddexp(beta * modes, -beta * modes))


def ising_rows(qubits: int) -> Rows:
    """The critical chain at 50 temperatures, in float64."""
    with jax.enable_x64():
        couplings, betas = -jnp.ones(2 * qubits - 1), jnp.linspace(0.06, 3, 50)
        H = quantum.pauli_sum(chain(qubits), couplings)
        found, seconds = timed(lambda: quantum.thermal(H, betas, key=KEY))
        log_z, slope = jax.vmap(jax.value_and_grad(free_fermions, 1), (None, 0))(couplings, betas)
        truths = {"log_z": log_z, "energy": -slope, "entropy": log_z - betas * slope}
        for name, exact in truths.items():
            errors, stderr = abs(getattr(found, name) - exact), getattr(found, f"{name}_stderr")
            yield [qubits, seconds, name, float(errors.max()), float(jnp.max(errors / stderr))]


def tomography_rows(qubits: int) -> Rows:
    """A disordered Ising chain's Gibbs state, from the exact means of its terms, in float32."""
    truth = jnp.asarray(-np.random.default_rng(0).uniform(0.3, 1, 2 * qubits - 1))
    log_z, slope = jax.value_and_grad(free_fermions)(truth, 1.0)
    state, seconds = timed(lambda: quantum.max_entropy(chain(qubits), -slope, key=KEY))
    fitted_log_z, fitted_slope = jax.value_and_grad(free_fermions)(state.coefficients, 1.0)
    divergence = fitted_log_z - log_z - jnp.sum((state.coefficients - truth) * slope)
    misses = (abs(state.coefficients - truth).max(), abs(fitted_slope - slope).max(), divergence)
    yield [qubits, seconds, *map(float, misses)]


def curvature_rows() -> Rows:
    """A tanh network of 1,000 weights, trained on 1,000 rows of the UCI set elevators."""
    x, y = (scipy.stats.zscore(part[:1000], axis=0) for part in datasets.uci("elevators")[:2])
    x, cut = np.nan_to_num(x), 50 * (x.shape[1] + 1)

    def predict(w: jax.Array) -> jax.Array:
        return jnp.tanh(jnp.c_[x, jnp.ones(len(x))] @ w[:cut].reshape(-1, 50)) @ w[cut:]

    def misfit(outputs: jax.Array) -> jax.Array:
        return jnp.sum((outputs - y) ** 2) / (2 * 0.4**2)

    def loss(w: jax.Array, key: Any = None) -> jax.Array:
        return misfit(predict(w)) + 10 * w @ w / 2

    start = 0.1 * jax.random.normal(KEY, (cut + 50,))
    w = js.minimize(loss, start, optax.adam(0.01), key=KEY, steps=1000).params
    values = np.linalg.eigvalsh(np.asarray(jax.jit(jax.hessian(loss))(w), float))
    width = 0.01 * values.max()
    grid, density = js.spectrum(js.operators.Hessian(loss, w), key=KEY).density(width=width)
    exact = scipy.stats.norm.pdf(np.asarray(grid)[:, None], values, width).mean(axis=1)

    priors = np.geomspace(3, 300, 400)
    curvature = js.operators.GaussNewton(predict, misfit, w)
    found = js.spectrum(curvature, lambda x: jnp.log(x + priors[0]), key=KEY)
    logdets = jax.vmap(lambda prior: found.sum(lambda x: jnp.log(x + prior)))(priors)
    jacobian = np.asarray(jax.jit(jax.jacfwd(predict))(w), float) / 0.4
    dense = np.log(np.linalg.eigvalsh(jacobian.T @ jacobian) + priors[:, None]).sum(axis=1)
    fit = len(w) * np.log(priors) - priors * float(w @ w)
    tuned = (priors[np.argmax(fit - each)] for each in (logdets, dense))
    yield [len(w), float(np.trapezoid(abs(density - exact), grid)), *tuned]


_SUMMARY = ["video", "picks", "s", "log det", "without relaxation", "greedy"]
_SUMMARY += ["importance", "uniform", "random"]
_ISING = ["qubits", "s", "quantity", "largest error", "largest error / stderr"]
_TOMOGRAPHY = ["qubits", "s", "largest error of a coefficient", "of a mean", "relative entropy"]
_NETWORKS = ["graph", "log Estrada index (exact)", "log centrality error: median, largest"]
_NETWORKS += ["gain from 50 edges", "by degree", "random"]
TABLES: dict[str, tuple[list[str], Callable[[], Rows]]] = {
    "networks": (_NETWORKS, network_rows),
    "video": (_SUMMARY, video_rows),
    "sensors": (["sensors", "s", "total variance", "exact greedy", "random", "none"], sensor_rows),
    "ions": (["ions", "states", "least fidelity", "median", "greatest"], ion_rows),
    "ising": (_ISING, functools.partial(ising_rows, 16)),
    "curvature": (["weights", "L¹ error of density", "prior precision", "dense"], curvature_rows),
}
LARGE: dict[str, tuple[list[str], Callable[[], Rows]]] = {
    "ising-20": (_ISING, functools.partial(ising_rows, 20)),
    "tomography-14": (_TOMOGRAPHY, functools.partial(tomography_rows, 14)),
    "frames-100000": (_SUMMARY, frame_rows),
}

if __name__ == "__main__":
    print_machine()
    for table in sys.argv[1:] or TABLES:
        header, rows = (TABLES | LARGE)[table]
        print_table(header, rows())
