"""A Gaussian process given data.

A solver kriges the residuals from the mean, with weights b and variance d. If the trend has
estimated coefficients, whose errors load as h on a new point and as H on the training sites, then

    mean = m(x) + bᵀ (y - m(X)),    variance = d + ‖h - Hᵀ b‖²

which is universal kriging (Rasmussen and Williams 2006, section 2.7).
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxgp.aliases import AnyArray, Numeric
from jaxgp.data.arrays import as_per_row, as_points, check_count
from jaxgp.gaussian import Gaussian
from jaxgp.gaussian.value import as_array
from jaxgp.inference.prediction import Prediction
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.stored import stored_jit
from jaxgp.means import Mean
from jaxgp.model import GP
from jaxgp.parameters import Rebuild, is_traced
from jaxgp.runtime.buckets import bucket, pad_rows
from jaxgp.solvers import Conditioned, Target

# Batches come in few sizes, since each size is compiled: the smallest, a quarter of the grain,
# and then multiples of the grain.
_SMALLEST_BATCH, _GRAIN = 64, 2**12
_LARGEST_BATCH = 2**16  # its weights on 300 neighbours take 160 MB
_ROWS_PER_POINT = 8  # each batch indexes the training rows anew, so large data get larger ones
_TREND_STREAM = 2**20  # folded into a key, so that the trend's draws are apart from the solver's


class Planned(NamedTuple):
    """New points with their neighbours, from `Posterior.plan`. It stands in for `X_new`."""

    X: Array
    preparation: object  # from `Conditioned.plan`


class Offset(NamedTuple):
    """A term that is known only as well as some coefficients are."""

    value: Numeric  # (k,)
    loadings: Numeric  # (k, p) on their independent, standard errors


class Coefficients(eqx.Module):
    """How the errors of p estimated coefficients, made independent, move the trend."""

    rebuild: Rebuild  # from the mean's own coefficients to a mean
    root: AnyArray  # (own, p) their loadings
    covariates: AnyArray  # (n, p) the covariates' loadings at the training sites

    def in_mean(self, X: Array, target: Target) -> Array:
        """The (k, p) loadings of the target's prior mean."""
        zero = jnp.zeros(len(self.root), X.dtype)
        design = jax.jacfwd(lambda own: target.prior_mean(self.rebuild(own), X))(zero)
        return matmul(design, jnp.asarray(self.root))

    def at_training_sites(self, X: Array) -> Array:
        """The (n, p) loadings of the whole trend."""
        return self.in_mean(X, Target()) + self.covariates


