"""Sums, products and multiples of kernels, and kernels on chosen inputs."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.data.arrays import check_count
from jaxgp.kernels.base import Effect, Kernel, as_point, embed
from jaxgp.linalg.radial import Radial, Terms
from jaxgp.parameters import Parameter, Role, leaves, positive

_MOST_EXPANDED_TERMS = 8  # of a product of sums; with more, the tables cost more than XLA


def as_kernels(parts: Iterable[Kernel]) -> tuple[Kernel, ...]:
    """A checked tuple of kernels."""
    parts = tuple(parts)
    if not parts or not all(isinstance(part, Kernel) for part in parts):
        raise TypeError(f"Expected one or more kernels, but got {parts}.")
    return parts


class Wrapper(Kernel):
    """A kernel that modifies one other."""

    kernel: Kernel = eqx.field(converter=lambda kernel: as_kernels([kernel])[0])

    def seen_by_inner(self, X: Any) -> Any:
        """The (n, d) points as the inner kernel receives them."""
        return X

    def columns_seen(self, columns: tuple) -> tuple:
        return columns if type(self).seen_by_inner is Wrapper.seen_by_inner else ()

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        inner = self.kernel.at_scale(np.asarray(self.seen_by_inner(X)), variance, reach)
        return self.replace(kernel=inner)

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.kernel})"


def as_column(column: Any) -> int | str:
    """A column's name or number."""
    return str(column) if isinstance(column, str) else operator.index(column)


def column_number(column: int | str, names: tuple) -> int:
    """The same column by number, among those of these names."""
    if isinstance(column, str) and column not in names:
        known = [name for name in names if name is not None]
        raise ValueError(
            f"There is no column {column!r} among {known}."
            if known
            else f"The column {column!r} is chosen by name, but these points have no names. "
            "Give jg.fit a frame, or use kernels.for_columns(kernel, names)."
        )
    return names.index(column) if isinstance(column, str) else column


def _as_columns(inputs: Any) -> tuple[int | str, ...]:
    return tuple(map(as_column, np.atleast_1d(np.array(inputs, object))))


class Select(Wrapper):
    """k(x₁, x₂) = kernel(x₁[inputs], x₂[inputs]), for one column or several, by name or number.

    Example:
        >>> from jaxgp.kernels import Matern, Select
        >>> float(Select(Matern(), inputs=0)([0.0, 1.0], [0.0, 9.0]))
        1.0
    """

    inputs: Any = eqx.field(static=True, converter=_as_columns)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return self.kernel(self.seen_by_inner(as_point(x1)), self.seen_by_inner(as_point(x2)))

    def seen_by_inner(self, X: Any) -> Any:
        width, _ = X.shape[-1], self.by_number(())  # names are left only by mistake
        if not self.inputs or not all(-width <= column < width for column in self.inputs):
            raise ValueError(f"Select takes inputs {self.inputs}, but the points have {width}.")
        first = self.inputs[0] % width
        if self.inputs == tuple(range(first, first + len(self.inputs))):
            return X[..., first : first + len(self.inputs)]  # XLA fuses a slice far better
        return jnp.stack([X[..., column] for column in self.inputs], axis=-1)

    def columns_seen(self, columns: tuple) -> tuple:
        return tuple(columns[k] if -len(columns) <= k < len(columns) else None for k in self.inputs)

    def by_number(self, names: tuple) -> Self:
        return self.replace(inputs=tuple(column_number(column, names) for column in self.inputs))

    def embed(self, X: Array) -> tuple[Kernel, Array]:
        return embed(self.kernel, self.seen_by_inner(X))

    def geometry(self, X: Array) -> Array | None:
        return self.kernel.geometry(self.seen_by_inner(X))

    def radial_terms(self) -> Terms | None:
        def selected(term: Radial) -> Radial:
            return Radial(term.profile, lambda X: term.coordinates(self.seen_by_inner(X)))

        terms = self.kernel.radial_terms()
        return terms and tuple(tuple(map(selected, term)) for term in terms)

    def effects(self, X: Array) -> tuple[Effect, ...] | None:
        return self.kernel.effects(self.seen_by_inner(X))


