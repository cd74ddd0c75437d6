"""Unbiased, differentiable spectral sums tr f(A) for matrices too large to factor."""

from jaxspec import degree, functions, operators, optim, plot, probes
from jaxspec._jax.errors import Refusal
from jaxspec.methods.auto import Auto
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.estimate import Estimate
from jaxspec.methods.exact import Exact
from jaxspec.methods.lanczos import Lanczos
from jaxspec.methods.status import Status
from jaxspec.methods.subspace import Subspace
from jaxspec.operators import as_operator
from jaxspec.optim import Fit, minimize
from jaxspec.verbs.bounds import bounds
from jaxspec.verbs.entries import diagonal, entries, estimate_entries, log_diagonal_exp
from jaxspec.verbs.gaussian import gaussian_logpdf
from jaxspec.verbs.products import apply, quadratic_form, solve
from jaxspec.verbs.spectrum import Spectrum, spectrum
from jaxspec.verbs.sums import (
    estimate,
    log_trace_exp,
    logdet,
    nuclear_norm,
    schatten_norm,
    spectral_sum,
    trace_inverse,
    von_neumann_entropy,
)

__all__ = [
    "Auto",
    "Chebyshev",
    "Estimate",
    "Exact",
    "Fit",
    "Lanczos",
    "Refusal",
    "Spectrum",
    "Status",
    "Subspace",
    "apply",
    "as_operator",
    "bounds",
    "degree",
    "diagonal",
    "entries",
    "estimate",
    "estimate_entries",
    "functions",
    "gaussian_logpdf",
    "log_diagonal_exp",
    "log_trace_exp",
    "logdet",
    "minimize",
    "nuclear_norm",
    "operators",
    "optim",
    "plot",
    "probes",
    "quadratic_form",
    "schatten_norm",
    "solve",
    "spectral_sum",
    "spectrum",
    "trace_inverse",
    "von_neumann_entropy",
]
