"""Stochastic optimization as optax transformations, and a compiled loop that runs them."""

from jaxspec.optim.fit import Fit, FitState
from jaxspec.optim.minimize import minimize
from jaxspec.optim.noise import gradient_noise
from jaxspec.optim.projection import capped_simplex, project
from jaxspec.optim.schedules import inverse_time
from jaxspec.optim.svrg import SVRGState, svrg

__all__ = [
    "Fit",
    "FitState",
    "SVRGState",
    "capped_simplex",
    "gradient_noise",
    "inverse_time",
    "minimize",
    "project",
    "svrg",
]
