"""Integrating out latent values that follow a sparse graph.

The model is fᵢ = bᵢ · f[parents] + shiftᵢ + N(0, dᵢ), observed as y = f + N(0, noise).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.elimination import Pattern, Update, eliminate, selected_inverse
from jaxgp.linalg.sets import LOG_TWO_PI
from jaxgp.linalg.triangular import solve, spread, weighted_sum

_MOST_ITERATIONS = 300


class Field(NamedTuple):
    """The model's numbers."""

    weights: Array  # (n, w) b, zero where there is no parent
    variances: Array  # (n,) d
    noise: Array  # (n,), infinite where nothing is observed


class Smoothed(NamedTuple):
    """A field given that there are data: its covariance as a graph on the same pattern."""

    pattern: Pattern
    prior: Field
    update: Update

    @classmethod
    def of(cls, pattern: Pattern, field: Field) -> "Smoothed":
        """Factorise the posterior precision."""
        return cls(
            pattern, field, eliminate(pattern, field.weights, field.variances, 1 / field.noise)
        )

    @property
    def weights(self) -> Array:
        """Each node's weights on its parents, given the data."""
        return self.prior.weights - self.prior.variances[:, None] * self.update.correction

    @property
    def variances(self) -> Array:
        """Each node's variance given its parents and the data."""
        return self.prior.variances / self.update.shrinkage

    def marginal_variances(self) -> Array:
        """The (n,) posterior variances."""
        return selected_inverse(self.pattern, self.weights, self.variances, self.update.correction)[
            0
        ]

    def colour(self, whitened: Array) -> Array:
        """From (n, c) standard normal values to deviations from the posterior mean."""
        return solve(self.pattern.graph, self.weights, jnp.sqrt(self.variances)[:, None] * whitened)

    def misfits(self, whitened: Array) -> Array:
        """The (2n, c) standardised residuals of `colour(whitened)`: prior, then data.

        Where the factorisation is exact, this map is orthogonal.
        """
        field, deviation = self.colour(whitened), jnp.sqrt(self.prior.variances)[:, None]
        drift = weighted_sum(self.pattern.graph.parents, self.update.correction, field)
        own = whitened * jax.lax.rsqrt(self.update.shrinkage)[:, None] - deviation * drift
        return jnp.concatenate([own, field * jax.lax.rsqrt(self.prior.noise)[:, None]])

    def pulled_back(self, misfits: Array) -> Array:
        """The transpose of `misfits`."""
        own, data = jnp.split(misfits, 2)
        on_field = data * jax.lax.rsqrt(self.prior.noise)[:, None] - spread(
            self.pattern.graph.parents,
            self.update.correction,
            own * jnp.sqrt(self.prior.variances)[:, None],
        )
        return own * jax.lax.rsqrt(self.update.shrinkage)[:, None] + self._uncolour(on_field)

    def deviations(self, key: Array, count: int) -> Array:
        """(n, count) exact draws of the field less its posterior mean."""
        rows, dtype = len(self.prior.noise), self.prior.noise.dtype
        if self.pattern.closed:
            return self.colour(jax.random.normal(key, (rows, count), dtype))
        return self.best(jax.random.normal(key, (2 * rows, count), dtype))[0]

    def loadings(self, weights: Array) -> Array:
        """R such that RᵀR is the exact posterior covariance of weightsᵀ f, for (n, c) weights."""
        whitened = self._uncolour(weights)
        return (
            whitened if self.pattern.closed else self.misfits(self._refinement(whitened, whitened))
        )

    def _uncolour(self, weights: Array) -> Array:
        """The transpose of `colour`."""
        return jnp.sqrt(self.variances)[:, None] * solve(
            self.pattern.graph, self.weights, weights, transposed=True
        )

    def best(self, wanted: Array) -> tuple[Array, Array]:
        """The (n, c) field whose misfits are nearest to `wanted`, and what is left of those."""
        whitened = self.pulled_back(wanted)
        if not self.pattern.closed:
            whitened += self._refinement(
                self.pulled_back(wanted - self.misfits(whitened)), whitened
            )
        return self.colour(whitened), wanted - self.misfits(whitened)

    def wanted(self, shift: Array, y: Array) -> Array:
        """The misfits of a field that meets both the (n, c) shifts and the data."""
        return jnp.concatenate([shift, y]) * jax.lax.rsqrt(jnp.concatenate(self.prior[1:]))[:, None]

    def _refinement(self, gradient: Array, guess: Array) -> Array:
        """Conjugate gradients, which the incomplete factor preconditions. Failure gives NaN."""
        tolerance = (
            float(jnp.finfo(gradient.dtype).eps) ** 0.38
        )  # about 1e-6, of a small correction
        sizes = jax.lax.stop_gradient(
            jnp.linalg.norm(gradient, axis=0) + tolerance * jnp.linalg.norm(guess, axis=0)
        )
        sizes = jnp.where(sizes > 0, sizes, 1.0)[None]

        def normal(x: Array) -> Array:
            return self.pulled_back(self.misfits(x))

        def iterate(operator: Any, right: Array) -> Array:
            x, _ = jax.scipy.sparse.linalg.cg(
                operator, right, tol=tolerance, maxiter=_MOST_ITERATIONS
            )
            solved = jnp.linalg.norm(operator(x) - right) <= tolerance**0.5 * jnp.linalg.norm(right)
            return jnp.where(solved, x, jnp.nan)

        return sizes * jax.lax.custom_linear_solve(
            normal, gradient / sizes, iterate, symmetric=True
        )

    def log_density(self, leftover: Array) -> Array:
        """Log p(y), from what `best` leaves of one column."""
        seen = jnp.isfinite(self.prior.noise)
        constants = jnp.where(
            seen, jnp.log(jnp.where(seen, self.prior.noise, 1.0)) + LOG_TWO_PI, 0.0
        )
        return -0.5 * (jnp.sum(leftover**2) + jnp.sum(jnp.log(self.update.shrinkage) + constants))


@jax.custom_jvp
def log_density(pattern: Pattern, field: Field, shift: Array, y: Array) -> Array:
    """Log p(y), for a shift and data of shape (n, 1)."""
    smoothed = Smoothed.of(pattern, field)
    return smoothed.log_density(smoothed.best(smoothed.wanted(shift, y))[1])


@log_density.defjvp
def _derivative_from_moments(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The gradient is the posterior expectation of the complete-data gradient.
    pattern, field, shift, y = primals
    smoothed, parents = Smoothed.of(pattern, field), pattern.graph.parents
    mean, leftover = smoothed.best(smoothed.wanted(shift, y))
    update = smoothed.update
    marginal, spreads = selected_inverse(
        pattern, smoothed.weights, smoothed.variances, update.correction
    )

    pull = -leftover[: len(y)] * jax.lax.rsqrt(field.variances)[:, None]
    push = pull - spread(parents, field.weights, pull)  # (y - mean) / noise, without cancellation
    certainty = update.precision / update.shrinkage - jnp.sum(update.correction * spreads, axis=1)
    slopes = Field(
        jnp.where(parents >= 0, pull * mean[:, 0][parents] - spreads, 0.0),
        (pull[:, 0] ** 2 - certainty) / 2,
        (push[:, 0] ** 2 - (1 - marginal / field.noise) / field.noise) / 2,
    )
    pairs = zip((*slopes, pull, -push), (*tangents[1], *tangents[2:]), strict=True)
    return smoothed.log_density(leftover), functools.reduce(
        jnp.add, (jnp.sum(a * b) for a, b in pairs)
    )
