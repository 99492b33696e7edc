"""Skewed, bounded and heavy-tailed measurements."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc, gammaincc, gammaln
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, FrozenDistribution, SameArray
from jaxgp.likelihoods.base import Likelihood, LogLink, Support
from jaxgp.parameters import Parameter, between, namespace, positive

# Noise-free data or light tails would send these to infinity, where their log gammas lose digits.
_LARGEST_CONCENTRATION, _LARGEST_DF = 1e8, 1000.0
# Var(log y) is about 1 / concentration. A fit starts noisier than that, and well inside the limit.
_STARTING_SHARE, _LARGEST_START = 0.3, 1e6
_SHRINKAGE = 0.05  # of each share towards their mean, for a start
_WINSORISED = 0.02, 0.98  # quantiles, so that outliers do not set the scale of a start


class _Amounts(LogLink):
    def check_response(self, y: AnyArray) -> None:
        self.require("positive data", y, lambda y: y <= 0)

    def rough_latent(self, y: AnyArray) -> AnyArray:
        return namespace(y).log(y)


class Gamma(_Amounts):
    """Positive y with mean μ = exp(f) and variance μ² / concentration, which is learned.

    Example:
        >>> from jaxgp import likelihoods
        >>> round(float(likelihoods.Gamma(concentration=1.0).log_density(2.0, 0.0)), 6)
        -2.0
    """

    concentration: Parameter = between(0.0, _LARGEST_CONCENTRATION, default=2.0)

    def log_density(self, y: Array, f: Array) -> Array:
        a, log_ratio = self.concentration, jnp.log(y) - f
        return a * (jnp.log(a) + log_ratio - jnp.exp(log_ratio)) - jnp.log(y) - gammaln(a)

    def log_cdf(self, y: Array, f: Array) -> Array:
        return jnp.log(gammainc(self.concentration, self.concentration * y * jnp.exp(-f)))

    def log_survival(self, y: Array, f: Array) -> Array:
        return jnp.log(gammaincc(self.concentration, self.concentration * y * jnp.exp(-f)))

    def distribution(self, f: NDArray) -> FrozenDistribution:
        from scipy import stats

        return stats.gamma(self.concentration, scale=np.exp(f) / self.concentration)

    def averaged(self, count: Parameter) -> Self:
        return self.replace(concentration=self.concentration * count)

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(concentration=_starting_concentration(variance))


class Weibull(_Amounts):
    """Positive y, such as a time to failure, with mean exp(f) and a learned `shape` k.

    P(Y > y) = exp(-(y / λ)ᵏ), where λ = exp(f) / Γ(1 + 1 / k). Hazards are proportional, with
    the ratio exp(-k Δf).

    Example:
        >>> from jaxgp import likelihoods
        >>> round(float(likelihoods.Weibull(shape=1.0).log_survival(2.0, 0.0)), 6)
        -2.0
    """

    shape: Parameter = between(0.0, math.sqrt(_LARGEST_CONCENTRATION), default=1.5)

    def log_density(self, y: Array, f: Array) -> Array:
        log_hazard = self._log_cumulative_hazard(y, f)
        return jnp.log(self.shape / y) + log_hazard - jnp.exp(log_hazard)

    def log_cdf(self, y: Array, f: Array) -> Array:
        return jnp.log(-jnp.expm1(self.log_survival(y, f)))

    def log_survival(self, y: Array, f: Array) -> Array:
        return -jnp.exp(self._log_cumulative_hazard(y, f))

    def distribution(self, f: NDArray) -> FrozenDistribution:
        from scipy import special, stats

        return stats.weibull_min(self.shape, scale=np.exp(f - special.gammaln(1 + 1 / self.shape)))

    def averaged(self, count: Parameter) -> Self:
        return self.replace(shape=self.shape * count**0.5)

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(shape=np.sqrt(_starting_concentration(variance)))

    def _log_cumulative_hazard(self, y: Array, f: Array) -> Array:
        return self.shape * (jnp.log(y) - f + gammaln(1 + 1 / self.shape))


def _starting_concentration(variance: NDArray | float) -> NDArray:
    return np.array(min(_STARTING_SHARE / np.mean(variance), _LARGEST_START))


class Beta(Likelihood):
    """Shares strictly between 0 and 1, with mean μ = 1 / (1 + exp(-f)).

    y ~ Beta(μ φ, (1 - μ) φ), whose variance is μ (1 - μ) / (1 + φ). The `concentration` φ is
    learned. For data with zeros, use `Hurdle(Beta())`.

    Example:
        >>> from jaxgp import likelihoods
        >>> round(float(likelihoods.Beta(concentration=4.0).log_density(0.5, 0.0)), 4)
        0.4055
    """

    concentration: Parameter = between(0.0, _LARGEST_CONCENTRATION, default=10.0)

    def log_density(self, y: Array, f: Array) -> Array:
        a, b = self._shapes(f)
        log_beta = gammaln(a) + gammaln(b) - gammaln(self.concentration)
        return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - log_beta

    def information(self, y: Array, f: Array) -> Array:
        return self.positive_concavity(y, f)

    def inverse(self, f: SameArray) -> SameArray:
        xp = namespace(f)
        return xp.exp(-xp.logaddexp(0, -f))

    def distribution(self, f: NDArray) -> FrozenDistribution:
        from scipy import stats

        return stats.beta(*self._shapes(f))

    def averaged(self, count: Parameter) -> Self:
        return self.replace(concentration=self.concentration * count)

    def support(self) -> Support:
        return Support(0.0, 1.0)

    def check_response(self, y: AnyArray) -> None:
        self.require("shares strictly between 0 and 1", y, lambda y: (y <= 0) | (y >= 1))

    def rough_latent(self, y: AnyArray) -> AnyArray:
        # With little concentration, logits reach far beyond those of the mean.
        y = (y + _SHRINKAGE * y.mean()) / (1 + _SHRINKAGE)
        return namespace(y).log(y / (1 - y))

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(concentration=4 * _starting_concentration(variance))

    def _shapes(self, f: SameArray) -> tuple[SameArray, SameArray]:
        return self.concentration * self.inverse(f), self.concentration * self.inverse(-f)


class StudentT(Likelihood):
    """y = f + scale · t, where t has `df` degrees of freedom; both are learned.

    Outliers have little pull. The log density is not concave, so the Laplace approximation
    uses the Fisher information (df + 1) / ((df + 3) scale²) in place of its curvature.

    Example:
        >>> from jaxgp import likelihoods
        >>> round(float(likelihoods.StudentT(scale=1.0, df=1.0).log_density(0.0, 0.0)), 4)
        -1.1447
    """

    scale: Parameter = positive(0.3)
    df: Parameter = between(0.0, _LARGEST_DF, default=4.0)

    def log_density(self, y: Array, f: Array) -> Array:
        half, width = (self.df + 1) / 2, self.df * self.scale**2
        peak = gammaln(half) - gammaln(self.df / 2) - jnp.log(math.pi * width) / 2
        return peak - half * jnp.log1p((y - f) ** 2 / width)

    def information(self, y: Array, f: Array) -> Array:
        return (self.df + 1) / ((self.df + 3) * self.scale**2)

    def distribution(self, f: NDArray) -> FrozenDistribution:
        from scipy import stats

        return stats.t(self.df, f, self.scale)

    def averaged(self, count: Parameter) -> Self:
        return self.replace(scale=self.scale / count**0.5)

    def rough_latent(self, y: AnyArray) -> AnyArray:
        xp = namespace(y)
        return xp.clip(y, *(xp.quantile(y, level) for level in _WINSORISED))

    def at_scale(self, variance: NDArray | float) -> Self:
        return self.replace(scale=np.array(math.sqrt(np.mean(variance))))