class Scaled(Wrapper):
    """k = variance · kernel, usually written `variance * kernel`.

    Example:
        >>> from jaxgp.kernels import Matern
        >>> float((3.0 * Matern())(0.0, 0.0))
        3.0
    """

    variance: Parameter = positive(1.0)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return self.variance * self.kernel(x1, x2)

    def embed(self, X: Array) -> tuple[Kernel, Array]:
        kernel, features = embed(self.kernel, X)
        return self.replace(kernel=kernel), features

    def check_names(self, names: tuple[Any, ...]) -> None:
        self.kernel.check_names(names)

    def geometry(self, X: Array) -> Array | None:
        return self.kernel.geometry(X)

    def radial_terms(self) -> Terms | None:
        def scaled(first: Radial) -> Radial:
            if first.profile is None:
                return Radial(None, lambda X: jnp.sqrt(self.variance) * first.coordinates(X))
            return Radial(lambda s: self.variance * first.profile(s), first.features)

        terms = self.kernel.radial_terms()
        return terms and tuple((scaled(first), *others) for first, *others in terms)

    def effects(self, X: Array) -> tuple[Effect, ...] | None:
        effects = self.kernel.effects(X)
        return effects and tuple(Effect(jnp.sqrt(self.variance) * a, b) for a, b in effects)

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        return super().at_scale(X, 1.0, reach).filled(variance=variance)


class Power(Wrapper):
    """k = kernel^exponent, usually written `kernel ** exponent`, for a whole exponent.

    Unlike `k * k`, it has one set of parameters.

    Example:
        >>> from jaxgp.kernels import Linear
        >>> float((Linear() ** 2)(2.0, 3.0))
        36.0
    """

    exponent: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        # Other powers of a covariance need not be one.
        check_count("A kernel's exponent", self.exponent, 1)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return self.kernel(x1, x2) ** self.exponent

    def embed(self, X: Array) -> tuple[Kernel, Array]:
        kernel, features = embed(self.kernel, X)
        return self.replace(kernel=kernel), features

    def check_names(self, names: tuple[Any, ...]) -> None:
        self.kernel.check_names(names)

    def geometry(self, X: Array) -> Array | None:
        return self.kernel.geometry(X)

    def radial_terms(self) -> Terms | None:
        return Product((self.kernel,) * self.exponent).radial_terms()

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        return super().at_scale(X, variance ** (1 / self.exponent), reach * self.exponent**0.5)

    def __str__(self) -> str:
        return f"({self.kernel}) ** {self.exponent}"


class Sum(Kernel):
    """k(x₁, x₂) = Σ kᵢ(x₁, x₂), usually written `k1 + k2`.

    Example:
        >>> from jaxgp.kernels import Matern
        >>> kernel = Matern(variance=2.0) + Matern(nu=0.5)
        >>> float(kernel(0.0, 0.0)), kernel.terms[1].nu
        (3.0, 0.5)
    """

    terms: tuple[Kernel, ...] = eqx.field(converter=as_kernels)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return functools.reduce(operator.add, (term(x1, x2) for term in self.terms))

    def __str__(self) -> str:
        return " + ".join(map(str, self.terms))

    def embed(self, X: Array) -> tuple[Kernel, Array]:
        terms, features = side_by_side([embed(term, X) for term in self.terms])
        return Sum(terms), features

    def check_names(self, names: tuple[Any, ...]) -> None:
        for term in self.terms:
            term.check_names(names)

    def geometry(self, X: Array) -> Array | None:
        return _finest_geometry(self.terms, X)

    def radial_terms(self) -> Terms | None:
        parts = [term.radial_terms() for term in self.terms]
        if any(part is None for part in parts):
            return None
        terms = [term for part in parts for term in part or ()]
        alone = _merged(operator.add, [term[0] for term in terms if len(term) == 1])
        return *((factor,) for factor in alone), *(term for term in terms if len(term) > 1)

    def effects(self, X: Array) -> tuple[Effect, ...] | None:
        parts = [term.effects(X) or () for term in self.terms]
        return sum(parts, ()) if all(parts) else None

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        # Equal terms would stay equal, so spread them out, longest where the user had it.
        longest_first = np.argsort([-_typical_length(term) for term in self.terms], kind="stable")
        reaches = reach * 4.0 ** ((len(self.terms) - 1) / 2 - np.argsort(longest_first))
        terms = [
            term.at_scale(X, variance / len(self.terms), own)
            for term, own in zip(self.terms, reaches, strict=True)
        ]
        return self.replace(terms=tuple(terms))


