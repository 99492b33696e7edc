"""More zeros than a likelihood explains by itself."""

import dataclasses
from collections.abc import Collection
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray, SameArray
from jaxgp.likelihoods.base import Likelihood, Support
from jaxgp.likelihoods.composite import Modified, choose
from jaxgp.likelihoods.distributions import Distribution
from jaxgp.parameters import Parameter, between, is_traced, namespace

_STARTING_SHARES = 0.02, 0.98  # of extra zeros; nearer its limits, a search has little slope


class _ExtraZeros(Modified):
    probability: Parameter = between(0.0, 1.0, default=0.3)

    def __check_init__(self) -> None:
        if self.base.support().low != 0:
            raise ValueError(
                f"{type(self).__name__} needs a likelihood of counts or of positive amounts, "
                f"not {self.base}."
            )

    @property
    def _counts(self) -> bool:
        return self.base.support().whole

    def support(self) -> Support:
        return self.base.support()._replace(includes_low=True)

    def check_response(self, y: AnyArray) -> None:
        if not is_traced(y):
            self.base.check_response(np.where(np.asarray(y) == 0, np.nan, y))

    def at_edge(self, y: NDArray) -> bool:
        return not y.any()

    def overshoots(self, y: NDArray, mean: NDArray, variance: NDArray) -> bool:
        return self.base.overshoots(_without_zeros(y), mean, variance)

    def rough_latent(self, y: AnyArray) -> AnyArray | None:
        return self.base.rough_latent(y if self._counts else _without_zeros(y))

    def for_response(self, y: NDArray, learned: Collection[str]) -> Self:
        other = super().for_response(_without_zeros(y), learned)
        if "probability" not in learned:
            return other
        return other.replace(probability=np.array(np.clip(self._share(y), *_STARTING_SHARES)))

    def _with_hurdle(self, y: Array, f: Array) -> Array:
        def positive() -> Array:
            own = jnp.log1p(-self.probability) + self.base.log_density(y, f)
            return own - jnp.log(-jnp.expm1(self.base.log_zero(f))) if self._counts else own

        return choose(y > 0, f, lambda: jnp.log(self.probability), positive)

    def _share(self, y: NDArray) -> float:
        """A rough estimate of `probability`."""
        return float(np.mean(y == 0))


class ZeroInflated(_ExtraZeros):
    """y is 0 with a learned `probability`, and otherwise from `base`, which may give 0 too.

    p(y | f) = π [y = 0] + (1 - π) base(y | f). The response is (1 - π) times the base's.

    Example:
        >>> from jaxgp import likelihoods
        >>> inflated = likelihoods.ZeroInflated(likelihoods.Poisson(), probability=0.25)
        >>> round(float(inflated.log_density(0.0, 0.0)), 4), float(inflated.inverse(0.0))
        (-0.6426, 0.75)
    """

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return self.base.log_concave and not self._counts

    def log_density(self, y: Array, f: Array) -> Array:
        if not self._counts:
            return self._with_hurdle(y, f)
        own = jnp.log1p(-self.probability) + self.base.log_density(y, f)
        return jnp.where(y == 0, jnp.logaddexp(jnp.log(self.probability), own), own)

    def information(self, y: Array, f: Array) -> Array:
        return jnp.where(
            self._counts & (y == 0), self.positive_concavity(y, f), self.concavity(y, f)
        )

    def inverse(self, f: SameArray) -> SameArray:
        return (1 - self.probability) * self.base.inverse(f)

    def moments(self, mean: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
        average, spread = self.base.moments(mean, variance)
        return (1 - self.probability) * average, (1 - self.probability) ** 2 * spread

    def distribution(self, f: NDArray) -> Distribution:
        return _WithZeros(Distribution.of(self.base.distribution(f)), self.probability, 0.0)

    def _share(self, y: NDArray) -> float:
        return super()._share(y) / (1 + self._counts)


class Hurdle(_ExtraZeros):
    """y is 0 with a learned `probability`, and otherwise from `base`, given that it is not 0.

    For y > 0, p(y | f) = (1 - π) base(y | f) / (1 - base(0 | f)). So zeros say nothing of f. The
    response is the mean of y, for counts per unit of exposure.

    Example:
        >>> from jaxgp import likelihoods
        >>> rain = likelihoods.Hurdle(likelihoods.Gamma(), probability=0.25)
        >>> round(float(rain.log_density(0.0, 5.0)), 4), float(rain.inverse(0.0))
        (-1.3863, 0.75)
    """

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return self.base.log_concave and (self.base.canonical or not self._counts)

    def log_density(self, y: Array, f: Array) -> Array:
        return self._with_hurdle(y, f)

    def inverse(self, f: SameArray) -> SameArray:
        positive = -namespace((self, f)).expm1(self.base.log_zero(f)) if self._counts else 1.0
        return (1 - self.probability) * self.base.inverse(f) / positive

    def moments(self, mean: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
        return Likelihood.moments(self, mean, variance)

    def distribution(self, f: NDArray) -> Distribution:
        removed = np.exp(self.base.log_zero(f)) if self._counts else 0.0
        return _WithZeros(Distribution.of(self.base.distribution(f)), self.probability, removed)


def _without_zeros(y: SameArray) -> SameArray:
    """The observations, with each zero replaced by the geometric mean of the others."""
    xp, positive = namespace(y), y > 0
    logs = xp.log(xp.where(positive, y, 1.0))
    return xp.where(positive, y, xp.exp(logs.sum() / xp.maximum(positive.sum(), 1)))


@dataclasses.dataclass
class _WithZeros(Distribution):
    """An atom at zero, and a base from whose own zeros some probability has been removed."""

    base: Distribution
    atom: NDArray
    removed: NDArray | float

    def __post_init__(self) -> None:
        self.removed = np.minimum(self.removed, np.nextafter(1, 0))
        self.scale = (1 - self.atom) / (1 - self.removed)

    @property
    def whole(self) -> NDArray | bool:
        return self.base.whole

    def stats(self) -> tuple[NDArray, NDArray]:
        mean, variance = self.base.stats()
        return self.scale * mean, self.scale * (variance + (1 - self.scale) * mean**2)

    def cdf(self, y: ArrayLike) -> NDArray:
        return np.where(np.less(y, 0), 0, self.atom + self.scale * self._above_removed(y))

    def ppf(self, level: ArrayLike) -> NDArray:
        own = self.removed + np.maximum(level - self.atom, 0) / self.scale
        return np.where(level <= self.atom, 0.0, np.maximum(self.base.ppf(own), 0))

    def log_density(self, y: ArrayLike) -> NDArray:
        zero = np.equal(y, 0)
        own = np.log(self.scale) + self.base.log_density(np.where(zero, 1, y))
        return np.where(zero, np.log(self.cdf(0.0)), own)

    def levels(self, y: ArrayLike) -> NDArray:
        low, high = super().levels(y)
        return np.stack([np.where(np.equal(y, 0), 0, low), high])

    def _above_removed(self, y: ArrayLike) -> NDArray:
        return np.maximum(self.base.cdf(y) - self.removed, 0)
