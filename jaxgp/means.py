"""Mean functions."""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.parameters import Component, Parameter, real


class Mean(Component):
    """A mean function. Subclass it with fields and a formula for one point."""

    #: Whether the formula is linear in its fields, so that a fit can solve for them exactly.
    linear: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, x: Array) -> Array:
        """The mean, a scalar, at one point of shape (d,)."""

    def vector(self, X: Array) -> Array:
        """The (n,) means at the rows of an (n, d) array."""
        values = jax.vmap(self)(X)
        if values.shape != (len(X),):
            raise ValueError(
                f"{type(self).__name__} must return one number for a point, "
                f"but returned shape {values.shape[1:]}."
            )
        return values.astype(X.dtype)

    def for_inputs(self, inputs: int) -> Self:
        """The same function, with every coefficient that a fit on so many inputs learns."""
        return self


class Zero(Mean):
    """m(x) = 0.

    Example:
        >>> from jaxgp import means
        >>> float(means.Zero()([1.0, 2.0]))
        0.0
    """

    def __call__(self, x: Array) -> Array:
        return jnp.zeros(())


class Constant(Mean):
    """m(x) = value.

    Example:
        >>> from jaxgp import means
        >>> float(means.Constant(7.0)([1.0, 2.0]))
        7.0
    """

    linear: ClassVar[bool] = True
    value: Parameter = real(0.0)

    def __call__(self, x: Array) -> Array:
        return jnp.asarray(self.value)


class Linear(Mean):
    """m(x) = intercept + weights · x. One weight stands for the same weight on every input.

    Example:
        >>> from jaxgp import means
        >>> float(means.Linear(weights=[2.0, -1.0], intercept=0.5)([1.0, 1.0]))
        1.5
    """

    linear: ClassVar[bool] = True
    weights: Parameter = real(0.0)
    intercept: Parameter = real(0.0)

    def __call__(self, x: Array) -> Array:
        x = jnp.atleast_1d(jnp.asarray(x))
        if np.shape(self.weights) not in ((), x.shape):
            raise ValueError(
                f"Linear has {np.size(self.weights)} weights, but the points have {len(x)} inputs."
            )
        return self.intercept + jnp.sum(self.weights * x)

    def for_inputs(self, inputs: int) -> Self:
        if np.ndim(self.weights):
            return self
        return eqx.tree_at(lambda mean: mean.weights, self, np.full(inputs, self.weights))
