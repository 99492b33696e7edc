"""Covariance functions. They combine with `+` and `*`."""

from jaxgp.kernels.base import Kernel, Product, Sum
from jaxgp.kernels.matern import Matern
from jaxgp.kernels.stationary import SquaredExponential, Stationary

__all__ = ["Kernel", "Matern", "Product", "SquaredExponential", "Stationary", "Sum"]
