"""The paper's rates, on min −log det(A + diag θ) + ½‖θ − c‖², which is strongly convex."""

import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from matrices import KEY, grid_laplacian, keys, needs_data, with_spectrum

import jaxspec as js
from jaxspec import datasets
from jaxspec.degree import Fixed, Optimal

MATRIX, CENTER = with_spectrum(np.geomspace(0.1, 2, 10)), -0.8
BOX = js.optim.project(lambda theta: optax.projections.projection_box(theta, 0, 1.5))


def objective(theta, key=None, method=js.Exact()):  # noqa: B008
    logdet = js.logdet(MATRIX + jnp.diag(theta), key=key, method=method, throw=False)
    return jnp.sum((theta - CENTER) ** 2) / 2 - logdet


def sampled(law):
    method = js.Chebyshev(js.probes.Rademacher(4), law, (0.1, 3.5), max_degree=128)
    return lambda theta, key: objective(theta, key, method)


def optimum():
    def stationary(theta):
        return theta - CENTER - np.diag(np.linalg.inv(MATRIX + np.diag(theta)))

    return scipy.optimize.root(stationary, np.full(10, 0.5), tol=1e-14).x


def squared_errors(law):
    """The mean squared error after 100, 1,000 and 10,000 steps of projected SGD."""
    optimizer, loss = optax.chain(optax.sgd(js.optim.inverse_time(1.0)), BOX), sampled(law)

    def with_error(theta, key):
        return loss(theta, key), jnp.sum((theta - optimum()) ** 2)

    def run(key):
        return js.minimize(
            with_error, jnp.ones(10), optimizer, key=key, steps=10_000, has_aux=True
        ).aux

    return np.mean([run(key) for key in keys(8)], axis=0)[[99, 999, 9999]]


def test_sgd_error_falls_as_one_over_t_and_a_fixed_degree_stalls(optimized):
    unbiased, fixed = squared_errors(Optimal(3)), squared_errors(Fixed(3))
    assert -1.3 < np.log10(unbiased[2] / unbiased[0]) / 2 < -0.7
    assert fixed[2] > 0.7 * fixed[1]
    assert fixed[2] > 10 * unbiased[2]


def test_svrg_converges_linearly_to_round_off():
    def with_error(theta, key):
        return sampled(Optimal(8))(theta, key), jnp.linalg.norm(theta - optimum())

    optimizer = optax.chain(js.optim.svrg(period=40), optax.sgd(0.05), BOX)
    options = {"key": KEY, "steps": 1200, "exact_loss": objective, "has_aux": True}
    errors = np.asarray(js.minimize(with_error, jnp.ones(10), optimizer, **options).aux)
    assert np.all(errors[120:600:120] < 0.1 * errors[:480:120])
    assert errors[-1] < 1e-13


def fit_shift(matrix, best, optimizer, steps, **options):
    """Minimize c s − log det(A + s I), with c set by sparse LU so that `best` is the optimum."""
    operator, identity = js.as_operator(matrix), scipy.sparse.eye_array(matrix.shape[0])
    factor = scipy.sparse.linalg.splu(scipy.sparse.csc_array(matrix + best * identity))
    price = np.trace(factor.solve(identity.toarray()))

    def loss(theta, key, prepared):
        logdet = js.logdet(operator.shift(jnp.exp(theta)), key=key, method=prepared)
        return (price * jnp.exp(theta) - logdet) / matrix.shape[0]

    def prepare(theta, key):
        return js.Chebyshev(**options).prepare(
            js.functions.log, operator.shift(jnp.exp(theta)), key=key
        )

    start = jnp.log(3.0 * best)
    return np.exp(js.minimize(loss, start, optimizer, key=KEY, steps=steps, prepare=prepare).params)


def test_lbfgs_with_a_prepared_method():
    # The last iterate scatters by 1.4% with 16 probes, and so by about 0.5% with 128.
    found = fit_shift(grid_laplacian(24), 0.5, optax.lbfgs(), 12, probes=128)
    np.testing.assert_allclose(found, 0.5, rtol=0.02)


@needs_data
def test_fit_on_a_real_matrix_reaches_the_optimum_of_sparse_lu():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 200))
    np.testing.assert_allclose(
        fit_shift(datasets.matrix("Chem97ZtZ"), 5.0, optimizer, 200), 5, rtol=2e-3
    )
