"""Estimate a spectral sum of a Matrix Market file, or with no file, run a short demonstration."""

import argparse
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import scipy.sparse
from jax import Array

import jaxspec as js
from jaxspec import matrix_market

FUNCTIONS = {
    "log": ("log det A", js.functions.log),
    "inverse": ("tr A^-1", js.functions.inverse),
    "sqrt": ("tr A^1/2", js.functions.power(0.5)),
    "exp": ("tr exp A", js.functions.exp),
    "xlogx": ("tr A log A", js.functions.xlogx),
}
METHODS = {"auto": js.Auto(), "exact": js.Exact(), "chebyshev": js.Chebyshev()}
_FAILURES = OSError, EOFError, zlib.error, ValueError, OverflowError, MemoryError, js.Refusal


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. A failure prints one line and exits with status 1."""
    parser = argparse.ArgumentParser(prog="python -m jaxspec", description=__doc__)
    parser.add_argument("file", nargs="?", metavar="FILE.mtx", help="a Hermitian matrix")
    parser.add_argument("--function", choices=FUNCTIONS, help="the f of tr f(A) (default: log)")
    parser.add_argument("--rtol", type=float, help="add probes until the 95%% half-width meets it")
    parser.add_argument("--method", choices=METHODS, default="auto", help="(default: auto)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    options = parser.parse_args(arguments)
    if options.file is None and (options.function or options.rtol is not None):
        parser.error("--function and --rtol need a file")
    with jax.enable_x64(True):
        key = jax.random.key(options.seed)
        if options.file is None:
            return demonstrate(key)
        try:
            report(options.file, options.function or "log", options.rtol, options.method, key)
        except _FAILURES as error:
            sys.exit(f"jaxspec: {options.file}: {' '.join(str(error).split())}")


def report(path: str, function: str, rtol: float | None, method: str, key: Array) -> None:
    """Print the estimate for one file."""
    label, f = FUNCTIONS[function]
    result = js.estimate(f, matrix_market.read(path), key=key, rtol=rtol, method=METHODS[method])
    if np.isfinite(float(result.value)):
        print(f"{label} = {describe(result)}")
    if not result.ok:
        raise js.Refusal(js.Status[result.status])


def describe(result: js.Estimate) -> str:
    """The value with its error bar and its cost, in ASCII."""
    lower, upper = result.interval()
    cost = f"{result.probes} probes, degree {result.degree}" if result.probes else result.method
    digits = ".10g" if result.probes else ".17g"
    interval = f"95% interval {lower:{digits}} to {upper:{digits}}"
    return f"{result.value:{digits}} +/- {result.stderr:.2g} ({interval}; {cost})"


def demonstrate(key: Array, side: int = 40, target: float = 0.17) -> None:
    """An estimate and a fit on a cube's Laplacian, whose eigenvalues are known in closed form."""
    line = scipy.sparse.csr_array(2 * np.eye(side) - np.eye(side, k=1) - np.eye(side, k=-1))
    laplacian = js.as_operator(scipy.sparse.kronsum(scipy.sparse.kronsum(line, line), line))
    rows, method = side**3, js.Chebyshev()
    modes = 2 - 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1))
    spectrum = np.add.outer(np.add.outer(modes, modes), modes).ravel()

    print(f"L is the Laplacian of a {side} x {side} x {side} grid, with {rows:,} rows.")
    result = js.estimate(js.functions.log, laplacian.shift(1.0), key=key, method=method)
    print(f"\nlog det (L + I)\n  estimate  {describe(result)}")
    print(f"  exact     {np.log(spectrum + 1).sum():.10g}")

    def loss(log_shift: Array, key: Array) -> Array:
        shift = jnp.exp(log_shift)
        return target * shift - js.logdet(laplacian.shift(shift), key=key, method=method) / rows

    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 100))
    fit = js.minimize(loss, jnp.zeros(()), optimizer, key=key, steps=100)
    exact = scipy.optimize.brentq(lambda shift: np.mean(1 / (spectrum + shift)) - target, 1e-3, 10)
    print(f"\nThe s that minimizes {target} s - log det (L + s I) / {rows:,}")
    print(f"  100 steps of Adam  {jnp.exp(fit.params):.4f}\n  exact              {exact:.4f}")


if __name__ == "__main__":
    main()
