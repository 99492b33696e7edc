"""The Matérn family."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.kernels.stationary import Stationary, root


class Matern(Stationary):
    """k = variance · 2^(1-ν) / Γ(ν) · x^ν K_ν(x), with x = √(2ν) r.

    The smoothness `nu` is fixed: 0.5, 1.5 or 2.5.

    Example:
        >>> from jaxgp.kernels import Matern
        >>> round(float(Matern(variance=2.0, lengthscale=0.5, nu=0.5)(0.0, 0.5)), 4)
        0.7358
    """

    nu: float = eqx.field(default=1.5, static=True, converter=float)

    def __check_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"Matern.nu must be 0.5, 1.5 or 2.5, but is {self.nu}.")

    def correlation(self, r2: Array) -> Array:
        return _half_integer(int(self.nu), 2 * self.nu * r2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _half_integer(degree: int, x2: Array) -> Array:
    """The correlation for ν = degree + 1/2: a polynomial in x, times exp(-x)."""
    x = root(x2)
    polynomial: Any = 0.0
    for k in range(degree, -1, -1):
        polynomial = polynomial * x + 2**k * math.comb(degree, k) / math.perm(2 * degree, k)
    return polynomial * jnp.exp(-x)


@_half_integer.defjvp
def _slope_from_rougher(degree: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # In x², the slope is the next rougher correlation. Unlike differentiating the
    # square root, this stays exact at zero distance for as many orders as exist.
    (x2,), (x2_dot,) = primals, tangents
    if degree:
        slope = -_half_integer(degree - 1, x2) / (4 * degree - 2)
    else:
        x = jnp.sqrt(jnp.where(x2 > 0, x2, 1.0))
        slope = jnp.where(x2 > 0, -0.5 * _half_integer(0, x2) / x, 0.0)
    return _half_integer(degree, x2), slope * x2_dot
