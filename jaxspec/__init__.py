"""Unbiased, differentiable spectral sums tr f(A) for matrices too large to factor."""

from jaxspec import degree, functions, operators, optim, probes
from jaxspec.methods.base import Estimate
from jaxspec.methods.chebyshev import Chebyshev
from jaxspec.methods.exact import Exact
from jaxspec.methods.lanczos import Lanczos
from jaxspec.methods.status import Refusal, Status
from jaxspec.operators import as_operator
from jaxspec.optim import Fit, minimize
from jaxspec.verbs.bounds import bounds
from jaxspec.verbs.products import apply, quadratic_form, solve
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
    "Chebyshev",
    "Estimate",
    "Exact",
    "Fit",
    "Lanczos",
    "Refusal",
    "Status",
    "apply",
    "as_operator",
    "bounds",
    "degree",
    "estimate",
    "functions",
    "log_trace_exp",
    "logdet",
    "minimize",
    "nuclear_norm",
    "operators",
    "optim",
    "probes",
    "quadratic_form",
    "schatten_norm",
    "solve",
    "spectral_sum",
    "trace_inverse",
    "von_neumann_entropy",
]
