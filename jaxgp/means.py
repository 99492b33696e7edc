"""Mean functions."""

import abc
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.data.curves import integral, interpolate, read_curves, time_within
from jaxgp.data.outputs import for_output, value_or_slope
from jaxgp.parameters import Component, Parameter, Role, function, known, real

_FAR_FROM_ORIGIN = 10  # standard deviations of the sites; further out, powers are nearly collinear


class Mean(Component):
    """A mean function. Subclass it with fields and a formula for one point."""

    shortcuts: ClassVar[Mapping[str, tuple[str, ...]]] = {"linear": ("__call__",)}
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

    def for_sites(self, X: NDArray) -> Self:
        """The same function, with every coefficient that a fit on these sites learns."""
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
    roles: ClassVar[Mapping[str, Role]] = {"weights": Role.SLOPE}
    weights: Parameter = real(0.0)
    intercept: Parameter = real(0.0)

    def __call__(self, x: Array) -> Array:
        x = jnp.atleast_1d(jnp.asarray(x))
        if np.shape(self.weights) not in ((), x.shape):
            raise ValueError(
                f"Linear has {np.size(self.weights)} weights, but the points have {len(x)} inputs."
            )
        return self.intercept + jnp.sum(self.weights * x)

    def for_sites(self, X: NDArray) -> Self:
        if np.ndim(self.weights):
            return self
        return self.replace(weights=np.full(X.shape[1], self.weights))


class Polynomial(Mean):
    """m(x) = Σ coefficientₖ · monomialₖ(x - origin), over all monomials up to `degree`.

    They run 1, x₀, x₁, ..., x₀², x₀x₁, .... Unless coefficients are given, a fit moves
    `origin` to the middle of sites that lie far from zero, where powers would lose all
    their digits. `terms` keeps only some monomials, each as the inputs that it multiplies.

    Example:
        >>> from jaxgp import means
        >>> float(means.Polynomial(degree=2, coefficients=[1.0, 0.0, 3.0])(2.0))
        13.0
    """

    linear: ClassVar[bool] = True
    degree: int = eqx.field(default=2, static=True, converter=operator.index)
    coefficients: Parameter = real(0.0)
    origin: Parameter = known(0.0)
    terms: tuple[tuple[int, ...], ...] | None = eqx.field(
        default=None, static=True, converter=lambda terms: terms and tuple(map(tuple, terms))
    )

    def monomials(self, inputs: int) -> tuple[tuple[int, ...], ...]:
        """The inputs that each coefficient multiplies, such as (0, 0) for x₀²."""
        return self.terms or tuple(
            term
            for degree in range(self.degree + 1)
            for term in itertools.combinations_with_replacement(range(inputs), degree)
        )

    def __check_init__(self) -> None:
        if self.degree < 0:
            raise ValueError(f"Polynomial.degree must not be negative, but is {self.degree}.")

    def __call__(self, x: Array) -> Array:
        x = jnp.atleast_1d(jnp.asarray(x)) - self.origin
        monomials = [
            math.prod((x[k] for k in inputs), start=jnp.ones_like(x[0]))
            for inputs in self.monomials(len(x))
        ]
        if np.shape(self.coefficients) not in ((), (len(monomials),)):
            raise ValueError(
                f"Polynomial has {np.size(self.coefficients)} coefficients, but degree "
                f"{self.degree} in {len(x)} inputs needs {len(monomials)}."
            )
        return jnp.sum(self.coefficients * jnp.stack(monomials))

    def for_sites(self, X: NDArray) -> Self:
        if np.ndim(self.coefficients):
            return self
        far = np.abs(X.mean(axis=0) - self.origin) > _FAR_FROM_ORIGIN * X.std(axis=0)
        return self.replace(
            coefficients=np.full(len(self.monomials(X.shape[1])), self.coefficients),
            # Some of the monomials about another origin would be another function.
            origin=np.where(far & (self.terms is None), X.mean(axis=0), self.origin),
        )


class Function(Mean):
    """m(x) = function(x), for any JAX function of a (d,) point. `GP(mean=function)` makes one.

    If the function is a pytree, such as an Equinox module, its arrays are parameters too.

    Example:
        >>> from jaxgp import means
        >>> float(means.Function(lambda x: x[0] ** 2)(3.0))
        9.0
    """

    function: Callable[[Array], Array] = function()

    def __call__(self, x: Array) -> Array:
        return jnp.squeeze(self.function(jnp.atleast_1d(jnp.asarray(x))))


class ByOutput(Mean):
    """m(x) = values[output], where the last input numbers the output.

    Example:
        >>> from jaxgp import means
        >>> float(means.ByOutput([2.0, 5.0])([0.3, 1.0]))
        5.0
    """

    linear: ClassVar[bool] = True
    values: Parameter = real()

    def __check_init__(self) -> None:
        if np.ndim(self.values) != 1:
            raise ValueError(f"Give a list of values, one per output, not {self.values}.")

    def __call__(self, x: Array) -> Array:
        return for_output(self.values, jnp.asarray(x)[None])[0]

    def domain(self) -> str:
        return f"an output from 0 to {len(self.values) - 1} in the last column"


class WithDerivatives(Mean):
    """A mean where the last input is 0, and its derivative along input k where that is k + 1.

    It goes with `kernels.WithDerivatives`.

    Example:
        >>> from jaxgp import means
        >>> line = means.WithDerivatives(means.Linear(weights=2.0, intercept=1.0))
        >>> float(line([3.0, 0.0])), float(line([3.0, 1.0]))
        (7.0, 2.0)
    """

    mean: Mean

    @property
    def linear(self) -> bool:  # type: ignore[override]
        return self.mean.linear

    def __call__(self, x: Array) -> Array:
        return value_or_slope(self.mean, jnp.asarray(x) * 1.0)

    def for_sites(self, X: NDArray) -> Self:
        return self.replace(mean=self.mean.for_sites(X[:, :-1]))


class Ito(Mean):
    """m(t) = ∫ f(s) ds from `start` to t: the mean of dy = f dt + g dW, where f is `drift`.

    Example:
        >>> from jaxgp import means
        >>> round(float(means.Ito(lambda t: 2 * t)(3.0)), 6)
        9.0
    """

    drift: Callable[[Array], Array] = function()
    start: float = eqx.field(default=0.0, static=True, converter=float)

    def __call__(self, x: Array) -> Array:
        return integral(self.drift, self.start, time_within(x, -math.inf, math.inf, self))


class Empirical(Mean):
    """m(t) = the average of (c, g) example curves, interpolated between the g grid points.

    Example:
        >>> from jaxgp import means
        >>> float(means.Empirical([0.0, 1.0], [[0.0, 1.0], [0.0, 3.0]])(0.5))
        1.0
    """

    grid: Parameter = known()
    values: Parameter = known()

    def __init__(self, grid: ArrayLike, curves: ArrayLike) -> None:
        self.grid, values = read_curves(grid, curves, least=1)
        self.values = values.mean(axis=1)

    def __call__(self, x: Array) -> Array:
        t = time_within(x, self.grid[0], self.grid[-1], self)
        return interpolate(self.grid, self.values[:, None], t)[0]

    def domain(self) -> str:
        return f"{self.grid[0]:g} ≤ t ≤ {self.grid[-1]:g}"
