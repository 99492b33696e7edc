"""Gaussian variational inference, by natural gradients (Khan and Lin 2017).

With J(m, v) the mean of log p(y | f) under a row's marginal N(m, v), its pseudo-datum has

    τ = -2 ∂J/∂v        ν = ∂J/∂m + τ m        correction = J - E log N(t; f, 1 / τ)

The evidence is then a lower bound on log p(y), whatever the likelihood.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.inference.matching import Beliefs, Match, MatchingInference
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.normal import normal_log_density

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)  # exact for polynomials up to degree 63


def averages(likelihood: Likelihood, y: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
    """For one row: J, ∂J/∂m and τ."""
    deviation = jnp.sqrt(variance)
    nodes, weights = _NODES.astype(mean.dtype), (_WEIGHTS / _WEIGHTS.sum()).astype(mean.dtype)
    logs, slopes = (
        jax.vmap(method, (None, 0))(y, mean + deviation * nodes).reshape(-1).astype(mean.dtype)
        for method in (likelihood.log_density, likelihood.slope)
    )
    slope = jnp.sum(weights * slopes)
    return jnp.sum(weights * logs), slope, -jnp.sum(weights * nodes * (slopes - slope)) / deviation


class VariationalInference(MatchingInference):
    """The Gaussian of least Kullback-Leibler divergence to the posterior."""

    def match(self, likelihood: Likelihood, y: Array, beliefs: Beliefs) -> Match:
        value, slope, precision = averages(likelihood, y, beliefs.mean, beliefs.variance)
        return Match(beliefs.mean, slope, precision, value - self.stand_in(beliefs))

    def stand_in(self, beliefs: Beliefs) -> Array:
        """What the pseudo-datum gives in place of J."""
        noise = jax.lax.rsqrt(beliefs.precision)
        gap = (beliefs.shift - beliefs.precision * beliefs.mean) * noise
        return normal_log_density(noise, gap) - beliefs.precision * beliefs.variance / 2

    def __str__(self) -> str:
        return "variational inference"
