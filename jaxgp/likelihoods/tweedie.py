"""Amounts that are exactly zero or else continuous, such as rainfall or a catch.

With power p in (1, 2), mean μ and dispersion φ, y is the sum of N gamma amounts, where

    N ~ Poisson(λ),  λ = μ²⁻ᵖ / (φ (2 - p)),  shape α = (2 - p) / (p - 1),  scale φ (p - 1) μᵖ⁻¹

The density sums over N, about the term that matters most (Dunn and Smyth 2005).
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray
from jaxgp.likelihoods.base import LogLink, Support
from jaxgp.likelihoods.distributions import Distribution, least_reaching
from jaxgp.parameters import Parameter, between, namespace, positive

# Nearer to 1 the density is a comb, whose teeth fit any rounded data.
_POWERS = 1.01, 1.99
_TERMS, _TERMS_PER_DEVIATION = 40, 3.0  # at most, so that the sum reaches over six each side
_REACH = 6.0  # deviations of N, beyond which lies under 1e-8
_STARTING_EVENTS = 0.1, 5.0  # λ, for data that are nearly all zeros or have none


class Tweedie(LogLink):
    """y ≥ 0 with mean μ = exp(f) and variance dispersion · μ^power; both are learned.

    The power lies between 1 and 2, so y is a Poisson sum of gamma amounts, and may be exactly 0.

    Example:
        >>> from jaxgp import likelihoods
        >>> round(float(likelihoods.Tweedie(dispersion=1.0, power=1.5).log_density(0.0, 0.0)), 6)
        -2.0
    """

    dispersion: Parameter = positive(1.0)
    power: Parameter = between(*_POWERS, default=1.5)

    def unnormalised(self, y: Array, f: Array) -> Array:
        p = self.power
        scaled = y * jnp.exp((1 - p) * f) / (p - 1) + jnp.exp((2 - p) * f) / (2 - p)
        return -scaled / self.dispersion

    def log_density(self, y: Array, f: Array) -> Array:
        return self.unnormalised(y, f) + self._log_series(y)

    def distribution(self, f: NDArray) -> Distribution:
        p, dispersion = self.power, self.dispersion
        events = np.exp((2 - p) * f) / (dispersion * (2 - p))
        return _CompoundPoisson(
            events, (2 - p) / (p - 1), dispersion * (p - 1) * np.exp((p - 1) * f)
        )

    def averaged(self, count: Parameter) -> Self:
        return self.replace(dispersion=self.dispersion / count)

    def support(self) -> Support:
        return Support(0.0, includes_low=True)

    def check_response(self, y: AnyArray) -> None:
        self.require("data of at least 0", y, lambda y: y < 0)

    def at_edge(self, y: NDArray) -> bool:
        return not y.any()

    def for_response(self, y: NDArray, learned: Collection[str]) -> Self:
        """The dispersion is in the units of y, so it starts where it gives as many zeros."""
        if "dispersion" not in learned or not y.any():
            return self
        events = np.clip(-np.log(max(np.mean(y == 0), np.finfo(float).tiny)), *_STARTING_EVENTS)
        dispersion = y.mean() ** (2 - self.power) / (events * (2 - self.power))
        return self.replace(dispersion=dispersion * self.typical_weight())

    def rough_latent(self, y: AnyArray) -> AnyArray:
        xp = namespace(y)
        level = xp.where(y.any(), y.mean(), 1.0)
        return xp.log(y + level * xp.clip((y == 0).mean(), 0.01, 0.5))

    def _log_series(self, y: Array) -> Array:
        """The term of the log density that does not depend on the mean."""
        p, dispersion, amount = self.power, self.dispersion, jnp.where(y > 0, y, 1.0)
        shape = (2 - p) / (p - 1)
        peak = amount ** (2 - p) / (dispersion * (2 - p))
        # The terms are smooth in N, so where they are many, every so many stand for the rest.
        stride = jnp.ceil(jnp.sqrt(peak * (p - 1)) / _TERMS_PER_DEVIATION)
        first = jnp.maximum(jnp.round(peak) - _TERMS // 2 * stride, 1)
        events = first + stride * jnp.arange(_TERMS, dtype=peak.dtype)
        each = shape * jnp.log(amount / (dispersion * (p - 1))) - jnp.log(dispersion * (2 - p))
        terms = events * each - gammaln(events + 1) - gammaln(events * shape)
        return jnp.where(y > 0, jax.nn.logsumexp(terms) + jnp.log(stride / amount), 0.0)


@dataclasses.dataclass
class _CompoundPoisson(Distribution):
    """The sum of a Poisson number of gamma amounts."""

    events: NDArray
    shape: NDArray
    scale: NDArray

    def stats(self) -> tuple[NDArray, NDArray]:
        mean = self.events * self.shape * self.scale
        return mean, mean * (1 + self.shape) * self.scale

    def cdf(self, y: ArrayLike) -> NDArray:
        from scipy.special import gammainc

        units = np.maximum(y, 0) / self.scale
        terms = (np.exp(log) * gammainc(shape, units) for log, shape in self._terms(self.events))
        return np.where(np.less(y, 0), 0, np.minimum(np.exp(-self.events) + sum(terms), 1))

    def ppf(self, level: ArrayLike) -> NDArray:
        mean, variance = self.stats()
        cantelli = mean + np.sqrt(variance * level / np.subtract(1, level))
        return least_reaching(self.cdf, level, (0 * cantelli, cantelli))

    def log_density(self, y: ArrayLike) -> NDArray:
        from scipy import special, stats

        amount = np.where(np.equal(y, 0), 1, y)
        peak = (self.events * (amount / self.scale / self.shape) ** self.shape) ** (
            1 / (1 + self.shape)
        )
        terms = [
            log + stats.gamma.logpdf(amount, shape, scale=self.scale)
            for log, shape in self._terms(peak)
        ]
        return np.where(np.equal(y, 0), -self.events, special.logsumexp(terms, axis=0))

    def levels(self, y: ArrayLike) -> NDArray:
        top = self.cdf(y)
        return np.stack([np.where(np.equal(y, 0), 0, top), top])

    def rvs(self, random_state: np.random.Generator | int | None = None) -> NDArray:
        rng = np.random.default_rng(random_state)
        return rng.gamma(rng.poisson(self.events) * self.shape, self.scale)

    def _terms(self, peak: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
        """For counts N ≥ 1 about a peak: the log probability that each stands for, and N α."""
        from scipy.special import gammaln

        stride = np.maximum(np.floor(np.sqrt(peak / (1 + self.shape)) * (peak > _REACH**2)), 1)
        first = np.maximum(np.floor(peak - _REACH * np.sqrt(peak)), 1)
        steps = (peak + _REACH * (np.sqrt(peak) + 1) - first) / stride
        for step in range(1 + int(np.max(steps, initial=0))):
            count = first + step * stride
            log = count * np.log(self.events) - self.events - gammaln(count + 1)
            yield log + np.log(stride), count * self.shape
