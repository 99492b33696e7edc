"""Kernels that decay with scaled Euclidean distance."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.kernels.base import Kernel
from jaxgp.linalg.table import Radial
from jaxgp.parameters import Parameter, positive


class Stationary(Kernel):
    """k(x₁, x₂) = variance · correlation(r²), with r² = Σ ((x₁ - x₂) / lengthscale)².

    `lengthscale` is a number, or a vector with one entry per input.
    """

    variance: Parameter = positive(1.0)
    lengthscale: Parameter = positive(1.0)

    def __check_init__(self) -> None:
        if np.ndim(self.variance) or np.ndim(self.lengthscale) > 1:
            raise ValueError(
                f"{type(self).__name__} takes one variance, and one lengthscale or a vector of "
                f"them, but got shapes {np.shape(self.variance)} and {np.shape(self.lengthscale)}."
            )

    @abc.abstractmethod
    def correlation(self, r2: Array) -> Array:
        """The correlation at squared scaled distance `r2`, elementwise."""

    def __call__(self, x1: Array, x2: Array) -> Array:
        # Subtracting before scaling keeps every digit of points far from the origin.
        gap = jnp.atleast_1d(jnp.asarray(x1) - jnp.asarray(x2))
        return self.variance * self.correlation(jnp.sum(self._scaled(gap) ** 2))

    def geometry(self, X: Any) -> Any:
        return self._scaled(X - X[:1])

    def radial_terms(self) -> tuple[Radial, ...] | None:
        # A subclass's own formula may have kinks or ripples that a table would miss.
        formulas = type(self).__call__, type(self).correlation
        if not all(formula.__module__.startswith(f"{__package__}.") for formula in formulas):
            return None
        if np.ndim(self.lengthscale) == 0:
            return (Radial(lambda s: self.variance * self.correlation(s / self.lengthscale**2)),)
        return (
            Radial(
                lambda s: self.variance * self.correlation(s),
                lambda X: self._scaled(X - jax.lax.stop_gradient(X[:1])),
            ),
        )

    def _scaled(self, gaps: Any) -> Any:
        lengthscale = self.lengthscale
        if np.ndim(lengthscale) == 0:
            return gaps / lengthscale
        if len(lengthscale) != gaps.shape[-1]:
            raise ValueError(
                f"{type(self).__name__} has {len(lengthscale)} lengthscales, "
                f"but the points have {gaps.shape[-1]} inputs."
            )
        return gaps / lengthscale.reshape((1,) * (gaps.ndim - 1) + (-1,))


class SquaredExponential(Stationary):
    """k = variance · exp(-r² / 2), for infinitely smooth functions.

    Example:
        >>> from jaxgp.kernels import SquaredExponential
        >>> round(float(SquaredExponential(lengthscale=2.0)(0.0, 2.0)), 4)
        0.6065
    """

    def correlation(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)
