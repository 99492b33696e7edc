"""The kernel contract, and sums and products of kernels."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.inputs import as_points, float32_problem, working_dtype
from jaxgp.linalg.table import Radial
from jaxgp.parameters import Component, cast, is_float, leaves


class Kernel(Component):
    """A covariance function. Subclass it with fields and one pairwise formula.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxgp as jg
        >>> class Cauchy(jg.kernels.Kernel):
        ...     variance: jg.Parameter = jg.positive(1.0)
        ...     lengthscale: jg.Parameter = jg.positive(1.0)
        ...
        ...     def __call__(self, x1, x2):
        ...         return self.variance / (1 + jnp.sum(((x1 - x2) / self.lengthscale) ** 2))
        >>> Cauchy().matrix([0.0, 1.0]).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """

    @abc.abstractmethod
    def __call__(self, x1: Array, x2: Array) -> Array:
        """The covariance, a scalar, of two points of shape (d,)."""

    def matrix(self, X1: Any, X2: Any = None) -> Array:
        """The (n₁, n₂) covariances of the rows of `X1` with those of `X2`, or with themselves."""
        X1 = as_points(X1, "X1")
        X2 = X1 if X2 is None else as_points(X2, "X2", X1.shape[1])
        dtype = working_dtype(X1, X2)
        if dtype == np.float32 and (problem := float32_problem(X1)):
            raise ValueError(problem)
        return _matrix(cast(self, dtype), jnp.asarray(X1, dtype), jnp.asarray(X2, dtype))

    def diagonal(self, X: Any) -> Array:
        """The (n,) variances at the rows of `X`."""
        X = as_points(X)
        kernel = cast(self, dtype := working_dtype(X))
        variances = jax.vmap(lambda x: kernel(x, x))(jnp.asarray(X, dtype))
        if variances.shape != (len(X),):
            raise ValueError(
                f"{type(self).__name__} must return one number for a pair of points, "
                f"but returned shape {variances.shape[1:]}."
            )
        return variances.astype(dtype)

    def geometry(self, X: Any) -> Any:
        """Coordinates of the (n, d) points in which the nearest are the most correlated."""
        return X

    def radial_terms(self) -> tuple[Radial, ...] | None:
        """The kernel as a sum of smooth radial functions, which a CPU evaluates faster."""
        return None

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        """A starting point for a fit: this total variance, and `reach` times the spread of X.

        It sets the fields named `variance` and `lengthscale`.
        """
        names = {field.name for field in dataclasses.fields(self)}
        spread = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1.0)
        kernel = self
        if "variance" in names:
            kernel = _fill(kernel, "variance", variance)
        if "lengthscale" in names:
            per_input = np.shape(operator.attrgetter("lengthscale")(self)) == spread.shape
            length = spread * math.sqrt(len(spread)) if per_input else math.hypot(*X.std(axis=0))
            kernel = _fill(kernel, "lengthscale", reach * (length if np.all(length) else 1.0))
        return kernel

    def __str__(self) -> str:
        return type(self).__name__

    def __add__(self, other: "Kernel") -> "Kernel":
        if not isinstance(other, Kernel):
            return NotImplemented
        return Sum((*_parts(self, Sum), *_parts(other, Sum)))

    def __mul__(self, other: "Kernel") -> "Kernel":
        if not isinstance(other, Kernel):
            return NotImplemented
        return Product((*_parts(self, Product), *_parts(other, Product)))


@eqx.filter_jit
def _matrix(kernel: Kernel, X1: Array, X2: Array) -> Array:
    # With the inputs on the leading axis, XLA vectorises the formula across pairs.
    row = jax.vmap(kernel, in_axes=(None, 1))
    return jax.vmap(row, in_axes=(1, None))(X1.T, X2.T).astype(X1.dtype)


def _parts(kernel: Kernel, combination: type) -> tuple[Kernel, ...]:
    if isinstance(kernel, Sum | Product) and type(kernel) is combination:
        return kernel.terms if isinstance(kernel, Sum) else kernel.factors
    return (kernel,)


def _fill(kernel: Any, name: str, value: Any) -> Any:
    select = operator.attrgetter(name)
    if not is_float(select(kernel)):
        return kernel
    return eqx.tree_at(select, kernel, np.full(np.shape(select(kernel)), value, np.float64))


def _as_kernels(parts: Iterable[Kernel]) -> tuple[Kernel, ...]:
    parts = tuple(parts)
    if not parts or not all(isinstance(part, Kernel) for part in parts):
        raise TypeError(f"Expected one or more kernels, but got {parts}.")
    return parts


def _combined(combine: Callable[[Array, Array], Array], terms: Iterable[Radial]) -> Radial:
    """Merge functions of the plain distance into one."""
    profiles = [term.profile for term in terms]
    return Radial(lambda s: functools.reduce(combine, (profile(s) for profile in profiles)))


def _finest_geometry(parts: tuple[Kernel, ...], X: Any) -> Any:
    # Side by side, the parts' coordinates are dominated by the one that decays fastest.
    geometries = [geometry for part in parts if (geometry := part.geometry(X)) is not X]
    if not geometries:
        return X
    on_host = all(isinstance(geometry, np.ndarray) for geometry in geometries)
    return (np if on_host else jnp).concatenate(geometries, axis=1)


class Sum(Kernel):
    """k(x₁, x₂) = Σ kᵢ(x₁, x₂), usually written `k1 + k2`.

    Example:
        >>> from jaxgp.kernels import Matern
        >>> kernel = Matern(variance=2.0) + Matern(nu=0.5)
        >>> float(kernel(0.0, 0.0)), kernel.terms[1].nu
        (3.0, 0.5)
    """

    terms: tuple[Kernel, ...] = eqx.field(converter=_as_kernels)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return functools.reduce(operator.add, (term(x1, x2) for term in self.terms))

    def __str__(self) -> str:
        return " + ".join(map(str, self.terms))

    def geometry(self, X: Any) -> Any:
        return _finest_geometry(self.terms, X)

    def radial_terms(self) -> tuple[Radial, ...] | None:
        parts = [term.radial_terms() for term in self.terms]
        if any(part is None for part in parts):
            return None
        terms = [term for part in parts for term in part or ()]
        plain = [term for term in terms if term.features is None]
        mapped = tuple(term for term in terms if term.features is not None)
        return (_combined(operator.add, plain), *mapped) if plain else mapped

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        # Equal terms would stay equal, so spread them out, longest where the user had it.
        longest_first = np.argsort([-_typical_length(term) for term in self.terms], kind="stable")
        reaches = reach * 4.0 ** ((len(self.terms) - 1) / 2 - np.argsort(longest_first))
        terms = [
            term.at_scale(X, variance / len(self.terms), own)
            for term, own in zip(self.terms, reaches, strict=True)
        ]
        return eqx.tree_at(lambda kernel: kernel.terms, self, tuple(terms))


def _typical_length(kernel: Kernel) -> float:
    lengths = [leaf.value for leaf in leaves(kernel) if leaf.path.endswith("lengthscale")]
    return min((float(np.mean(length)) for length in lengths), default=math.inf)


class Product(Kernel):
    """k(x₁, x₂) = Π kᵢ(x₁, x₂), usually written `k1 * k2`.

    Example:
        >>> from jaxgp.kernels import Matern
        >>> kernel = Matern(variance=2.0) * Matern(variance=3.0)
        >>> float(kernel(0.0, 0.0)), len(kernel.factors)
        (6.0, 2)
    """

    factors: tuple[Kernel, ...] = eqx.field(converter=_as_kernels)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return functools.reduce(operator.mul, (factor(x1, x2) for factor in self.factors))

    def __str__(self) -> str:
        return " * ".join(f"({k})" if isinstance(k, Sum) else str(k) for k in self.factors)

    def geometry(self, X: Any) -> Any:
        return _finest_geometry(self.factors, X)

    def radial_terms(self) -> tuple[Radial, ...] | None:
        parts = [factor.radial_terms() for factor in self.factors]
        plain = [part[0] for part in parts if part and len(part) == 1 and not part[0].features]
        return (_combined(operator.mul, plain),) if len(plain) == len(parts) else None

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        factors = [
            factor.at_scale(X, 1.0 if place else variance, reach * 2**place)
            for place, factor in enumerate(self.factors)
        ]
        return eqx.tree_at(lambda kernel: kernel.factors, self, tuple(factors))
