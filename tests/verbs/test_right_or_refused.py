"""Over verbs, functions, spectra, vectors and dtypes, every result is right or refused.

JAXSPEC_DRAWS sets the number of draws, and `--hypothesis-show-statistics` counts the refusals.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from hypothesis import HealthCheck, event, example, given, settings
from hypothesis import strategies as st
from jax.tree_util import Partial
from matrices import with_spectrum

import jaxspec as js
from jaxspec.functions import exp, inverse, log, power, xlogx

ROWS = 48
SPECTRA = {
    "graded": lambda rng, low: np.geomspace(low, 1, ROWS),
    "even": lambda rng, low: np.linspace(low, 1, ROWS),
    "two clusters": lambda rng, low: np.resize([low, 1], ROWS),
    "one small": lambda rng, low: np.r_[low, rng.uniform(0.5, 1, ROWS - 1)],
    "one large": lambda rng, low: np.r_[1, low * rng.uniform(1, 2, ROWS - 1)],
    "singular": lambda rng, low: np.r_[np.zeros(5), rng.uniform(low, 1, ROWS - 5)],
    "indefinite": lambda rng, low: np.r_[-low, rng.uniform(0.1, 1, ROWS - 1)],
}
VECTORS = {
    "random": lambda rng, basis: rng.normal(size=ROWS),
    "one row": lambda rng, basis: np.eye(ROWS)[rng.integers(ROWS)],
    "lowest mode": lambda rng, basis: basis[:, 0],
    "highest mode": lambda rng, basis: basis[:, -1],
}
BUILT_IN = {
    "log": (log, np.log),
    "inverse": (inverse, np.reciprocal),
    "exp": (exp, np.exp),
    "sqrt": (power(0.5), lambda x: np.sqrt(np.maximum(x, 0))),
    "xlogx": (xlogx, lambda x: -scipy.special.entr(np.maximum(x, 0))),
}
SHAPES = ["oscillating", "step", "peak", "decay"]


def shaped(xp, weights, rate, center, x):
    """One function for all the shapes, so that they compile once."""
    y = rate * (x - center)
    step = xp.exp(-xp.logaddexp(0, y))
    shapes = xp.cos(y), step, xp.exp(-y * y / 2), xp.exp(-rate * x / 10)
    return sum(weight * shape for weight, shape in zip(weights, shapes, strict=True))


def function(name, rate, center, dtype):
    if name in BUILT_IN:
        return BUILT_IN[name]
    parameters = [np.asarray(x, dtype) for x in (np.equal(SHAPES, name), rate, center)]
    return Partial(on_device, *parameters), Partial(shaped, np, *(1.0 * x for x in parameters))


def on_device(*arguments):
    return shaped(jnp, *arguments)


@settings(
    max_examples=int(os.environ.get("JAXSPEC_DRAWS", 16)), suppress_health_check=list(HealthCheck)
)
@example(seed=920)  # The root of an eigenvalue that is negative by round-off.
@example(seed=1231)  # A product whose terms underflow.
@given(seed=st.integers(0, 2**30))
def test_right_or_refused(seed):
    rng = np.random.default_rng(seed)
    verb = rng.choice(["estimate", "spectral_sum", "apply", "quadratic_form", "entries"])
    name, kind, start = (rng.choice(x) for x in ([*BUILT_IN, *SHAPES], [*SPECTRA], [*VECTORS]))
    dtype, method = rng.choice([np.float32, np.float64]), rng.choice([js.Chebyshev(), js.Auto()])
    scale = {"exp": rng.uniform(-80, 80)}.get(
        name, 10 ** rng.uniform(-6, 6) if name in BUILT_IN else 1
    )
    values = scale * SPECTRA[kind](rng, 10 ** -rng.uniform(0, 7))
    is_diagonal, rtol = rng.random() < 0.2, rng.choice([None, 1e-3])
    matrix = (np.diag(values) if is_diagonal else with_spectrum(values, seed=seed)).astype(dtype)
    values, basis = np.linalg.eigh(matrix.astype(float))
    vector = VECTORS[start](rng, basis).astype(dtype)
    f, exact = function(name, 10 ** rng.uniform(0, 3.5), rng.choice(values), dtype)
    with np.errstate(all="ignore"):
        heights, parts = exact(values), vector.astype(float) @ basis
    options = {"key": jax.random.key(seed), "method": method, "throw": True}

    try:
        if verb in ("estimate", "spectral_sum"):
            truth, result = heights.sum(), js.estimate(f, matrix, **options)
            found, allowed = result.value, result.half_width(1 - 1e-5)
            if verb == "spectral_sum":
                found = js.spectral_sum(f, matrix, **options)
                noise = result.scatter * allowed / max(result.stderr, 1e-300)
                allowed = min(allowed, 3 * noise + 0.01 * np.sum(abs(heights)) + 1e-6 * ROWS)
        elif verb == "entries":
            truth, rows = (basis * heights) @ basis[0], np.arange(ROWS)
            result = js.estimate_entries(f, matrix, rows, 0, **options)
            found, allowed = result.value, np.linalg.norm(result.half_width(1 - 1e-5).astype(float))
        elif verb == "apply":
            found, truth = js.apply(f, matrix, vector, rtol, **options), basis @ (heights * parts)
            allowed = (rtol or 0.01) * np.linalg.norm(truth)
        else:
            found, truth = js.quadratic_form(f, matrix, vector, rtol, **options), heights @ parts**2
            # Without `rtol`, a form of an f with both signs is judged beside its terms.
            both_signs = rtol is None and heights.min() < 0 < heights.max()
            size = np.linalg.norm(heights * parts) * np.linalg.norm(parts)
            allowed = (rtol or 0.01) * (size if both_signs else abs(truth))
    except js.Refusal as refusal:
        event(f"refused: {str(refusal)[:40]}")
        is_easy = name in ("log", "inverse") and values[0] > 1e-3 * values[-1] > 0
        assert not (is_easy and start == "random" and rtol is None), refusal
        return
    event("answered")
    # The reference has round-off of its own.
    allowed = float(allowed) + 1e-13 * abs(heights).max()
    case = verb, name, kind, start, dtype, type(method).__name__, is_diagonal, rtol
    assert np.linalg.norm(np.asarray(found, float) - truth) <= allowed, case
