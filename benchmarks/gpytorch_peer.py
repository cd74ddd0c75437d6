"""GPyTorch's training loops, for `benchmarks.gp`."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import gpytorch
import numpy as np
import torch
from linear_operator.operators import KernelLinearOperator

Steps = Iterator[tuple[float, np.ndarray]]

# The kernel values in one strip of rows, which stays in the cache.
_STRIP = 2**19


def interpolated_rbf(x: np.ndarray, y: np.ndarray, nodes: int) -> Steps:
    """An RBF kernel on a line, interpolated from a grid."""
    base = gpytorch.kernels.RBFKernel()
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.GridInterpolationKernel(base, nodes, 1))
    return _train(x, y, base, kernel, kernel)


def matern(x: np.ndarray, y: np.ndarray, stock: bool) -> Steps:
    """An exact Matérn-3/2 kernel with ARD.

    The `stock` kernel holds ten n × n arrays, or 52 GB for kin40k. Otherwise one is held, which
    is also faster. The solver, the estimator and their settings are GPyTorch's either way.
    """
    base = gpytorch.kernels.MaternKernel(1.5, ard_num_dims=x.shape[1])
    kernel = gpytorch.kernels.ScaleKernel(base)
    if stock:
        return _train(x, y, base, kernel, kernel)
    matrix = torch.empty(len(x), len(x))

    def covariance(points: torch.Tensor) -> _Stored:
        scaled, variance = points / base.lengthscale, kernel.outputscale.reshape(1, 1)
        with torch.no_grad():
            for rows in _strips(len(points)):
                matrix[rows] = _matern(scaled[rows], scaled, variance)
        return _Stored(scaled, scaled, _matern, variance=variance, stored=lambda: matrix)

    return _train(x, y, base, kernel, covariance)


def _matern(left: Any, right: Any, variance: Any, stored: Any = None) -> torch.Tensor:
    distance = 3**0.5 * gpytorch.kernels.kernel.dist(left, right)
    return variance * (1 + distance) * torch.exp(-distance)


def _strips(size: int) -> list[slice]:
    height = max(_STRIP // size, 1)
    return [slice(start, start + height) for start in range(0, size, height)]


class _Stored(KernelLinearOperator):
    """Multiplies by a stored matrix, and differentiates it a strip at a time."""

    def _matmul(self, block: torch.Tensor) -> torch.Tensor:
        # On this shape, NumPy's BLAS is over twice as fast as PyTorch's.
        return torch.from_numpy(block.numpy().T @ self.nontensor_params["stored"]().numpy()).T

    def _transpose_nonbatch(self) -> _Stored:
        return self

    def _bilinear_derivative(self, left: torch.Tensor, right: torch.Tensor) -> tuple:
        x1, x2, variance = (each.detach().requires_grad_() for each in self.representation())
        with torch.enable_grad():
            for rows in _strips(len(x1)):
                _matern(x1[rows], x2, variance).backward(left[rows] @ right.T)
        return x1.grad, x2.grad, variance.grad


def _train(x: np.ndarray, y: np.ndarray, base: Any, kernel: Any, covariance: Callable) -> Steps:
    """Seconds and parameters after each Adam step, from unit lengths and variance and noise 0.1."""
    torch.manual_seed(0)
    inputs, targets = (torch.tensor(each, dtype=torch.float32) for each in (x, y))

    class Model(gpytorch.models.ExactGP):
        def forward(self, points: Any) -> Any:
            zeros = torch.zeros(len(points))
            return gpytorch.distributions.MultivariateNormal(zeros, covariance(points))

    model = Model(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
    model.kernel = kernel
    base.lengthscale, kernel.outputscale, model.likelihood.noise = 1.0, 1.0, 0.1
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer, start = torch.optim.Adam(model.parameters(), lr=0.1), time.perf_counter()
    while True:
        optimizer.zero_grad()
        (-objective(model(inputs), targets)).backward()
        optimizer.step()
        values = base.lengthscale, kernel.outputscale, model.likelihood.noise
        yield time.perf_counter() - start, np.hstack([v.detach().numpy().ravel() for v in values])
