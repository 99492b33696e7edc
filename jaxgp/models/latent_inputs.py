"""The bound of the GP-LVM, for a squared exponential kernel (Titsias and Lawrence 2010).

A row's input is N(μ, diag s). Under it, the covariances with the inducing points Z have the moments

    ψ₁ = E k(Z, x) = σ² Π (1 + s / ℓ²)^(-1/2) exp(-(μ - z)² / 2(ℓ² + s))
    ψ₂ = E k(Z, x) k(x, Z) = σ⁴ Π (1 + 2s / ℓ²)^(-1/2) exp(-(z - z')² / 4ℓ² - (μ - z̄)² / (ℓ² + 2s))

with products over the dimensions, and z̄ the midpoint. They replace a and a aᵀ in the bound of
`solvers.inducing`, summed for each output over the rows where it is observed.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.kernels import SquaredExponential
from jaxgp.linalg.lapack import cholesky, inverse_factor, solve_lower
from jaxgp.linalg.normal import LOG_TWO_PI
from jaxgp.linalg.semidefinite import matmul

_JITTER = 1e-6  # of the variance; inducing points may meet, and ψ₂ squares their conditioning


class Inputs(NamedTuple):
    """Beliefs about n rows' places."""

    mean: Any  # (n, q)
    log_variance: Any  # (n, q), or None for point estimates

    @property
    def variance(self) -> Array:
        """Of shape (n, q)."""
        return 0 * self.mean if self.log_variance is None else jnp.exp(self.log_variance)

    def divergence(self) -> Array:
        """From the standard normal prior, which point estimates do without."""
        if self.log_variance is None:
            return jnp.zeros(())
        return jnp.sum(self.mean**2 + self.variance - self.log_variance - 1) / 2


class Mapping(NamedTuple):
    """From inputs to outputs."""

    kernel: SquaredExponential
    log_noise: Any
    points: Any  # (m, q)

    def moments(self, inputs: Inputs) -> tuple[Array, Array]:
        """The (n, m) ψ₁ and the (n, m²) ψ₂."""
        length, variance = self.kernel.lengthscale[None], self.kernel.variance
        mean, spread, Z = inputs.mean / length, inputs.variance / length**2, self.points / length

        def bumps(centres: Array, rate: int) -> Array:
            rates = rate / (1 + rate * spread)
            own = jnp.sum(rates * mean**2 + jnp.log1p(rate * spread), axis=1, keepdims=True)
            cross = matmul(rates, centres.T**2) - 2 * matmul(rates * mean, centres.T)
            return -(own + cross) / 2

        midpoints = (Z[:, None] + Z[None]).reshape(-1, Z.shape[1]) / 2
        apart = jnp.sum((Z[:, None] - Z[None]) ** 2, axis=2).reshape(1, -1) / 4
        return variance * jnp.exp(bumps(Z, 1)), variance**2 * jnp.exp(bumps(midpoints, 2) - apart)

    def whitener(self) -> Array:
        """L⁻¹."""
        identity = jnp.eye(len(self.points), dtype=self.points.dtype)
        matrix = self.kernel.matrix(self.points) + _JITTER * self.kernel.variance * identity
        return inverse_factor(matrix)


class Outputs(NamedTuple):
    """The data. Outputs that are observed in the same rows share a factorisation."""

    values: Array  # (n, p), zero where missing
    patterns: Array  # (g, n) of observed rows
    pattern: Array  # (p,) each output's


class Learned(NamedTuple):
    """Each output's function has mean ψ₁ · weights, and variance σ² - ψ₂ · explained."""

    bound: Array
    weights: Array  # (p, m)
    explained: Array  # (g, m²)


def learned(mapping: Mapping, inputs: Inputs, outputs: Outputs) -> Learned:
    """The best belief about the inducing values, and the bound on log p(Y) that it gives."""
    (first, second), whitener = mapping.moments(inputs), mapping.whitener()
    precision, identity = jnp.exp(-mapping.log_noise), jnp.eye(len(whitener), dtype=whitener.dtype)

    def of_pattern(sums: Array) -> tuple[Array, Array]:
        A = precision * matmul(matmul(whitener, sums.reshape(identity.shape)), whitener.T)
        factor = cholesky(identity + A)
        return jnp.trace(A) / 2 - jnp.sum(jnp.log(jnp.diag(factor))), solve_lower(factor, whitener)

    terms, roots = jax.vmap(of_pattern)(matmul(outputs.patterns, second))
    terms -= (
        outputs.patterns.sum(axis=1)
        * (LOG_TWO_PI + mapping.log_noise + precision * mapping.kernel.variance)
        / 2
    )
    white = jax.vmap(matmul)(roots[outputs.pattern], precision * matmul(outputs.values.T, first))
    fit = (jnp.sum(white**2) - precision * jnp.sum(outputs.values**2)) / 2
    explained = matmul(whitener.T, whitener)[None] - jax.vmap(matmul)(roots.mT, roots)
    return Learned(
        fit + terms[outputs.pattern].sum() - inputs.divergence(),
        jax.vmap(matmul)(white, roots[outputs.pattern]),
        explained.reshape(len(roots), -1),
    )


def predicted(
    mapping: Mapping, belief: Learned, pattern: Array, inputs: Inputs
) -> tuple[Array, Array]:
    """The (k, p) means and variances of the outputs' functions."""
    first, second = mapping.moments(inputs)
    mean = matmul(first, belief.weights.T)
    forms = jax.vmap(jnp.kron)(belief.weights, belief.weights) - belief.explained[pattern]
    return mean, jnp.maximum(mapping.kernel.variance + matmul(second, forms.T) - mean**2, 0.0)
