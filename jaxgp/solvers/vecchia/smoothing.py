"""Integrating out latent values that follow a sparse graph (Katzfuss and Guinness 2021).

The model is fᵢ = bᵢ · f[parents] + shiftᵢ + N(0, dᵢ), observed as y = f + N(0, noise). With B the
unit triangular matrix of the -bᵢ, D = diag(d) and N = diag(noise), the posterior mean f̂ solves a
least-squares problem, whose residuals r = t - A f̂ give the evidence:

    A = [D^(-1/2) B; N^(-1/2)]        t = [D^(-1/2) shift; N^(-1/2) y]
    -2 log p(y) = rᵀr + log |W| + log |D| + log |N| + n log 2π

Here W = AᵀA is the posterior precision. `linalg.elimination` gives a sparse triangular C⁻¹ with
C Cᵀ = W⁻¹, so the design matrix Q = A C has orthonormal columns, and f̂ = C Qᵀ t. Where that
factorisation is incomplete, QᵀQ is only near the identity, and conjugate gradients do the rest.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.elimination import Pattern, Update, eliminate, selected_inverse
from jaxgp.linalg.iterative import conjugate_gradients
from jaxgp.linalg.normal import LOG_TWO_PI
from jaxgp.linalg.triangular import solve, spread, weighted_sum

# Relative to the error of a guess. Newton's iteration, which supplies one, corrects what is left.
_REFINING_TOLERANCE = 1e-3
# Conjugate gradients stop at eps to this power, which leaves rounding errors in the sum of squares.
_TOLERANCE_POWER = 0.55


class Field(NamedTuple):
    """The model's numbers."""

    weights: Array  # (n, w) b, zero where there is no parent
    variances: Array  # (n,) d
    noise: Array  # (n,), infinite where nothing is observed


class Solution(NamedTuple):
    """Of the least-squares problem, for each of c right sides."""

    mean: Array  # (n, c) f̂
    residuals: Array  # (2n, c) t - A f̂


class Scores(NamedTuple):
    """The (n, c) derivatives of log p(y)."""

    shift: Array  # (B f̂ - shift) / d
    y: Array  # (f̂ - y) / noise


class Smoothed(NamedTuple):
    """A field given that there are data: its covariance as a graph on the same pattern."""

    pattern: Pattern
    prior: Field
    update: Update

    @classmethod
    def of(cls, pattern: Pattern, field: Field, update: Update | None = None) -> "Smoothed":
        """Factorise the posterior precision, unless that has been done."""
        update = update or eliminate(pattern, field.weights, field.variances, 1 / field.noise)
        return cls(pattern, field, update)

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
        probes = self.update.correction
        variances, _ = selected_inverse(self.pattern, self.weights, self.variances, probes)
        return jnp.maximum(variances, self.variances)  # an incomplete factor can fall short of this

    def colour(self, whitened: Array) -> Array:
        """C whitened: from (n, c) standard normal values to deviations from the posterior mean."""
        return solve(self.pattern.graph, self.weights, jnp.sqrt(self.variances)[:, None] * whitened)

    def _design(self, whitened: Array, field: Array | None = None) -> Array:
        """Q whitened, of shape (2n, c). `field` is C whitened, if that is known already."""
        field = self.colour(whitened) if field is None else field
        deviation = jnp.sqrt(self.prior.variances)[:, None]
        drift = weighted_sum(self.pattern.graph.parents, self.update.correction, field)
        own = whitened * jax.lax.rsqrt(self.update.shrinkage)[:, None] - deviation * drift
        return jnp.concatenate([own, field * jax.lax.rsqrt(self.prior.noise)[:, None]])

    def _design_transposed(self, rows: Array) -> Array:
        """Qᵀ rows, for (2n, c) rows: those of the prior, then those of the data."""
        own, data = jnp.split(rows, 2)
        on_field = data * jax.lax.rsqrt(self.prior.noise)[:, None] - spread(
            self.pattern.graph.parents,
            self.update.correction,
            own * jnp.sqrt(self.prior.variances)[:, None],
        )
        return own * jax.lax.rsqrt(self.update.shrinkage)[:, None] + self._colour_transposed(
            on_field
        )

    def deviations(self, key: Array, count: int) -> Array:
        """(n, count) exact draws of the field less its posterior mean."""
        rows, dtype = len(self.prior.noise), self.prior.noise.dtype
        if self.pattern.closed:
            return self.colour(jax.random.normal(key, (rows, count), dtype))
        return self.least_squares(jax.random.normal(key, (2 * rows, count), dtype)).mean

    def loadings(self, weights: Array) -> Array:
        """R such that RᵀR is the exact posterior covariance of weightsᵀ f, for (n, c) weights."""
        whitened = self._colour_transposed(weights)
        return whitened if self.pattern.closed else self._design(self._solved(whitened))

    def _colour_transposed(self, weights: Array) -> Array:
        """Cᵀ weights."""
        return jnp.sqrt(self.variances)[:, None] * solve(
            self.pattern.graph, self.weights, weights, transposed=True
        )

    def least_squares(self, right: Array, guess: Array | None = None) -> Solution:
        """The f that minimises ‖right - A f‖, for each column of the (2n, c) right side.

        Given a guess, an incomplete factor only shrinks its error some thousandfold.
        """
        if self.pattern.closed:
            whitened = self._design_transposed(right)
        elif guess is None:
            whitened = self._solved(self._design_transposed(right))
        else:
            whitened = guess - weighted_sum(self.pattern.graph.parents, self.weights, guess)
            whitened *= jax.lax.rsqrt(self.variances)[:, None]
            gradient = self._design_transposed(right - self._design(whitened, guess))
            whitened += self._solved(gradient, _REFINING_TOLERANCE)
        field = self.colour(whitened)
        return Solution(field, right - self._design(whitened, field))

    def right_side(self, shift: Array, y: Array) -> Array:
        """The (2n, c) right side t, for (n, c) shifts and data."""
        variances = jnp.concatenate([self.prior.variances, self.prior.noise])
        return jnp.concatenate([shift, y]) * jax.lax.rsqrt(variances)[:, None]

    def _solved(self, right: Array, tolerance: float = 0.0) -> Array:
        """(QᵀQ)⁻¹ right."""
        tolerance = max(tolerance, float(jnp.finfo(right.dtype).eps) ** _TOLERANCE_POWER)
        return conjugate_gradients(
            lambda x: self._design_transposed(self._design(x)), right, tolerance
        )

    def scores(self, residuals: Array) -> Scores:
        """The derivatives of log p(y), from the residuals of `least_squares`."""
        shift = -jnp.split(residuals, 2)[0] * jax.lax.rsqrt(self.prior.variances)[:, None]
        # The second follows from the first with no cancellation.
        return Scores(shift, spread(self.pattern.graph.parents, self.prior.weights, shift) - shift)

    def log_density(self, residuals: Array) -> Array:
        """Log p(y), from one column of the residuals of `least_squares`."""
        seen = jnp.isfinite(self.prior.noise)
        constants = jnp.where(
            seen, jnp.log(jnp.where(seen, self.prior.noise, 1.0)) + LOG_TWO_PI, 0.0
        )
        return -0.5 * (jnp.sum(residuals**2) + jnp.sum(jnp.log(self.update.shrinkage) + constants))


