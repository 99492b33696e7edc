"""Kernels whose variance, slope, lengthscale or whole form changes from place to place."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.data.columns import from_array
from jaxgp.kernels.algebra import (
    Product,
    Select,
    Sum,
    Wrapper,
    as_column,
    as_kernels,
    column_number,
    side_by_side,
)
from jaxgp.kernels.base import Embedded, Kernel, embed
from jaxgp.kernels.simple import Linear
from jaxgp.kernels.stationary import Stationary, per_input, power, root
from jaxgp.parameters import Parameter, function, is_traced, known, namespace, positive
from jaxgp.parameters.fields import REAL

_STARTING_WIDTH = 0.03  # of the extent of a change point's input


def modulated(kernel: Kernel, X: Array, amplitudes: Array) -> tuple[Kernel, Array]:
    """The embedding of a(x₁) · a(x₂) kernel(x₁, x₂), from (n,) or (n, r) amplitudes a."""
    gain = Linear(jnp.ones((), X.dtype)), amplitudes.reshape(len(X), -1).astype(X.dtype)
    factors, features = side_by_side([embed(kernel, X), gain])
    return Product(factors), features


class VaryingVariance(Wrapper, Embedded):
    """k(x₁, x₂) = √(v(x₁) v(x₂)) · kernel(x₁, x₂), where v is `multiplier`.

    Example:
        >>> from jaxgp.kernels import Matern, VaryingVariance
        >>> float(VaryingVariance(Matern(), lambda x: 1 + x[0])(3.0, 3.0))
        4.0
    """

    multiplier: Callable[[Array], Array] = function()

    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        variances = jax.vmap(lambda x: jnp.reshape(self.multiplier(x), ()))(X)
        return modulated(self.kernel, X, root(variances))

    def domain(self) -> str:
        return "a multiplier of at least zero"


class VaryingCoefficient(Wrapper, Embedded):
    """k = z₁ z₂ · kernel(other inputs): a term β(x) · z, whose slope β is itself a GP.

    `column` is that of z, by name or number. Give z among a fit's covariates too, so that β
    varies about a learned mean. Centre it, or the term also stands in for the intercept's field.

    Example:
        >>> from jaxgp.kernels import Matern, VaryingCoefficient
        >>> float(VaryingCoefficient(Matern(), 1)([0.5, 2.0], [0.5, 3.0]))
        6.0
    """

    column: int | str = eqx.field(static=True, converter=as_column, metadata={"in_name": True})

    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        return modulated(self.kernel, self.seen_by_inner(X), X[:, self._place(X.shape[1])])

    def seen_by_inner(self, X: Any) -> Any:
        place = self._place(X.shape[1])
        return namespace(X).hstack([X[:, :place], X[:, place + 1 :]])

    def columns_seen(self, columns: tuple) -> tuple:
        place = self._place(len(columns)) if columns else 0
        return *columns[:place], *columns[place + 1 :]

    def by_number(self, names: tuple) -> Self:
        return self.replace(column=column_number(self.column, names))

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        size = np.mean(X[:, self._place(X.shape[1])] ** 2)
        return super().at_scale(X, variance / (size or 1.0), reach)

    def _place(self, width: int) -> int:
        column = column_number(self.column, ())
        if width < 2 or not -width <= column < width:
            raise ValueError(
                f"VaryingCoefficient needs column {column} and at least one other, "
                f"but the points have {width}."
            )
        return column % width

    def __str__(self) -> str:
        return f"VaryingCoefficient({self.kernel}, {self.column})"


class VaryingLengthscale(Wrapper, Embedded):
    """A stationary kernel whose lengthscale ℓ is multiplied by a function of place (Paciorek).

    With s = (ℓ(x₁)² + ℓ(x₂)²) / 2 for each input,
    k = variance · Π √(ℓ(x₁) ℓ(x₂) / s) · correlation(Σ (x₁ - x₂)² / s).
    `multiplier` returns one positive number, or one per input.

    Example:
        >>> from jaxgp.kernels import Matern, VaryingLengthscale
        >>> kernel = VaryingLengthscale(Matern(), lambda x: 1 + x[0] ** 2)
        >>> [round(float(kernel(t, t + 1)), 2) for t in (0.0, 5.0)]
        [0.63, 0.97]
    """

    multiplier: Callable[[Array], Array] = function()

    def __check_init__(self) -> None:
        if type(self.kernel).__call__ is not Stationary.__call__:
            raise TypeError(f"VaryingLengthscale needs a Stationary kernel, not {self.kernel}.")

    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        inner: Any = self.kernel
        factors = jax.vmap(lambda x: jnp.ravel(self.multiplier(x)))(X)
        if factors.shape[1] != 1:
            per_input(factors.T, X.shape[1], "lengthscale multipliers")
        per_input(inner.lengthscale, X.shape[1])
        # Pairs are much slower to differentiate in their features, so those omit the lengthscale.
        features = jnp.hstack([X, jnp.where(factors > 0, factors, jnp.nan)])
        return _Paciorek(inner, X.shape[1]), features

    def domain(self) -> str:
        return "a positive multiplier"


class _Paciorek(Kernel):
    """Its points are coordinates, then one lengthscale multiplier or one for each."""

    kernel: Stationary
    inputs: int = eqx.field(static=True)

    def __call__(self, x1: Array, x2: Array) -> Array:
        rates, r2, overlap = 1 / self.kernel.lengthscale, jnp.zeros(()), jnp.ones(())
        for k in range(self.inputs):
            a, b = (x[min(self.inputs + k, len(x) - 1)] for x in (x1, x2))
            precision, gap = (
                2 / (a**2 + b**2),
                (x1[k] - x2[k]) * (rates[k] if np.ndim(rates) else rates),
            )
            r2, overlap = r2 + precision * gap**2, overlap * a * b * precision
        return self.kernel.variance * jnp.sqrt(overlap) * self.kernel.correlation(r2)

    def geometry(self, X: Array) -> Array:
        return self.kernel.geometry(X[:, : self.inputs])


def _as_place(value: Any) -> Any:
    return (
        value * 1.0 if is_traced(value) else np.array(from_array(value, "location").values, float)
    )


class ChangePoint(Embedded):
    """k = (1 - s₁) (1 - s₂) before(x₁, x₂) + s₁ s₂ after(x₁, x₂): one process, then another.

    s = 1 / (1 + exp((location - t) / width)), where t is the input `column`. The `location`, which
    may be a date, and the `width` are learned.

    Example:
        >>> from jaxgp.kernels import ChangePoint, Matern
        >>> kernel = ChangePoint(Matern(1.0), Matern(4.0), location=0.0, width=0.01)
        >>> kernel.diagonal([-1.0, 1.0]).tolist()
        [1.0, 4.0]
    """

    before: Kernel = eqx.field(converter=lambda kernel: as_kernels([kernel])[0])
    after: Kernel = eqx.field(converter=lambda kernel: as_kernels([kernel])[0])
    location: Parameter = eqx.field(converter=_as_place, metadata={"domain": REAL})
    width: Parameter = positive(1.0)
    column: int | str = eqx.field(
        default=0, static=True, converter=as_column, metadata={"in_name": True}
    )

    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        t = Select(self.before, self.column).seen_by_inner(X)
        share = jax.nn.sigmoid((t - self.location) / self.width)
        parts = [modulated(self.before, X, 1 - share), modulated(self.after, X, share)]
        terms, features = side_by_side(parts)
        return Sum(terms), features

    def by_number(self, names: tuple) -> Self:
        return self.replace(column=column_number(self.column, names))

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        # A gradual change has a slope towards the true place from afar.
        width = _STARTING_WIDTH * (np.ptp(X[:, int(self.column)]) or 1.0)
        before, after = (own.at_scale(X, variance, reach) for own in (self.before, self.after))
        return self.replace(before=before, after=after).filled(width=width)

    def search_steps(self, extents: tuple) -> dict[str, Any]:
        extent = extents and extents[int(self.column)]
        return {"location": _STARTING_WIDTH * extent} if extent else {}

    def __str__(self) -> str:
        return f"ChangePoint({self.before}, {self.after})"


class Blend(Embedded):
    """k(x₁, x₂) = Σᵢ wᵢ(x₁) wᵢ(x₂) kᵢ(x₁, x₂): local kernels, weighted by inverse distance.

    wᵢ(x) is proportional to ‖x - centreᵢ‖^(-power), scaled so that Σ wᵢ² = 1. So the
    kernel is kᵢ at centre i, and its variance is everywhere an average of the local ones.

    Example:
        >>> from jaxgp.kernels import Blend, Matern
        >>> kernel = Blend([Matern(variance=1.0), Matern(variance=3.0)], centres=[0.0, 2.0])
        >>> [round(float(kernel(t, t)), 6) for t in (0.0, 1.0, 2.0)]
        [1.0, 2.0, 3.0]
    """

    local: tuple[Kernel, ...] = eqx.field(converter=as_kernels)
    centres: Parameter = known()
    power: float = eqx.field(default=2.0, static=True, converter=float)

    def __check_init__(self) -> None:
        if np.shape(self.centres)[:1] != (len(self.local),) or not self.power > 0:
            raise ValueError(
                f"Blend needs a centre for each of its {len(self.local)} kernels and a positive "
                f"power, but got centres of shape {np.shape(self.centres)} and power {self.power}."
            )

    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        centres = jnp.reshape(self.centres, (len(self.local), -1))
        per_input(centres.T, X.shape[1], "coordinates in each centre")
        squares = jnp.sum((X[:, None] - centres[None]) ** 2, axis=-1)
        # Ratios to the nearest centre stay finite at the centres themselves.
        least = jnp.min(squares, axis=1, keepdims=True)
        ratios = jnp.where(squares == 0, 1.0, least / jnp.where(squares == 0, 1.0, squares))
        weights = power(ratios, self.power / 2)
        weights /= jnp.linalg.norm(weights, axis=1, keepdims=True)
        parts = [modulated(kernel, X, w) for kernel, w in zip(self.local, weights.T, strict=True)]
        terms, features = side_by_side(parts)
        return Sum(terms), features

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        return self.replace(local=tuple(k.at_scale(X, variance, reach) for k in self.local))
