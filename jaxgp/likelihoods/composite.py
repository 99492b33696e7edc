"""Likelihoods that are made of others."""

import abc
from collections.abc import Callable, Collection
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, SameArray
from jaxgp.likelihoods.base import Likelihood, Support
from jaxgp.parameters import Parameter, is_under, run_checks


def choose(index: Array, like: Array, *formulas: Callable[[], Array]) -> Array:
    """One row's value by one of the formulas. The others may be NaN, and spoil no gradient."""
    dtype = jnp.result_type(like)
    branches = [lambda own=own: jnp.reshape(own(), ()).astype(dtype) for own in formulas]
    return jax.lax.switch(jnp.asarray(index, int), branches)


class Composite(Likelihood):
    """It answers for what its parts know by row, such as an exposure, under the same names."""

    @abc.abstractmethod
    def inner(self) -> tuple[Likelihood, ...]:
        """The parts."""

    @abc.abstractmethod
    def map_inner(self, change: Callable[[Likelihood], Likelihood]) -> Self:
        """The likelihood with a function applied to each part."""

    def __check_init__(self) -> None:
        for part in self.inner():
            if not isinstance(part, Likelihood) or part.as_several():
                raise TypeError(
                    f"{type(self).__name__} is made of likelihoods with one latent function, "
                    f"such as Poisson(), not of {part!r}."
                )
            if part.row_weights is not None:
                raise ValueError(f"Give row_weights to {type(self).__name__}, not to its parts.")
            run_checks(part)

    def row_fields(self) -> tuple[str, ...]:
        names = (name for part in self.inner() for name in part.row_fields())
        return tuple(dict.fromkeys([*super().row_fields(), *names]))

    def by_row(self) -> dict[str, Parameter]:
        own = {name: getattr(self, name) for name in (*super().row_fields(), "row_weights")}
        values = {name: value for name, value in own.items() if np.ndim(value)}
        return {k: v for part in self.inner() for k, v in part.by_row().items()} | values

    def replace(self, **values: object) -> Self:
        theirs = set(self.row_fields()) - set(super().row_fields())
        by_row = self.by_row().keys()

        def informed(part: Likelihood) -> Likelihood:
            # A part that has one number keeps it, if another has a value for each row.
            names = (theirs - by_row) & set(part.row_fields()) | theirs & part.by_row().keys()
            return part.replace(**{name: values[name] for name in names & values.keys()})

        other = super().replace(**{k: v for k, v in values.items() if k not in theirs})
        return other.map_inner(informed) if theirs & values.keys() else other


class Modified(Composite):
    """A `base` likelihood, changed in some way."""

    base: Likelihood

    def inner(self) -> tuple[Likelihood, ...]:
        return (self.base,)

    def map_inner(self, change: Callable[[Likelihood], Likelihood]) -> Self:
        return self.replace(base=change(self.base))

    def averaged(self, count: Parameter) -> Self | None:
        base = self.base.averaged(count)
        return None if base is None else self.replace(base=base)

    def support(self) -> Support:
        return self.base.support()

    def inverse(self, f: SameArray) -> SameArray:
        return self.base.inverse(f)

    def moments(self, mean: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
        return self.base.moments(mean, variance)

    def for_response(self, y: NDArray, learned: Collection[str]) -> Self:
        own = [path.removeprefix("base.") for path in learned if is_under(path, "base")]
        return self.replace(base=self.base.for_response(y, own))

    def check_response(self, y: AnyArray) -> None:
        self.base.check_response(y)

    def at_edge(self, y: NDArray) -> bool:
        return self.base.at_edge(y)

    def overshoots(self, y: NDArray, mean: NDArray, variance: NDArray) -> bool:
        return self.base.overshoots(y, mean, variance)

    def rough_latent(self, y: AnyArray) -> AnyArray | None:
        return self.base.rough_latent(y)

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(base=self.base.at_scale(variance))

    def largest_variance(self) -> float | None:
        return self.base.largest_variance()

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.base}"
