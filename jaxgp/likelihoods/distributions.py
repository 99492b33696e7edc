"""The distribution of y at given latent values, on the host.

A likelihood's `distribution` is SciPy's where SciPy has it. The classes here serve the others, and
give both kinds one interface. Parameters have shape (..., k), and results broadcast with them.
"""

import abc
import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import FrozenDistribution

_MOST_BISECTIONS = 80  # enough to narrow a bracket by 24 orders of magnitude
QUANTILE_TOLERANCE = 1e-6  # relative; a mixture's quadrature is no more accurate


class Distribution(abc.ABC):
    """That of one number for each row. It may mix a density with atoms, as at zero."""

    @staticmethod
    def of(given: FrozenDistribution) -> "Distribution":
        """From what a likelihood's `distribution` returns."""
        return given if isinstance(given, Distribution) else _FromScipy(given)

    @property
    def whole(self) -> NDArray | bool:
        """Whether only whole numbers occur."""
        return False

    @abc.abstractmethod
    def stats(self) -> tuple[NDArray, NDArray]:
        """The means and variances."""

    @abc.abstractmethod
    def cdf(self, y: ArrayLike) -> NDArray:
        """P(Y ≤ y)."""

    @abc.abstractmethod
    def ppf(self, level: ArrayLike) -> NDArray:
        """The least y at which the cdf reaches this level."""

    @abc.abstractmethod
    def log_density(self, y: ArrayLike) -> NDArray:
        """The log density, or at an atom the log probability."""

    def levels(self, y: ArrayLike) -> NDArray:
        """The two ends, stacked, of the cdf's levels that an observation y stands for."""
        top = self.cdf(y)
        return np.stack([self.cdf(np.subtract(y, self.whole)) if np.any(self.whole) else top, top])

    def rvs(self, random_state: np.random.Generator | int | None = None) -> NDArray:
        """One draw for each set of parameters."""
        return self.ppf(np.random.default_rng(random_state).random(np.shape(self.stats()[0])))


@dataclasses.dataclass
class _FromScipy(Distribution):
    frozen: FrozenDistribution

    @property
    def whole(self) -> bool:
        return hasattr(self.frozen.dist, "pmf")

    def stats(self) -> tuple[NDArray, NDArray]:
        return self.frozen.stats()

    def cdf(self, y: ArrayLike) -> NDArray:
        return self.frozen.cdf(y)

    def ppf(self, level: ArrayLike) -> NDArray:
        return self.frozen.ppf(level)

    def rvs(self, random_state: np.random.Generator | int | None = None) -> NDArray:
        return self.frozen.rvs(random_state=np.random.default_rng(random_state))

    def log_density(self, y: ArrayLike) -> NDArray:
        return self.frozen.logpmf(y) if self.whole else self.frozen.logpdf(y)


def least_reaching(
    cdf: Callable[[NDArray], NDArray],
    level: ArrayLike,
    bracket: tuple[NDArray, NDArray],
    whole: NDArray | bool = False,
    tolerance: float = QUANTILE_TOLERANCE,
) -> NDArray:
    """The quantiles of a distribution function, by bisection."""
    low, high = bracket
    high = np.where(cdf(low) >= level, low, high)  # an atom there would only be approached
    first_width = high - low
    for _ in range(_MOST_BISECTIONS):
        narrow = np.where(whole, 1, tolerance * np.minimum(first_width, abs(high)))
        if not np.any(high - low > narrow):
            break
        middle = np.where(whole, np.ceil((low + high) / 2), (low + high) / 2)
        enough = cdf(middle) >= level
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return high
