"""Pauli sums, thermal states and tomography, against dense matrices."""

import functools
import itertools

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import jaxspec as js
from jaxspec.applications import quantum

KEY = jax.random.key(0)
PAULI = {"I": np.eye(2), "X": [[0, 1], [1, 0]], "Y": [[0, -1j], [1j, 0]], "Z": [[1, 0], [0, -1]]}


def dense(strings, coefficients):
    terms = (functools.reduce(np.kron, map(PAULI.get, string), 1) for string in strings)
    return sum(c * term for c, term in zip(coefficients, terms, strict=True))


def gibbs(H):
    weights = scipy.linalg.expm(-H)
    return weights / np.trace(weights)


@pytest.mark.parametrize("strings", [["XYZ", "YYY", "ZIZ", "XXI", "XYZ"], ["YYI", "XXZ", "IIX"]])
def test_a_pauli_sum_is_its_matrix(strings):
    coefficients = np.cos(np.arange(len(strings)))
    operator, matrix = quantum.pauli_sum(strings, coefficients), dense(strings, coefficients)
    assert (operator.dtype.kind == "c") == matrix.imag.any()
    weights, off = np.arange(8.0), abs(matrix - np.diag(matrix.diagonal()))
    found = jax.jit(lambda A: (A.to_dense(), A.diagonal(), A.radii(), A.squares(weights)))(operator)
    exact = (matrix, matrix.diagonal(), off.sum(axis=1), weights @ off**2 @ weights)
    for ours, theirs in zip(found, exact, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_thermal_quantities_lie_within_their_errors():
    pieces = [(word, i) for word in ("ZZ", "X") for i in range(10 - len(word))]
    strings = [("I" * i + word).ljust(9, "I") for word, i in pieces]
    H, betas = quantum.pauli_sum(strings, -np.ones(17)), np.array([0.2, 1.0, 6.0])
    values, vectors = np.linalg.eigh(dense(strings, -np.ones(17)).real)
    weights = np.exp(-np.outer(betas, values))
    shares = weights / weights.sum(axis=1, keepdims=True)
    own = np.diag(vectors.T @ dense(strings[:1], [1]) @ vectors)
    entropy = -np.sum(shares * np.log(shares), axis=1)
    exact = np.hstack([np.log(weights.sum(axis=1)), shares @ values, entropy, shares @ own])

    def draw(key):
        found = quantum.thermal(H, betas, key=key, observables=strings[:1], method=js.Chebyshev())
        return np.hstack([np.ravel(x) for x in found]).reshape(2, -1)

    found, stderr = np.stack([draw(key) for key in jax.random.split(KEY, 300)], axis=1)
    assert stderr.max() < 0.1
    ratios = np.sqrt(np.mean((found - exact) ** 2, axis=0) / np.mean(stderr**2, axis=0))
    # Error bars after deflation are widened by half, for skewed samples, so ratios are near 2/3.
    assert np.all(abs(ratios - 1) < 0.45)
    assert np.mean(abs(found - exact) < 1.96 * stderr, axis=0).min() >= 0.92


def test_max_entropy_recovers_a_state_from_its_frequencies():
    strings = ["XY", "ZI", "IY", "ZX"]
    state = gibbs(dense(strings, [0.8, -1.0, 0.3, 0.5]))
    settings = ["".join(bases) for bases in itertools.product("XYZ", repeat=2)]

    def frequencies(setting):
        basis = np.kron(*(np.linalg.eigh(PAULI[letter])[1][:, ::-1] for letter in setting))
        return np.diag(basis.conj().T @ state @ basis).real

    measured, means, stderr = quantum.pauli_means(settings, [*map(frequencies, settings)], 10**8)
    np.testing.assert_allclose(
        means, [np.trace(dense([s], [1]) @ state) for s in measured], 0, 1e-9
    )
    found = quantum.max_entropy(measured, means, stderr=stderr, method=js.Exact())
    np.testing.assert_allclose(found.to_dense(), state, atol=1e-4)
    entropy = scipy.special.entr(np.linalg.eigvalsh(state)).sum()
    assert found.fit.losses[-1] == pytest.approx(entropy, 1e-5)


def test_max_entropy_takes_matrices_in_any_units():
    found = quantum.max_entropy([np.diag([0.0, 1e4])], [2e3], method=js.Exact())
    np.testing.assert_allclose(found.to_dense(), np.diag([0.8, 0.2]), atol=1e-4)
    with pytest.raises(js.Refusal, match="no state with these means"):
        quantum.max_entropy([np.diag([0.0, 1e4])], [-2e3], method=js.Exact())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantum.pauli_sum(["XX", "Z"], [1, 1]), "equal length"),
        (lambda: quantum.pauli_sum(["XA"], [1]), "I, X, Y and Z"),
        (lambda: quantum.pauli_sum(["XX"], [1j]), "real coefficients"),
        (lambda: quantum.pauli_sum(["X" * 40], [1]), "fewer qubits"),
        (lambda: quantum.thermal(np.eye(2), [-1.0], key=KEY), "≥ 0"),
        (lambda: quantum.max_entropy(["X", "Z"], [0.1], key=KEY), "one real mean"),
        (lambda: quantum.max_entropy(["X"], [np.nan], key=KEY), "finite"),
        (lambda: quantum.pauli_means(["X"], [[150, 50]], 200), "sum to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
