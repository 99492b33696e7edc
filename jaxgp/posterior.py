"""A Gaussian process given data."""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import likelihoods
from jaxgp.gaussian import Gaussian
from jaxgp.gaussian.value import as_array
from jaxgp.inputs import as_per_row, as_points
from jaxgp.linalg.semidefinite import matmul
from jaxgp.means import Mean
from jaxgp.model import GP
from jaxgp.parameters import is_traced
from jaxgp.prediction import Prediction
from jaxgp.solvers import Conditioned, Target

_SMALLEST_BATCH = 64
_COARSEST_PADDING = 2**12  # smaller batches are padded to a power of two
_LARGEST_BATCH = 2**18


class Posterior(eqx.Module):
    """What `condition` returns. It is a pytree, and its methods are differentiable.

    New points have shape (k, d), or (k,) with one input. An `offset` is a known term that
    is added to the function there: one number, or one per point.
    """

    gp: GP
    conditioned: Conditioned
    X: Array
    offset: Array  # at the training sites

    def predict(
        self,
        X_new: Any,
        *,
        component: Any = None,
        derivative: int | None = None,
        noise: Any = None,
        offset: Any = 0.0,
    ) -> Prediction:
        """The mean and variance of the latent function at each new point.

        Args:
            X_new: The points.
            component: Predict only this term of a sum kernel, or these terms, without the mean.
            derivative: Predict the slope along this input.
            noise: The noise variance of new observations, one number or one per point,
                for `.observed`. The default is the model's, unless that is per row.
            offset: As above.
        """
        X_new = self._points(X_new)
        target = Target.checked(self.gp.kernel, X_new.shape[1], component, derivative)
        likelihood, whole = self.gp.likelihood, target == Target()
        if noise is not None:
            noise = likelihoods.Gaussian(noise).noise(len(X_new)).astype(self.X.dtype)
        elif whole and not likelihood.per_row:
            noise = likelihood.variance
        offset, (mean, variance) = self._offset(offset, X_new), self._marginals(X_new, target)
        mean, variance = jax.device_put((offset + mean, variance))
        return Prediction(mean, variance, noise, self._transform() if whole else None)

    def at_sites(self) -> Prediction:
        """The latent function at the training sites, from the solver's own posterior there."""
        moments, noise = self.conditioned.at_sites(), self.gp.likelihood.noise(len(self.X))
        if moments is None:
            return self.predict(self.X, noise=noise, offset=self.offset)
        mean, variance = _add_mean(self.gp.mean, Target(), self.X, *moments)
        return Prediction(mean + self.offset, variance, noise, self._transform())

    def combination(self, X_new: Any, weights: Any, *, offset: Any = 0.0) -> Gaussian:
        """The distribution of weights @ f(X_new), such as an area average.

        `weights` has shape (k,) for one combination, or (r, k) for r with their covariance.
        """
        X_new = jnp.asarray(self._points(X_new))
        weights = as_array(weights, "weights", (len(X_new),), (None, len(X_new)))
        matrix = jnp.atleast_2d(weights).astype(X_new.dtype)
        if not len(X_new):
            return Gaussian(matrix.sum(axis=1), 0.0)
        means, covariance = self.conditioned.combinations(X_new, matrix)
        centre = self.gp.mean.vector(X_new) + self._offset(offset, X_new) + means[:, 0]
        return Gaussian.derived(matmul(matrix, centre), covariance)

    def sample(self, key: Array, X_new: Any, count: int = 1, *, offset: Any = 0.0) -> Array:
        """Joint draws of the latent function, of shape (count, k)."""
        X_new = jnp.asarray(self._points(X_new))
        if not len(X_new) * checked_count(count):
            return jnp.zeros((count, len(X_new)), X_new.dtype)
        centre = self.gp.mean.vector(X_new) + self._offset(offset, X_new)
        return centre[None] + self.conditioned.draws(key, X_new, count)

    def joint(self, X_new: Any, *, offset: Any = 0.0) -> Gaussian:
        """The latent function at the new points, with their full (k, k) covariance."""
        X_new = jnp.asarray(self._points(X_new))
        return self.as_gp().at(X_new) + self._offset(offset, X_new)

    def as_gp(self) -> GP:
        """The posterior as a prior of its own, to be drawn from or given more data."""
        mean, kernel = self.conditioned.as_functions()
        likelihood = self.gp.likelihood
        if likelihood.per_row:
            likelihood = likelihood.replace(variance=likelihood.variance.mean())
        return GP(kernel, _Updated(self.gp.mean, mean), likelihood)

    def _transform(self) -> likelihoods.Gaussian | None:
        return None if type(self.gp.likelihood) is likelihoods.Gaussian else self.gp.likelihood

    def _points(self, X_new: Any) -> Any:
        X_new = as_points(X_new, "X_new", self.X.shape[1])
        self.gp.check_sites(X_new, "X_new")
        return X_new.astype(self.X.dtype)

    def _offset(self, offset: Any, X_new: Any) -> Any:
        return as_per_row(offset, len(X_new), "offset").astype(self.X.dtype)

    def _marginals(self, X_new: Any, target: Target) -> tuple[Any, Any]:
        def marginals(batch: Any) -> tuple[Array, Array]:
            return _add_mean(
                self.gp.mean, target, batch, *self.conditioned.marginals(batch, target)
            )

        return marginals(X_new) if is_traced(X_new) else in_batches(marginals, X_new, len(self.X))


def in_batches(function: Callable[[Any], tuple[Any, ...]], X_new: Any, training_rows: int) -> Any:
    """Apply a function of points in batches, which bound the memory and seldom recompile it."""
    batches = -(-len(X_new) // max(_LARGEST_BATCH, training_rows // 8)) or 1
    size = max(_SMALLEST_BATCH, -(-len(X_new) // batches))
    grain = min(
        1 << (size - 1).bit_length(), max(_COARSEST_PADDING, 1 << max(0, size.bit_length() - 4))
    )
    size = -(-size // grain) * grain
    padded = np.pad(
        X_new, ((0, batches * size - len(X_new)), (0, 0)), mode="edge" if len(X_new) else "constant"
    )
    results = list(map(function, np.split(padded, batches)))
    xp = jnp if is_traced(results) else np
    return [xp.concatenate(parts)[: len(X_new)] for parts in zip(*results, strict=True)]


def checked_count(count: int) -> int:
    """A number of draws."""
    if operator.index(count) < 0:
        raise ValueError(f"The number of draws must not be negative, but is {count}.")
    return count


@eqx.filter_jit
def _add_mean(
    prior: Mean, target: Target, X: Array, mean: Array, variance: Array
) -> tuple[Array, Array]:
    return mean[:, 0] + target.prior_mean(prior, X), jnp.maximum(variance, 0.0)


class _Updated(Mean):
    """The prior mean, plus what the data add to it."""

    prior: Mean
    update: Mean

    def __call__(self, x: Array) -> Array:
        return self.prior(x) + self.update(x)

    def known_fields(self) -> tuple[str, ...]:
        return "prior", "update"