@jax.custom_jvp
def log_density(
    pattern: Pattern, field: Field, shift: Array, y: Array, update: Update | None
) -> Array:
    """Log p(y), for a shift and data of shape (n, 1), and the field's update if it is at hand."""
    smoothed = Smoothed.of(pattern, field, update)
    return smoothed.log_density(smoothed.least_squares(smoothed.right_side(shift, y)).residuals)


@log_density.defjvp
def _derivative_from_moments(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The gradient is the posterior expectation of the complete-data gradient.
    (pattern, field, shift, y, known), (_, change, shift_dot, y_dot, _) = primals, tangents
    smoothed, parents = Smoothed.of(pattern, field, known), pattern.graph.parents
    mean, residuals = smoothed.least_squares(smoothed.right_side(shift, y))
    update = smoothed.update
    marginal, spreads = selected_inverse(
        pattern, smoothed.weights, smoothed.variances, update.correction
    )

    scores = smoothed.scores(residuals)
    certainty = update.precision / update.shrinkage - jnp.sum(update.correction * spreads, axis=1)
    slopes = Field(
        jnp.where(parents >= 0, scores.shift * mean[:, 0][parents] - spreads, 0.0),
        (scores.shift[:, 0] ** 2 - certainty) / 2,
        (scores.y[:, 0] ** 2 - (1 - marginal / field.noise) / field.noise) / 2,
    )
    pairs = zip((*slopes, scores.shift, scores.y), (*change, shift_dot, y_dot), strict=True)
    return smoothed.log_density(residuals), functools.reduce(
        jnp.add, (jnp.sum(a * b) for a, b in pairs)
    )


@jax.custom_jvp
def posterior_mean(
    pattern: Pattern,
    field: Field,
    shift: Array,
    y: Array,
    guess: Array | None,
    update: Update | None,
) -> Array:
    """The (n, c) mean of the field given the data, from a guess as in `Smoothed.least_squares`."""
    smoothed = Smoothed.of(pattern, field, update)
    return smoothed.least_squares(smoothed.right_side(shift, y), guess).mean


@posterior_mean.defjvp
def _derivative_by_smoothing(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Any change to the field moves the mean as some change to the shift and the data would.
    (pattern, field, shift, y, guess, known), (_, change, shift_dot, y_dot, *_) = primals, tangents
    smoothed, parents = Smoothed.of(pattern, field, known), pattern.graph.parents
    mean, residuals = smoothed.least_squares(smoothed.right_side(shift, y), guess)
    scores = smoothed.scores(residuals)
    shift_dot += (
        weighted_sum(parents, change.weights, mean) + change.variances[:, None] * scores.shift
    )
    y_dot += field.noise[:, None] * spread(parents, change.weights, scores.shift)
    y_dot += change.noise[:, None] * scores.y
    return mean, smoothed.least_squares(smoothed.right_side(shift_dot, y_dot)).mean


def solution(pattern: Pattern, field: Field, shift: Array, y: Array) -> Solution:
    """The posterior means for (n, c) data, and their residuals, with quick derivatives."""
    mean = posterior_mean(pattern, field, shift, y, None, None)
    expected = shift + weighted_sum(pattern.graph.parents, field.weights, mean)
    scales = jax.lax.rsqrt(jnp.concatenate([field.variances, field.noise]))[:, None]
    return Solution(mean, jnp.concatenate([expected - mean, y - mean]) * scales)
