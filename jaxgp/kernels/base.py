"""The kernel contract."""

import abc
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.data.arrays import as_points, float32_problem, working_dtype
from jaxgp.linalg.chunks import entries_per_chunk, map_rows
from jaxgp.linalg.radial import Terms
from jaxgp.linalg.stored import stored_jit
from jaxgp.parameters import Component, cast, is_float


class Effect(NamedTuple):
    """A covariance of finite rank: that of two points' loadings, if they have the same labels."""

    loadings: Array  # (n, p), whose dot product it is
    labels: Array  # (n, g); with no columns, all points are one group


class Kernel(Component):
    """A covariance function. Subclass it with fields and one pairwise formula.

    The other methods have defaults that are right for any kernel. Overriding them only
    makes a kernel faster, or easier to fit. A subclass that overrides a formula loses the
    shortcuts that it would inherit.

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

    shortcuts: ClassVar[Mapping[str, tuple[str, ...]]] = dict.fromkeys(
        ("self_covariances", "cross_covariances", "embed", "geometry", "radial_terms", "effects"),
        ("__call__",),
    )

    __array_ufunc__ = None  # so that a NumPy number times a kernel is a kernel

    @abc.abstractmethod
    def __call__(self, x1: Array, x2: Array) -> Array:
        """The covariance, a scalar, of two points of shape (d,)."""

    def matrix(self, X1: Any, X2: Any = None) -> Array:
        """The (n₁, n₂) covariances of the rows of `X1` with those of `X2`, or with themselves."""
        sides = [as_points(X1, "X1")]
        sides += [] if X2 is None else [as_points(X2, "X2", sides[0].shape[1])]
        dtype = working_dtype(*sides)
        if dtype == np.float32 and (problem := float32_problem(sides[0])):
            raise ValueError(problem)
        for side, name in zip(sides, ("X1", "X2"), strict=False):
            self.check_sites(side, name)
        return _matrix(cast(self, dtype), *(jnp.asarray(side, dtype) for side in sides))

    def diagonal(self, X: Any) -> Array:
        """The (n,) variances at the rows of `X`; NaN outside the kernel's domain."""
        X = as_points(X)
        dtype = working_dtype(X)
        return _diagonal(cast(self, dtype), jnp.asarray(X, dtype))

    def self_covariances(self, X: Array) -> Array:
        """The formula of `diagonal`, for checked points."""
        return jax.vmap(lambda x: self(x, x))(X)

    def cross_covariances(self, X1: Array, X2: Array) -> Array:
        """The formula of `matrix`, for checked points."""
        # With the inputs on the leading axis, XLA vectorises the formula across pairs.
        row, inputs_first = jax.vmap(self, in_axes=(None, 1)), X2.T
        return map_rows(lambda x: row(x, inputs_first), X1, entries_per_chunk() // max(1, len(X2)))

    def check_sites(self, X: Any, name: str = "X") -> None:
        """Raise if a row of the (n, d) array is outside the kernel's domain."""
        self.check_domain(X, self.diagonal, name)

    def check_names(self, names: tuple[Any, ...]) -> None:
        """Raise if the names of a frame's columns show that they are in the wrong order."""

    def columns_seen(self, columns: tuple) -> tuple:
        """From an entry for each of its own columns, one for each that its inner kernels get.

        None stands for a column that is none of these, and () says that nothing is known.
        """
        return columns

    def by_number(self, names: tuple) -> Self:
        """Itself, choosing by number any of these columns that it chooses by name."""
        return self

    def embed(self, X: Array) -> tuple["Kernel", Array]:
        """A simpler kernel, and features of the (n, d) points on which it equals this one.

        Solvers call it so that work on single points is not repeated for every pair.
        """
        return self, X

    def geometry(self, X: Array) -> Array | None:
        """Coordinates of the points in which the nearest are the most correlated, if any."""
        return None

    def radial_terms(self) -> Terms | None:
        """The kernel as a sum of products of smooth radial functions, for a CPU's fast path."""
        return None

    def effects(self, X: Array) -> tuple[Effect, ...] | None:
        """The kernel at (n, d) points as a sum of effects, which solvers can treat exactly."""
        return None

    def is_rough(self) -> bool:
        """Whether the kernel itself, whatever its parts, makes functions with no derivative."""
        return False

    def screens(self) -> bool | Array:
        """Whether a point's nearest few neighbours are known to screen off the rest."""
        parts = [p for p in self.components() if isinstance(p, Kernel) and p is not self]
        if not parts:
            return self.is_rough()
        return functools.reduce(operator.and_, (part.screens() for part in parts))

    def at_scale(self, X: NDArray, variance: Any, reach: float) -> Self:
        """A starting point for a fit: this total variance, and `reach` times the spread of X.

        It sets the fields named `variance` and `lengthscale`. With several outputs, there is
        a variance for each.
        """
        spread = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1.0)
        per_input = np.shape(getattr(self, "lengthscale", 1.0)) == spread.shape
        length = spread * math.sqrt(len(spread)) if per_input else math.hypot(*X.std(axis=0)) or 1.0
        return self.filled(variance=variance, lengthscale=reach * length)

    def search_steps(self, extents: tuple) -> dict[str, Any]:
        """For any fields that need one, a change that matters about as much as doubling a variance.

        `extents` has the span of each input, or None. A `period` turns the far end by a radian.
        """
        period: Any = vars(self).get("period")
        if not is_float(period) or not extents or None in extents:
            return {}
        span = np.array(extents) if np.shape(period)[-1:] == (len(extents),) else max(extents)
        return {
            "period": period
            / np.maximum(2 * math.pi * np.broadcast_to(span, np.shape(period)) / period, 1)
        }

    def filled(self, **values: Any) -> Self:
        """The kernel with those of the named parameters that it has filled with these values."""
        own = {name: getattr(self, name) for name in values if is_float(getattr(self, name, None))}
        shapes = {name: np.shape(value) for name, value in own.items()}
        values = {k: v if np.shape(v) == shapes.get(k) else np.mean(v) for k, v in values.items()}
        return self.replace(**{k: np.full(shapes[k], values[k], np.float64) for k in own})

    def __str__(self) -> str:
        return type(self).__name__

    def __add__(self, other: Any) -> "Kernel":
        from jaxgp.kernels.algebra import add

        return add(self, other)

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __mul__(self, other: Any) -> "Kernel":
        from jaxgp.kernels.algebra import multiply

        return multiply(self, other)

    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> "Kernel":
        from jaxgp.kernels.algebra import Power

        return Power(self, exponent)