class Product(Kernel):
    """k(x₁, x₂) = Π kᵢ(x₁, x₂), usually written `k1 * k2`.

    Example:
        >>> from jaxgp.kernels import Matern
        >>> kernel = Matern(variance=2.0) * Matern(variance=3.0)
        >>> float(kernel(0.0, 0.0)), len(kernel.factors)
        (6.0, 2)
    """

    factors: tuple[Kernel, ...] = eqx.field(converter=as_kernels)

    def __call__(self, x1: Array, x2: Array) -> Array:
        return functools.reduce(operator.mul, (factor(x1, x2) for factor in self.factors))

    def __str__(self) -> str:
        return " * ".join(f"({k})" if isinstance(k, Sum) else str(k) for k in self.factors)

    def embed(self, X: Array) -> tuple[Kernel, Array]:
        factors, features = side_by_side([embed(factor, X) for factor in self.factors])
        return Product(factors), features

    def check_names(self, names: tuple[Any, ...]) -> None:
        for factor in self.factors:
            factor.check_names(names)

    def geometry(self, X: Array) -> Array | None:
        return _finest_geometry(self.factors, X)

    def radial_terms(self) -> Terms | None:
        parts = [factor.radial_terms() or () for factor in self.factors]
        if not 0 < math.prod(map(len, parts)) <= _MOST_EXPANDED_TERMS:
            return None
        return tuple(_merged(operator.mul, sum(terms, ())) for terms in itertools.product(*parts))

    def effects(self, X: Array) -> tuple[Effect, ...] | None:
        choices = itertools.product(*(factor.effects(X) or () for factor in self.factors))
        return tuple(functools.reduce(_interaction, choice) for choice in choices) or None

    def at_scale(self, X: NDArray, variance: float, reach: float) -> Self:
        factors = [
            factor.at_scale(X, 1.0 if place else variance, reach * 2**place)
            for place, factor in enumerate(self.factors)
        ]
        return self.replace(factors=tuple(factors))


def add(first: Kernel, second: Any) -> Kernel:
    """`first + second`, with nested sums flattened."""
    if not isinstance(second, Kernel):
        return NotImplemented
    return Sum((*terms_of(first), *terms_of(second)))


def multiply(first: Kernel, second: Any) -> Kernel:
    """`first * second`, for a kernel or a number, with nested products flattened."""
    if not isinstance(second, Kernel):
        return Scaled(first, second)
    groups = [k.factors if type(k) is Product else (k,) for k in (first, second)]
    return Product((*groups[0], *groups[1]))


def terms_of(kernel: Kernel) -> tuple[Kernel, ...]:
    """The terms of a sum, or any other kernel alone."""
    return kernel.terms if type(kernel) is Sum else (kernel,)


def side_by_side(embedded: list[tuple[Kernel, Array]]) -> tuple[tuple[Kernel, ...], Array]:
    """Join several kernels' features into one array, in which each finds its own columns."""
    blocks = {id(features): features for _, features in embedded}
    if len(blocks) == 1:
        return tuple(kernel for kernel, _ in embedded), embedded[0][1]
    edges = np.cumsum([0, *(block.shape[1] for block in blocks.values())])
    columns = {key: range(edges[k], edges[k + 1]) for k, key in enumerate(blocks)}
    kernels = tuple(Select(kernel, columns[id(features)]) for kernel, features in embedded)
    return kernels, jnp.concatenate(list(blocks.values()), axis=1)


def _merged(
    combine: Callable[[Array, Array], Array], parts: Sequence[Radial]
) -> tuple[Radial, ...]:
    """The parts, with all functions of the plain distance combined into one."""
    plain = [part.profile for part in parts if part.features is None]
    merged = Radial(lambda s: functools.reduce(combine, (profile(s) for profile in plain)))
    return *[merged] * bool(plain), *(part for part in parts if part.features is not None)


def _interaction(first: Effect, second: Effect) -> Effect:
    """The product of two effects."""
    loadings = jax.vmap(jnp.kron)(first.loadings, second.loadings)
    return Effect(loadings, jnp.hstack([first.labels, second.labels]))


def _finest_geometry(parts: tuple[Kernel, ...], X: Array) -> Array | None:
    # Side by side, the parts' coordinates are dominated by the one that decays fastest.
    geometries = [geometry for part in parts if (geometry := part.geometry(X)) is not None]
    return jnp.concatenate(geometries, axis=1) if geometries else None


def _typical_length(kernel: Kernel) -> float:
    lengths = [leaf.value for leaf in leaves(kernel) if leaf.role is Role.LENGTH]
    return min((float(np.mean(length)) for length in lengths), default=math.inf)
