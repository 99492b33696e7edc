"""Kernels that are exactly zero beyond their lengthscale."""

import abc
import operator
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from jaxgp.kernels.base import Kernel, as_point
from jaxgp.kernels.stationary import root, scaled, squared_distance
from jaxgp.parameters import Parameter, positive

_SUPPORT = 3.0  # in the lengthscales of a Matérn kernel of about the same shape


class _Compact(Kernel):
    """Whether such a function is a covariance depends on the number of inputs."""

    variance: Parameter = positive(1.0)
    lengthscale: Parameter = positive(1.0)

    @abc.abstractmethod
    def within(self, r2: Array, inputs: int) -> Array:
        """The correlation at a squared scaled distance of at most 1."""

    def __call__(self, x1: Array, x2: Array) -> Array:
        r2 = jnp.minimum(squared_distance(x1, x2, self.lengthscale), 1.0)
        return self.variance * self.within(r2, len(as_point(x1)))

    def geometry(self, X: Array) -> Array:
        return scaled(X - X[:1], self.lengthscale)

    def at_scale(self, X: NDArray, variance: Any, reach: float) -> Self:
        return super().at_scale(X, variance, _SUPPORT * reach)


class Spherical(_Compact):
    """k = variance · (1 - 3r / 2 + r³ / 2) for r < 1, in up to three inputs.

    The lengthscale is the range of geostatistics.

    Example:
        >>> from jaxgp.kernels import Spherical
        >>> Spherical(lengthscale=2.0).matrix([0.0], [1.0, 3.0]).tolist()
        [[0.3125, 0.0]]
    """

    def within(self, r2: Array, inputs: int) -> Array:
        if inputs > 3:
            raise ValueError(f"Spherical is a covariance in up to 3 inputs, not in {inputs}.")
        return 1 - root(r2) * (3 - r2) / 2

    def is_rough(self) -> bool:
        return True


class Wendland(_Compact):
    """Wendland's polynomial for r < 1, whose functions have `smoothness` derivatives.

    With d inputs and j = ⌊d / 2⌋ + smoothness + 1, k / variance is

        0:  (1 - r)^j
        1:  (1 - r)^(j + 1) ((j + 1) r + 1)
        2:  (1 - r)^(j + 2) ((j + 1) (j + 3) r² / 3 + (j + 2) r + 1)

    Example:
        >>> from jaxgp.kernels import Wendland
        >>> Wendland().matrix([0.0], [0.5, 3.0]).tolist()
        [[0.3125, 0.0]]
    """

    smoothness: int = eqx.field(default=1, static=True, converter=operator.index)

    def __check_init__(self) -> None:
        if self.smoothness not in (0, 1, 2):
            raise ValueError(f"Wendland.smoothness must be 0, 1 or 2, but is {self.smoothness}.")

    def within(self, r2: Array, inputs: int) -> Array:
        r, j = root(r2), inputs // 2 + self.smoothness + 1
        if self.smoothness == 0:
            return (1 - r) ** j
        if self.smoothness == 1:
            value, bend = (1 - r) ** (j + 1) * ((j + 1) * r + 1), (j + 1) * (j + 2) / 2
        else:
            value = (1 - r) ** (j + 2) * ((j + 1) * (j + 3) * r2 / 3 + (j + 2) * r + 1)
            bend = (j + 3) * (j + 4) / 6
        return jnp.where(r2 == 0, 1 - bend * r2, value)  # the root has no second derivative there

    def is_rough(self) -> bool:
        return self.smoothness == 0
