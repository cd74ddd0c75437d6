"""Gaussian process regression: y = mean + f(x) + noise, with f drawn from a kernel."""

from jaxspec.applications.gp.fitting import fit
from jaxspec.applications.gp.kernels import RBF, AbstractKernel, Custom, Matern
from jaxspec.applications.gp.likelihood import covariance, log_likelihood
from jaxspec.applications.gp.posterior import Posterior, condition
from jaxspec.applications.gp.storage import load, save

__all__ = [
    "RBF",
    "AbstractKernel",
    "Custom",
    "Matern",
    "Posterior",
    "condition",
    "covariance",
    "fit",
    "load",
    "log_likelihood",
    "save",
]
