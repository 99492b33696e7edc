"""Algebra on finite Gaussian vectors. Everything here is pure, differentiable and jittable."""

from jaxgp.gaussian.estimation import Decomposition, Information, decompose, fuse, least_squares
from jaxgp.gaussian.value import Combination, Gaussian, combine, correlation

__all__ = [
    "Combination",
    "Decomposition",
    "Gaussian",
    "Information",
    "combine",
    "correlation",
    "decompose",
    "fuse",
    "least_squares",
]
