"""Matrices on which other estimators are silently wrong: each is right, or refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from matrices import (
    KEY,
    agrees,
    assert_right,
    assert_right_logdet,
    covers,
    eigenvalues,
    estimator,
    grid_laplacian,
    keys,
    needs_data,
    rbf,
    with_shift_gradient,
    with_spectrum,
)

import jaxspec as js
from jaxspec import datasets
from jaxspec.functions import exp, inverse, log, power, xlogx

ROWS = 400
BULK = np.linspace(1, 4, ROWS)
LOW_RANK = np.random.default_rng(0).normal(size=(ROWS, 2))
POSITIVE = {
    "3I": 3 * np.eye(ROWS),
    "diagonal": np.diag(np.geomspace(1e-3, 1e3, ROWS)),
    "rank 2 plus I": LOW_RANK @ LOW_RANK.T + np.eye(ROWS),
    "Kronecker square plus I": np.kron(rbf(20, 0), rbf(20, 0)) + np.eye(ROWS),
    "tiny": with_spectrum(1e-20 * BULK),
    "huge": with_spectrum(1e20 * BULK),
    "outlier below": with_spectrum(np.r_[1e-3, BULK[1:]]),
    "outlier above": with_spectrum(np.r_[BULK[:-1], 4e3]),
}


def refusal(matrix, f=log, **options):
    result = estimator.estimate(f, matrix, key=KEY, **options)
    assert np.isnan(result.value)
    return js.Status[result.status]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", POSITIVE)
def test_logdet_is_right(name, dtype):
    assert_right_logdet(POSITIVE[name].astype(dtype))


@pytest.mark.parametrize("name", ["outlier below", "outlier above", "3I", "rank 2 plus I"])
def test_trace_of_inverse_is_right(name):
    values = eigenvalues(POSITIVE[name])
    result = assert_right(POSITIVE[name], (1 / values).sum(), -(values**-2.0).sum(), inverse)
    # Plain probes would leave a third of the outlier's 1,000 as noise.
    assert np.max(result.scatter) < 3


@pytest.mark.parametrize("rows", [1, 2, 15])
def test_small_matrices_have_no_probe_noise(rows):
    result = assert_right_logdet(with_spectrum(np.linspace(2, 9, rows)))
    assert np.max(result.stderr) < 1e-10


@pytest.mark.parametrize(
    "method", [js.Chebyshev(), js.Exact(), js.Lanczos()], ids=lambda m: type(m).__name__
)
def test_bad_matrices_are_refused_by_name(method):
    good = with_spectrum(BULK)
    for entry in (np.nan, np.inf):
        bad = good.copy()
        bad[3, 7] = bad[7, 3] = entry
        assert "Non-finite" in refusal(bad, method=method)
    assert "not Hermitian" in refusal(np.triu(good), method=method)
    assert "not positive definite" in refusal(with_spectrum(np.r_[-0.5, BULK[1:]]), method=method)
    rounded = good * (1 + 1e-15 * np.random.default_rng(0).normal(size=good.shape))
    assert covers(estimator.estimate(log, rounded, key=KEY, method=method), np.log(BULK).sum())


def test_a_barely_negative_eigenvalue_is_refused_quickly():
    diagonal = np.r_[-1e-3, np.linspace(1, 4, 1999)]
    result = estimator.estimate(log, js.operators.Matvec(lambda v: diagonal * v, diagonal), key=KEY)
    assert result.status == js.Status.not_positive
    assert result.matvecs < 50


def test_singular_laplacian():
    laplacian = grid_laplacian(24)
    values = np.maximum(eigenvalues(laplacian), 0)
    assert "singular" in refusal(laplacian)
    assert_right(laplacian, np.exp(values).sum(), np.exp(values).sum(), exp)
    assert_right(laplacian, scipy.special.xlogy(values, values).sum(), f=xlogx)
    assert_right(laplacian, np.sqrt(values).sum(), f=power(0.5))


def test_float32_kernels():
    assert "float64" in refusal(rbf(1500, 1e-6).astype(np.float32))
    assert_right_logdet(rbf(1500, 1e-2).astype(np.float32))


@pytest.mark.parametrize("degree", [None, js.degree.Optimal(40)])
def test_bounds_that_miss_the_spectrum_are_refused_saying_which_end(degree):
    def method(*bounds):
        return js.Chebyshev(bounds=bounds, degree=degree)

    matrix = with_spectrum(BULK)
    assert "below the lower" in refusal(matrix, method=method(1.3, 4.0))
    assert "above the upper" in refusal(matrix, method=method(1.0, 3.7))
    assert covers(
        estimator.estimate(log, matrix, key=KEY, method=method(1.0, 4.0)), np.log(BULK).sum()
    )


def test_one_eigenvalue_just_outside_a_claim_is_noticed():
    operator = js.as_operator(with_spectrum(np.r_[0.005, np.geomspace(0.01, 4, ROWS - 1)]))
    assert "below the lower" in refusal(operator, method=js.Chebyshev(bounds=(0.01, 4.0)))
    assert "below the lower" in refusal(operator.with_bounds(0.01, 4.0), f=power(-0.5))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_entropy_of_quantum_states(dtype):
    for weights in ([1.0], [0.4, 0.3, 0.2, 0.1], np.full(256, 1 / 256)):
        state = with_spectrum(np.pad(weights, (0, 256 - len(weights))), dtype)
        entropies = jax.vmap(
            lambda key, state=state: estimator.von_neumann_entropy(state, key=key)
        )(keys(8))
        np.testing.assert_allclose(entropies, scipy.special.entr(weights).sum(), atol=0.01)


@pytest.mark.parametrize("transpose", [False, True])
def test_smoothed_schatten_norm_at_repeated_and_zero_singular_values(transpose):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 24)))[0] for rows in (40, 24))
    left, right = (right, left) if transpose else (left, right)
    norm = jax.value_and_grad(
        lambda x, key: estimator.schatten_norm(x, 1.5, smoothing=0.1, key=key)
    )
    norms = jax.jit(jax.vmap(norm, in_axes=(None, 0)))
    for singular in (np.repeat([2.0, 1.0, 0.0], 8), np.zeros(24)):
        values, gradients = norms((left * singular) @ right.T, keys(200))
        total = np.sum((singular**2 + 0.1) ** 0.75)
        slopes = total ** (1 / 1.5 - 1) * singular * (singular**2 + 0.1) ** -0.25
        assert agrees(values**1.5, total, 1e-9)
        assert agrees(np.einsum("ir,kij,jr->kr", left, gradients, right), slopes, 1e-3)


def test_schatten_norm_neither_underflows_nor_overflows():
    matrix = LOW_RANK.astype(np.float32)
    exact = np.sum(np.linalg.svd(LOW_RANK, compute_uv=False) ** 12) ** (1 / 12)
    for scale in (1e-9, 1e9):
        np.testing.assert_allclose(
            estimator.schatten_norm(scale * matrix, 12, key=KEY), scale * exact, 1e-5
        )


def test_an_imaginary_shift_is_refused():
    assert "not Hermitian" in refusal(js.as_operator(np.eye(4)).shift(0.1j))


def test_log_trace_exp_does_not_overflow_in_float32():
    clique = scipy.sparse.coo_array(np.pad(np.ones((163, 163)) - np.eye(163), (0, 861)))
    noise = scipy.sparse.random_array((1024, 1024), density=0.003, rng=0)
    adjacency = ((clique + noise + noise.T) > 0).astype(np.float32)
    value = estimator.log_trace_exp(adjacency, key=KEY)
    np.testing.assert_allclose(value, scipy.special.logsumexp(eigenvalues(adjacency)), atol=2e-3)


def test_log_trace_exp_of_a_large_graph_is_not_lost_in_round_off():
    leaves = np.arange(1, 100_000)
    hubs = np.where(leaves <= 900, 0, leaves - 1 + (leaves == 901))
    edges = scipy.sparse.coo_array((np.ones(len(leaves)), (hubs, leaves)), (100_000,) * 2)
    # A star with eigenvalues ±30, beside a path whose eigenvalues add under 1e-7 of the trace.
    graph = js.as_operator((edges + edges.T).astype(np.float32))
    both = jax.value_and_grad(lambda scale: estimator.log_trace_exp(scale * graph, key=KEY))
    np.testing.assert_allclose(both(np.float32(1)), [30, 30], rtol=2e-5)


def test_kronecker_sum_with_rows_masked_out():
    factor, identity = rbf(20, 0.05), np.eye(20)
    mask = np.random.default_rng(0).random(400) > 0.2
    whole = js.operators.Kronecker(factor, identity) + js.operators.Kronecker(identity, factor)
    values = eigenvalues(
        (np.kron(factor, identity) + np.kron(identity, factor))[np.ix_(mask, mask)]
    )
    assert_right(js.operators.Submatrix(whole, mask), np.log(values).sum(), (1 / values).sum())


def test_untidy_input_gives_the_result_of_the_clean_matrix():
    clean = scipy.sparse.block_diag([grid_laplacian(5), np.zeros((3, 3))], format="coo")
    clean.eliminate_zeros()
    order = np.random.default_rng(0).permutation(2 * clean.nnz)
    halves = (np.tile(clean.data / 2, 2)[order], tuple(np.tile(i, 2)[order] for i in clean.coords))
    expected = estimator.log_trace_exp(clean, key=KEY)
    for matrix in (scipy.sparse.coo_array(halves, clean.shape), clean.astype(np.int32)):
        assert estimator.log_trace_exp(matrix, key=KEY) == expected
    dense = clean.toarray() != 0
    with jax.enable_x64(False):
        expected = estimator.log_trace_exp(dense.astype(np.float32), key=KEY)
        for dtype in (bool, np.int8, np.float16, jnp.bfloat16):
            assert estimator.log_trace_exp(dense.astype(dtype), key=KEY) == expected


def test_tolerance_is_met_or_reported_as_missed():
    def run(values, rtol):
        matrix = with_spectrum(values)
        return estimator.estimate(jnp.sin, matrix, key=KEY, rtol=rtol, max_probes=1024)

    symmetric = np.linspace(-9, 9, ROWS)
    zero = run(symmetric, 1e-2)
    assert zero.status == js.Status.tolerance
    assert zero.probes == 1024
    assert abs(zero.value) < 4 * zero.stderr
    negative = run(symmetric / 3 - 4, 5e-2)
    assert covers(negative, np.sin(symmetric / 3 - 4).sum())
    assert negative.half_width() <= 5e-2 * abs(negative.value)
    assert 16 < negative.probes < 1024


def test_mistakes_in_the_call_say_what_to_pass():
    assert estimator.logdet(np.zeros((0, 0)), key=KEY) == 0
    for call, message in [
        (lambda: estimator.logdet(np.ones((2, 3)), key=KEY), "square"),
        (lambda: estimator.logdet(lambda v: v, key=KEY), "like="),
        (lambda: estimator.logdet(np.eye(3)), "key="),
        (lambda: estimator.logdet(np.eye(3), key=0), "key="),
        (lambda: estimator.spectral_sum(np.eye(3), np.eye(3), key=KEY), "function comes first"),
        (lambda: js.Chebyshev(degree=30), "Adapted"),
        (lambda: js.Chebyshev(probes=0), "probes"),
        (
            lambda: estimator.logdet(js.operators.Toeplitz(np.ones(10**6)), method=js.Exact()),
            "too large for Exact",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_functions_that_do_not_suit_the_spectrum_are_refused():
    indefinite = with_spectrum(np.linspace(-1, 2, 64))
    assert "not positive" in refusal(indefinite, lambda x: 1 / x)
    assert "not positive" in refusal(indefinite, jnp.sqrt)
    assert "jump" in refusal(indefinite, jnp.sign)
    assert "log_trace_exp" in refusal(500 * indefinite, exp)
    nonlinear = js.operators.Matvec(lambda v: v + jnp.tanh(v), jnp.zeros(64))
    assert "not linear" in refusal(nonlinear)


@pytest.mark.parametrize("f, exact", [(log, np.log), (power(0.5), np.sqrt)], ids=["log", "sqrt"])
def test_prepared_method_survives_any_drift(f, exact):
    start = grid_laplacian(24) + 0.1 * scipy.sparse.eye_array(576)
    method = js.Chebyshev().prepare(f, start, key=KEY)
    for matrix in (start, 100 * start, start / 100, start - 0.099 * scipy.sparse.eye_array(576)):
        values = eigenvalues(matrix)
        slope = np.sum(f.derivative(values))
        # One eigenvalue carries the last gradient, whose draws are skewed.
        assert_right(matrix, exact(values).sum(), slope, f, draws=96, method=method)
    indefinite = js.as_operator(start - 0.101 * scipy.sparse.eye_array(576))
    result, gradients = with_shift_gradient(f, indefinite, keys(96), method=method)
    assert np.all(result.status == js.Status.not_positive)
    assert np.isnan(gradients).all()


@needs_data
@pytest.mark.parametrize(
    "name, dtype, value, slope",
    [
        ("1138_bus", np.float32, 4240.821185, 488.212),
        ("bcsstk27", np.float32, 13319.166956, 0.658879),
        ("bcsstk16", np.float64, 96826.292845, 74.000),
        ("bcsstk18", np.float64, 178262.815928, 1038.78),
    ],
)
def test_real_matrices_are_right(name, dtype, value, slope):
    assert_right(datasets.matrix(name).astype(dtype), value, slope, condition=5e5)


@needs_data
@pytest.mark.parametrize(
    "name, cause",
    [("tuma1", "not positive"), ("orsirr_1", "not Hermitian"), ("s3rmt3m3", "ill-conditioned")],
)
def test_real_matrices_are_refused(name, cause):
    assert cause in refusal(datasets.matrix(name))
