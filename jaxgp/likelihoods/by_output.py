"""A different likelihood for each output."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray, SameArray
from jaxgp.data.outputs import for_output
from jaxgp.likelihoods.base import Likelihood
from jaxgp.likelihoods.composite import Composite, choose
from jaxgp.likelihoods.distributions import Distribution
from jaxgp.parameters import Parameter, is_traced, is_under, namespace, per_row


class ByOutput(Composite):
    """parts[k] for the rows of output k, which the last input names.

    What a part knows by row, such as an exposure, has a value for every row of the stacked data.
    Parts with a field of the same name share those values.

    Example:
        >>> import numpy as np
        >>> from jaxgp import likelihoods
        >>> mixed = likelihoods.ByOutput([likelihoods.Poisson(), likelihoods.Bernoulli()])
        >>> mixed.at_sites(np.array([[0.3, 0], [0.3, 1]])).inverse(np.zeros(2)).tolist()
        [1.0, 0.5]
    """

    parts: tuple[Likelihood, ...] = eqx.field(converter=tuple)
    output: Parameter = per_row(0.0)  # from the sites

    def __check_init__(self) -> None:
        shared = self.by_row()
        for name, value in (pair for part in self.parts for pair in part.by_row().items()):
            if not is_traced((value, shared[name])) and not np.array_equal(value, shared[name]):
                raise ValueError(f"Give the outputs the same {name}, with a value for every row.")

    def inner(self) -> tuple[Likelihood, ...]:
        return self.parts

    def map_inner(self, change: Callable[[Likelihood], Likelihood]) -> Self:
        return self.replace(parts=tuple(map(change, self.parts)))

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return all(part.log_concave for part in self.parts)

    def averaged(self, count: Parameter) -> Self:
        return self.map_inner(lambda part: part.with_weight(count))

    def at_sites(self, X: AnyArray) -> Self:
        return self.replace(output=X[:, -1] * 1.0)

    def for_new_rows(self, rows: int, known: Collection[str]) -> Likelihood:
        other = self.replace(output=np.array(0.0))
        return other.map_inner(lambda part: part.for_new_rows(rows, known))

    def domain(self) -> str:
        return f"an output from 0 to {len(self.parts) - 1} in the last column"

    def check_sites(self, X: AnyArray, name: str = "X") -> None:
        self.check_domain(X, lambda X: for_output(np.zeros(len(self.parts)), X), name)

    def log_density(self, y: Array, f: Array) -> Array:
        return self._of_one_row("log_density", y, f)

    def unnormalised(self, y: Array, f: Array) -> Array:
        return self._of_one_row("unnormalised", y, f)

    def information(self, y: Array, f: Array) -> Array:
        return self._of_one_row("information", y, f)

    def outcomes(self, y: SameArray) -> SameArray:
        return _select(self.output, (part.outcomes(y) for part in self.parts))

    def inverse(self, f: SameArray) -> SameArray:
        return _select(self.output, (part.inverse(own) for part, own in self._each(f, 0.0)))

    def moments(self, mean: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
        pairs = zip(self._each(mean, 0.0), self._each(variance, 1.0), strict=True)
        means, spreads = zip(*(part.moments(m, v) for (part, m), (_, v) in pairs), strict=True)
        return _select(self.output, means), _select(self.output, spreads)

    def distribution(self, f: NDArray) -> Distribution:
        parts = [Distribution.of(part.distribution(own)) for part, own in self._each(f, 0.0)]
        return _Selected(self.output, parts)

    def check_response(self, y: AnyArray) -> None:
        if not is_traced((y, self.output)):
            for part, own in self._each(np.asarray(y, float), np.nan):
                part.check_response(own)

    def for_response(self, y: NDArray, learned: Collection[str]) -> Self:
        parts = []
        for k, (part, rows) in enumerate(self._with_rows()):
            name = f"parts[{k}]"
            own = [path.removeprefix(f"{name}.") for path in learned if is_under(path, name)]
            parts.append(part.for_response(y[rows], own) if rows.any() else part)
        return self.replace(parts=tuple(parts))

    def at_edge(self, y: NDArray) -> bool:
        return any(part.at_edge(y[rows]) for part, rows in self._on_own_rows())

    def overshoots(self, y: NDArray, mean: NDArray, variance: NDArray) -> bool:
        return any(p.overshoots(y[k], mean[k], variance[k]) for p, k in self._on_own_rows())

    def rough_latent(self, y: AnyArray) -> AnyArray | None:
        xp = namespace((self, y))
        guesses = []
        for part, rows in self._with_rows():
            # Other outputs' rows repeat this one's in turn, which keeps its averages.
            own = xp.argsort(~rows)[xp.arange(len(y)) % xp.maximum(rows.sum(), 1)]
            guesses.append(part.rough_latent(xp.where(rows, y, y[own])))
        return None if any(own is None for own in guesses) else _select(self.output, guesses)

    def at_scale(self, variance: NDArray | float) -> Self:
        pairs = zip(self.parts, np.resize(variance, len(self.parts)), strict=True)
        return self.replace(parts=tuple(part.at_scale(own) for part, own in pairs))

    def _of_one_row(self, method: str, y: Array, f: Array) -> Array:
        formulas = (lambda part=part: getattr(part, method)(y, f) for part in self.parts)
        return choose(self.output, f, *formulas)

    def _with_rows(self) -> Iterator[tuple[Likelihood, Any]]:
        return ((part, self.output == k) for k, part in enumerate(self.parts))

    def _on_own_rows(self) -> Iterator[tuple[Likelihood, NDArray]]:
        for part, rows in self._with_rows():
            if rows.any():
                yield part.map_rows(lambda values, rows=rows: values[rows]), rows  # type: ignore[misc]

    def _each(self, values: SameArray, filler: float) -> Iterator[tuple[Likelihood, SameArray]]:
        """Each part, and the values with other outputs' rows made harmless."""
        xp = namespace((self, values))
        for part, rows in self._with_rows():
            yield part, xp.where(xp.broadcast_to(rows, xp.shape(values)), values, filler)

    def __str__(self) -> str:
        return " | ".join(map(str, self.parts))


def _select(output: AnyArray, choices: Iterable[Any]) -> Any:
    """For each row along the last axis, its own output's choice."""
    xp = namespace((output, choices := list(choices)))
    output, *choices = xp.broadcast_arrays(output, *choices)
    return xp.select([output == k for k in range(len(choices))], choices, choices[0])


@dataclasses.dataclass
class _Selected(Distribution):
    """One of several distributions for each row."""

    output: NDArray
    parts: list[Distribution]

    @property
    def whole(self) -> NDArray:
        return _select(self.output, (part.whole for part in self.parts))

    def stats(self) -> tuple[NDArray, NDArray]:
        return _select(self.output, (np.stack(part.stats()) for part in self.parts))

    def cdf(self, y: ArrayLike) -> NDArray:
        return _select(self.output, (part.cdf(y) for part in self.parts))

    def ppf(self, level: ArrayLike) -> NDArray:
        return _select(self.output, (part.ppf(level) for part in self.parts))

    def log_density(self, y: ArrayLike) -> NDArray:
        with np.errstate(all="ignore"):  # one output's values may be impossible for another
            return _select(self.output, (part.log_density(y) for part in self.parts))

    def levels(self, y: ArrayLike) -> NDArray:
        return _select(self.output, (part.levels(y) for part in self.parts))
