"""Test matrices, float64 references, and what it means for an estimate to be right."""

import functools
import inspect
import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxspec as js

needs_data = pytest.mark.skipif("JAXSPEC_DATA" not in os.environ, reason="JAXSPEC_DATA is not set")

estimator = SimpleNamespace(
    {
        name: functools.partial(verb, method=js.Chebyshev())
        for name, verb in vars(js).items()
        if inspect.isfunction(verb) and "method" in inspect.signature(verb).parameters
    }
)
"""The verbs, with `Chebyshev()` as their default method."""

KEY = jax.random.key(0)


def keys(count):
    return jax.random.split(KEY, count)


def with_spectrum(values, dtype=np.float64, seed=0):
    """A Hermitian matrix with these eigenvalues and random eigenvectors."""
    rng, rows = np.random.default_rng(seed), len(values)
    gaussian = rng.normal(size=(rows, rows))
    if np.issubdtype(dtype, np.complexfloating):
        gaussian = gaussian + 1j * rng.normal(size=(rows, rows))
    vectors = np.linalg.qr(gaussian)[0]
    matrix = (vectors * values) @ vectors.conj().T
    return ((matrix + matrix.conj().T) / 2).astype(dtype)


def grid_laplacian(side):
    """The singular Laplacian of a side × side grid graph."""
    path = scipy.sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    return scipy.sparse.csr_array(scipy.sparse.csgraph.laplacian(scipy.sparse.kronsum(path, path)))


def rbf(rows, noise):
    x = np.random.default_rng(0).uniform(0, 10, rows)
    return np.exp(-((x[:, None] - x[None, :]) ** 2) / 2) + noise * np.eye(rows)


def eigenvalues(matrix):
    dense = matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)
    return np.linalg.eigvalsh(dense.astype(np.result_type(dense, np.float64)))


def agrees(samples, truth, slack=0.0):
    """Whether the mean over the first axis is within four standard errors, entry by entry."""
    samples = np.asarray(samples) + np.float64(0)
    stderr = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    return bool(np.all(abs(samples.mean(axis=0) - truth) <= 4 * stderr + slack))


def covers(result, truth):
    """Whether the truth is within four reported standard errors."""
    return np.asarray(result.ok & (abs(result.value - truth) <= 4 * result.stderr))


@jax.jit
def with_shift_gradient(f, operator, keys, method=js.Chebyshev()):  # noqa: B008
    """For each key, the estimate and the derivative of its value in a shift."""

    def one(key):
        def value(shift):
            result = js.estimate(f, operator.shift(shift), key=key, method=method)
            return result.value, result

        return jax.grad(value, has_aux=True)(jnp.zeros((), operator.real_dtype))[::-1]

    return jax.vmap(one)(keys)


def assert_right(matrix, value, slope=None, f=js.functions.log, condition=1.0, draws=24, **options):
    """The error bars cover `value`, and the shift gradient is `slope` in the mean."""
    operator = js.as_operator(matrix)
    result, gradients = with_shift_gradient(f, operator, keys(draws), **options)
    assert result.value.dtype == operator.real_dtype
    # With eight degrees of freedom, one estimate in 250 lies beyond four standard errors.
    assert covers(result, value).mean() >= 23 / 24, (result, value, result.status)
    if slope is not None:
        relative = max(1e-3, condition * np.finfo(operator.dtype).eps / 4)
        assert agrees(gradients, slope, relative * abs(slope)), (gradients, slope)
    return result


def assert_right_logdet(matrix, **options):
    values = eigenvalues(matrix)
    condition = values[-1] / values[0]
    return assert_right(
        matrix, np.log(values).sum(), (1 / values).sum(), condition=condition, **options
    )
