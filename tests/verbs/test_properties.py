"""Over random spectra, scales, dtypes and sizes, every result is right or refused."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import eigenvalues, estimator, keys, with_spectrum

from jaxspec.functions import exp, log, xlogx

SPECTRA = {
    "graded": lambda rng, rows, low: np.geomspace(low, 1, rows),
    "even": lambda rng, rows, low: np.linspace(low, 1, rows),
    "two clusters": lambda rng, rows, low: rng.choice([low, 1], rows),
    "one small": lambda rng, rows, low: np.r_[low, rng.uniform(0.5, 1, rows - 1)],
    "one large": lambda rng, rows, low: np.r_[1, low * rng.uniform(1, 2, rows - 1)],
    "indefinite": lambda rng, rows, low: np.r_[-low, rng.uniform(0.1, 1, rows - 1)],
}
FUNCTIONS = {
    "log": (log, np.log),
    "exp": (exp, np.exp),
    "xlogx": (xlogx, lambda x: -scipy.special.entr(np.maximum(x, 0))),
}
# Each combination compiles, so sizes and dtypes are spread over the functions.
CASES = [
    ("log", 1, np.float32),
    ("log", 7, np.complex64),
    ("log", 150, np.float32),
    ("exp", 90, np.float32),
    ("xlogx", 33, np.complex128),
]


@pytest.mark.parametrize("name, rows, dtype", CASES)
@settings(max_examples=60)
@given(
    kind=st.sampled_from(list(SPECTRA)),
    digits=st.floats(0, 9),
    scale=st.integers(-15, 15),
    seed=st.integers(0, 999),
)
def test_right_or_refused(name, rows, dtype, kind, digits, scale, seed):
    f, exact = FUNCTIONS[name]
    size = 4.0 * scale if name == "exp" else 10.0**scale
    values = size * SPECTRA[kind](np.random.default_rng(seed), rows, 10**-digits)
    matrix = with_spectrum(values, dtype, seed)
    result = estimator.estimate(f, matrix, key=keys(1000)[seed])
    if result.ok:
        truth = exact(eigenvalues(matrix)).sum()
        assert abs(result.value - truth) <= result.half_width(1 - 1e-5), (result, truth)
    else:
        assert np.isnan(result.value)
        overflows = values.max() > 80
        assert overflows if name == "exp" else kind == "indefinite" or digits > 5, result