class Posterior(eqx.Module):
    """What `condition` returns. It is a pytree, and its methods are differentiable.

    New points have shape (k, d), or (k,) with one input. An `offset` is a known term that
    is added to the function there: one number, or one per point.
    """

    gp: GP
    conditioned: Conditioned  # on the residuals, then on the coefficients' loadings
    X: Array
    offset: Array  # at the training sites
    coefficients: Coefficients | None = None

    def predict(
        self,
        X_new: ArrayLike | Planned,
        *,
        component: int | Sequence[int] | None = None,
        derivative: int | None = None,
        offset: ArrayLike | Offset = 0.0,
        **known: ArrayLike,
    ) -> Prediction:
        """The mean and variance of the latent function at each new point.

        Args:
            X_new: The points.
            component: Predict only this term of a sum kernel, or these terms, without the mean.
            derivative: Predict the slope along this input.
            offset: As above.
            **known: For `.observed`, the `noise` variance, `exposure`, `trials` or `weights` of
                new observations: one number, or one per point. The default is the model's, unless
                that is given by row; for weights it is 1.
        """
        posterior, points = self._at(X_new)
        target = Target.checked(self.gp.kernel, points.shape[1], component, derivative)

        def marginals(batch: Array) -> tuple[Array, ...]:
            return self._with_trend(target, batch, *posterior.conditioned.marginals(batch, target))

        whole = is_traced(points) or isinstance(X_new, Planned)
        moments = marginals(points) if whole else in_batches(marginals, points, len(self.X))
        likelihood = self.gp.likelihood if target == Target() else None
        return Prediction.of(*self._with_offset(offset, *moments), likelihood, points, known)

    def at_sites(self) -> Prediction:
        """The latent function at the training sites, from the solver's own posterior there."""
        moments = self.conditioned.at_sites()
        offset = Offset(self.offset, self.coefficients.covariates if self.coefficients else 0.0)
        known = self.gp.likelihood.by_row()
        if moments is None:
            return self.predict(self.X, offset=offset, **known)
        moments = self._with_offset(offset, *self._with_trend(Target(), self.X, *moments))
        return Prediction.of(*moments, self.gp.likelihood, self.X, known)

    def plan(self, X_new: ArrayLike | Planned) -> Planned:
        """Find the new points' neighbours, once. Predictions there then need nothing of the host.

        The result serves any posterior from the same training plan. Another refuses it, or
        under a transformation may give NaN.
        """
        X_new = self._at(X_new)[1]
        return Planned(jnp.asarray(X_new), self.conditioned.plan(X_new) if len(X_new) else None)

    def combination(
        self, X_new: ArrayLike | Planned, weights: ArrayLike, *, offset: ArrayLike | Offset = 0.0
    ) -> Gaussian:
        """The distribution of weights @ f(X_new), such as an area average.

        `weights` has shape (k,) for one combination, or (r, k) for r with their covariance.
        """
        posterior, X_new = self._at(X_new)
        weights = as_array(weights, "weights", (len(X_new),), (None, len(X_new)))
        matrix = jnp.atleast_2d(weights).astype(X_new.dtype)
        if not len(X_new):
            return Gaussian(matrix.sum(axis=1), 0.0)
        kriged, covariance = posterior.conditioned.combinations(jnp.asarray(X_new), matrix)
        centre, loadings = self._trend_error(X_new, offset, kriged)
        loadings = matmul(matrix, loadings)
        return Gaussian.derived(matmul(matrix, centre), covariance + matmul(loadings, loadings.T))

    def sample(
        self,
        key: Array,
        X_new: ArrayLike | Planned,
        count: int = 1,
        *,
        offset: ArrayLike | Offset = 0.0,
    ) -> Array:
        """Joint draws of the latent function, of shape (count, k)."""
        if self.coefficients is not None and not isinstance(X_new, Planned):
            X_new = self.plan(X_new)  # one search serves both the draws and the kriged trend
        posterior, X_new = self._at(X_new)
        check_count("The number of draws", count, 0)
        if not len(X_new) * count:
            return jnp.zeros((count, len(X_new)), X_new.dtype)
        X_new, kriged = jnp.asarray(X_new), jnp.zeros((len(X_new), 1), X_new.dtype)
        if self.coefficients is not None:
            kriged = posterior.conditioned.marginals(X_new, Target())[0].at[:, 0].set(0)
        centre, loadings = self._trend_error(X_new, offset, kriged)
        errors = jax.random.normal(
            jax.random.fold_in(key, _TREND_STREAM), (count, loadings.shape[1]), X_new.dtype
        )
        return (
            centre[None]
            + matmul(errors, loadings.T)
            + posterior.conditioned.draws(key, X_new, count)
        )

    def joint(self, X_new: ArrayLike | Planned, *, offset: ArrayLike | Offset = 0.0) -> Gaussian:
        """The latent function at the new points, with their full (k, k) covariance."""
        X_new = jnp.asarray(self._at(X_new)[1])
        covariance = self.conditioned.as_functions()[1].matrix(X_new)
        kriged = self.conditioned.marginals(X_new, Target())[0]
        centre, loadings = self._trend_error(X_new, offset, kriged)
        return Gaussian.derived(centre, covariance + matmul(loadings, loadings.T))

    def as_gp(self) -> GP:
        """The posterior as a prior of its own, to be drawn from or given more data."""
        mean, kernel = self.conditioned.as_functions()
        likelihood = self.gp.likelihood.replace(row_weights=None).map_rows(jnp.mean)
        return GP(kernel, _Updated(self.gp.mean, mean), likelihood)

    def _at(self, X_new: ArrayLike | Planned) -> tuple["Posterior", Any]:
        """The posterior that is to answer for some new points, and their checked array."""
        posterior = self
        if isinstance(X_new, Planned):
            conditioned, X_new = self.conditioned.planned(X_new.preparation), X_new.X
            posterior = dataclasses.replace(self, conditioned=conditioned)
        X_new = as_points(X_new, "X_new", self.X.shape[1])
        self.gp.check_sites(X_new, "X_new")
        return posterior, X_new.astype(self.X.dtype)

    def _with_trend(
        self, target: Target, X: Array, kriged: Array, variance: Array
    ) -> tuple[Array, Array, Array]:
        return _with_trend(self.gp.mean, self.coefficients, target, X, kriged, variance)

    def _offset(self, offset: ArrayLike | Offset, rows: int) -> Offset:
        value, loadings = (
            (offset.value, offset.loadings) if isinstance(offset, Offset) else (offset, 0.0)
        )
        return Offset(as_per_row(value, rows, "offset").astype(self.X.dtype), loadings)

    def _with_offset(
        self, offset: ArrayLike | Offset, mean: Array, variance: Array, loadings: Array
    ) -> tuple[Array, Array]:
        known = self._offset(offset, len(mean))
        squares = (loadings + known.loadings) ** 2
        return jax.device_put((mean + known.value, variance + squares.sum(axis=1)))

    def _trend_error(
        self, X_new: Array, offset: ArrayLike | Offset, kriged: Array
    ) -> tuple[Array, Array]:
        """The (k,) means, and the (k, p) loadings of their errors on those of the coefficients."""
        mean, _, loadings = self._with_trend(Target(), X_new, kriged, kriged[:, 0])
        known = self._offset(offset, len(X_new))
        return mean + known.value, loadings + known.loadings


def in_batches(
    function: Callable[..., tuple[Array, ...]], X_new: AnyArray, training_rows: int
) -> list[Array]:
    """Apply a function of points in batches, which bound the memory and seldom recompile it."""
    batches = -(-len(X_new) // max(_LARGEST_BATCH, training_rows // _ROWS_PER_POINT)) or 1
    size = -(-len(X_new) // batches)
    size = bucket(size, _SMALLEST_BATCH if size <= _SMALLEST_BATCH else _GRAIN)
    padded = pad_rows(X_new, batches * size)
    results = list(map(function, np.split(padded, batches)))
    xp = jnp if is_traced(results) else np
    return [xp.concatenate(parts)[: len(X_new)] for parts in zip(*results, strict=True)]


@stored_jit
def _with_trend(
    mean: Mean,
    coefficients: Coefficients | None,
    target: Target,
    X: Array,
    kriged: Array,
    variance: Array,
) -> tuple[Array, Array, Array]:
    """Means, variances, and what kriging leaves of the mean's loadings on the coefficients."""
    loadings = (coefficients.in_mean(X, target) if coefficients else 0.0) - kriged[:, 1:]
    return kriged[:, 0] + target.prior_mean(mean, X), jnp.maximum(variance, 0.0), loadings


class _Updated(Mean):
    """The prior mean, plus what the data add to it."""

    prior: Mean
    update: Mean

    def __call__(self, x: Array) -> Array:
        return self.prior(x) + self.update(x)

    def known_fields(self) -> tuple[str, ...]:
        return "prior", "update"