class Embedded(Kernel):
    """A kernel that is defined as a simpler kernel on features of each point."""

    @abc.abstractmethod
    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        """That kernel, and the features of (n, d) points."""

    def embed(self, X: Array) -> tuple[Kernel, Array]:
        return self.embedding(X)

    def __call__(self, x1: Array, x2: Array) -> Array:
        pair = jnp.stack([as_point(x1), as_point(x2)])
        self.check_sites(pair, "the pair")
        kernel, features = self.embedding(pair)
        return kernel(*_materialised(features))


def as_point(x: Any) -> Array:
    """One point, of shape (d,), from an array, a list or a number."""
    return jnp.atleast_1d(jnp.asarray(x)) * 1.0


def embed(kernel: Kernel, X: Array) -> tuple[Kernel, Array]:
    """`kernel.embed(X)`, with the features computed once and in the dtype of X."""
    simpler, features = kernel.embed(X)
    return simpler, X if features is X else _materialised(features.astype(X.dtype))


def _materialised(features: Array) -> Array:
    # XLA has miscompiled gradients that fuse slices of a batched product's result.
    return jax.lax.optimization_barrier(features.ravel()).reshape(features.shape)


@stored_jit
def neighbor_space(kernel: Kernel, X: Any) -> Array:
    """The coordinates in which to order the points and to look for neighbours."""
    simpler, features = embed(kernel, X)
    coordinates = simpler.geometry(features)
    return jax.lax.stop_gradient(X if coordinates is None else coordinates)


@stored_jit
def _matrix(kernel: Kernel, *sides: Array) -> Array:
    kernel, features = embed(kernel, jnp.concatenate(sides))
    rows, columns = features[: len(sides[0])], features[len(features) - len(sides[-1]) :]
    return kernel.cross_covariances(rows, columns).astype(features.dtype)


@stored_jit
def _diagonal(kernel: Kernel, X: Array) -> Array:
    simpler, features = embed(kernel, X)
    variances = simpler.self_covariances(features)
    if variances.shape != (len(X),):
        raise ValueError(
            f"{kernel} must return one number for a pair of points, "
            f"but returned shape {variances.shape[1:]}."
        )
    return variances.astype(X.dtype)
