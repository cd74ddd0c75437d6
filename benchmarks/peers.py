"""The other libraries, behind one interface. Each uses 16 probes."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import imate
import jax
import jax.numpy as jnp
import linear_operator
import numpy as np
import scipy.sparse
import torch
from jax.experimental import sparse
from matfree import decomp, funm, stochtrace

from benchmarks.problems import Matrix

PROBES = 16

Run = Callable[[int], tuple[Any, Any]]
"""From a seed to a result, and its standard error or NaN."""

FUNCTIONS = {
    "log": jnp.log,
    "inverse": jnp.reciprocal,
    "exp": jnp.exp,
    "xlogx": lambda x: jax.scipy.special.xlogy(jnp.maximum(x, 0), jnp.maximum(x, 0)),
    "nuclear": lambda x: jnp.sqrt(jnp.maximum(x, 0)),
}


def imate_run(matrix: Matrix, name: str, steps: int) -> Run | None:
    """Lanczos quadrature in C++, without reorthogonalization, which is its fastest setting."""
    verbs = {
        "log": imate.logdet,
        "inverse": imate.traceinv,
        "exp": imate.trexp,
        "nuclear": imate.trace,
    }
    if name not in verbs:
        return None
    options = {"gram": True, "p": 0.5} if name == "nuclear" else {}
    stored = imate.Matrix(
        scipy.sparse.csr_matrix(matrix) if scipy.sparse.issparse(matrix) else matrix
    )

    def run(seed: int) -> tuple[float, float]:
        value, info = verbs[name](
            stored,
            method="slq",
            min_num_samples=PROBES,
            max_num_samples=PROBES,
            lanczos_degree=steps,
            seed=seed + 1,
            return_info=True,
            **options,
        )
        return value, np.std(info["convergence"]["samples"], ddof=1) / math.sqrt(PROBES)

    return run


def matfree_function(
    matrix: Matrix, name: str, steps: int, reortho: str = "none"
) -> tuple[Callable[..., Any], tuple]:
    """A function of (entries, shift, indices, key) to a value and its error, and its first three
    arguments. Under matfree's `vmap`, BCOO is JAX's fastest sparse product."""
    if scipy.sparse.issparse(matrix):
        stored = sparse.BCOO.from_scipy_sparse(matrix)
        entries, indices = stored.data, stored.indices
    else:
        entries, indices = jnp.asarray(matrix), None

    def function(entries: jax.Array, shift: jax.Array, indices: Any, key: jax.Array) -> Any:
        def product(v: jax.Array, entries: jax.Array, shift: jax.Array, indices: Any) -> jax.Array:
            if indices is not None:
                layout = {"shape": matrix.shape, "indices_sorted": True, "unique_indices": True}
                entries = sparse.BCOO((entries, indices), **layout)
            return (entries.T @ (entries @ v) if name == "nuclear" else entries @ v) + shift * v

        quadrature = funm.dense_funm_sym_eigh(FUNCTIONS[name])
        integrand = funm.monte_carlo_funm_sym(
            quadrature, decomp.tridiag_sym(steps, reortho=reortho)
        )
        sampler = stochtrace.sampler_signs(jnp.zeros(matrix.shape[1], matrix.dtype), num=PROBES)
        estimator = stochtrace.estimator_monte_carlo_mean_and_sem(integrand, sampler)
        return estimator(lambda v, moving: product(v, *moving, indices), key, (entries, shift))

    return function, (entries, jnp.zeros((), matrix.dtype), indices)


def matfree_run(
    matrix: Matrix, name: str, steps: int, gradient: str | None = None, reortho: str = "none"
) -> Run:
    """Lanczos quadrature in JAX, or its gradient in the "entries" or in a "shift"."""
    function, arguments = matfree_function(matrix, name, steps, reortho)
    if gradient is None:
        compiled = jax.jit(function)
        return lambda seed: compiled(*arguments, jax.random.key(seed))
    slope = jax.jit(jax.grad(function, argnums=int(gradient == "shift"), has_aux=True))
    return lambda seed: (slope(*arguments, jax.random.key(seed))[0], math.nan)


def linear_operator_run(
    matrix: Matrix, name: str, steps: int, gradient: str | None = None, rank: int = 15
) -> Run | None:
    """GPyTorch's quadrature from conjugate gradients, with pivoted Cholesky of this `rank`.

    It preconditions only an operator plus a diagonal, so a dense matrix is handed over as one: the
    kernels of these benchmarks have a unit diagonal before their noise.
    """
    if name != "log":
        return None
    operators, settings, rows = linear_operator.operators, linear_operator.settings, matrix.shape[0]
    is_sparse = scipy.sparse.issparse(matrix)
    noise = 0.0 if is_sparse or rank == 0 else float(matrix[0, 0]) - 1
    data = matrix.data if is_sparse else (matrix - noise * np.eye(rows)).astype(matrix.dtype)
    entries = torch.tensor(data, requires_grad=gradient == "entries")
    shift = torch.full((1,), noise, dtype=entries.dtype, requires_grad=gradient == "shift")
    base = _torch_sparse(matrix) if is_sparse else operators.DenseLinearOperator

    def run(seed: int) -> tuple[Any, float]:
        torch.manual_seed(seed)
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for setting in (
                settings.max_cholesky_size(0),
                settings.num_trace_samples(PROBES),
                settings.max_lanczos_quadrature_iterations(steps),
                settings.max_cg_iterations(steps + 1),
                settings.cg_tolerance(1e-4),
                settings.min_preconditioning_size(0),
                settings.max_preconditioner_size(0 if is_sparse else rank),
            ):
                stack.enter_context(setting)
            diagonal = operators.ConstantDiagLinearOperator(shift, rows)
            value = operators.AddedDiagLinearOperator(base(entries), diagonal).logdet()
            if gradient is not None:
                (value,) = torch.autograd.grad(value, shift if gradient == "shift" else entries)
        return value.detach().numpy().squeeze(), math.nan

    return run


def _torch_sparse(matrix: scipy.sparse.csr_array) -> type:
    """A linear_operator class over this pattern, on PyTorch's CSR product."""
    starts, columns = torch.tensor(matrix.indptr), torch.tensor(matrix.indices)

    class Sparse(linear_operator.LinearOperator):
        def __init__(self, values: torch.Tensor) -> None:
            super().__init__(values)
            self.stored = torch.sparse_csr_tensor(starts, columns, values.detach(), matrix.shape)

        def _matmul(self, block: torch.Tensor) -> torch.Tensor:
            return self.stored @ block

        def _size(self) -> torch.Size:
            return torch.Size(matrix.shape)

        def _transpose_nonbatch(self) -> Sparse:
            return self

        def _bilinear_derivative(self, left: torch.Tensor, right: torch.Tensor) -> tuple:
            return (torch.sparse.sampled_addmm(self.stored, left, right.T, beta=0).values(),)

    return Sparse
