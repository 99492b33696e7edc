"""How well a solver predicts, measured without looking at y.

Under the model, the variance of a prediction is its expected squared error, and more information
can only lower it. So solvers are compared by their variances at a few training sites, whose own
observations are hidden. The RMS of those is the error to expect at new points like them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.fitting.record import Record
from jaxgp.geometry import build_tree, nearest
from jaxgp.linalg.lapack import cholesky
from jaxgp.linalg.stored import stored_jit
from jaxgp.parameters import cast
from jaxgp.runtime.buckets import by_rows
from jaxgp.solvers import Conditioned, Plan, Prior, Target
from jaxgp.solvers.replicates import Replicates, has_repeats
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.vecchia.nearness import coordinates

_NEAREST, _SCATTERED = 192, 64  # rows in the large set
_PROBES = 32  # ratios of variances differ little from site to site
_HIDING = 1e12  # noise of so many times a row's variance leaves nothing of its observation
_NEGLIGIBLE = 1e-12  # of the prior's variance; a smaller error is rounding


@dataclasses.dataclass(frozen=True)
class Probes:
    """A fit's prior, with the observations at a few sites hidden."""

    prior: Prior
    X: NDArray  # the distinct sites
    noise: NDArray  # of the mean at each
    rows: NDArray  # those that are hidden
    typical_noise: float
    negligible: float

    @classmethod
    def of(cls, fit: Record) -> "Probes":
        """For a fit with Gaussian noise."""
        X, kernel = fit.data.X, cast(fit.model.kernel, float)
        site = first = np.arange(len(X))
        if has_repeats(X):
            replicates = Replicates.among(Sites(X.shape), X)
            site, first = np.asarray(replicates.site), np.asarray(replicates.first)
        count = min(_PROBES, -(-len(first) // 8))
        chosen = np.random.default_rng(0).permutation(len(first))[:count]
        noise = np.array(fit.model.gaussian_likelihood("Checking a solver").noise(X))
        variances, typical_noise = by_rows(kernel.diagonal, X[first[chosen]]), float(noise.mean())
        hidden = np.isin(site, chosen)
        noise[hidden] += _HIDING * (variances.max() + noise[hidden])
        with np.errstate(divide="ignore", over="ignore"):
            merged = 1 / np.bincount(site, 1 / noise)
        prior, negligible = Prior(kernel, *cast((X, noise), float)), _NEGLIGIBLE * variances.mean()
        return cls(prior, X[first], merged, chosen, typical_noise, float(negligible))

    def error_from_nearest(self, count: int) -> float:
        """That of kriging from so many of the nearest rows."""
        return float(self._errors_by_set_size[min(count, _NEAREST, len(self.X))])

    @property
    def error_from_large_set(self) -> float:
        """That of kriging from thrice the usual number, and others from all over."""
        return float(self._errors_by_set_size[-1])

    def error_of(self, plan: Plan) -> float:
        """That of a plan's own predictions."""
        _, variances = _without_data(plan, self.prior).marginals(self.X[self.rows], Target())
        return float(self._error(variances))

    @functools.cached_property
    def _errors_by_set_size(self) -> NDArray:
        X, noise = self.X, self.noise
        points = coordinates(X, self.prior.kernel)
        near = nearest(build_tree(points), points[self.rows], min(_NEAREST, len(X)))
        scattered = np.random.default_rng(1).permutation(len(X))[:_SCATTERED]
        sets = np.array([[*own, *scattered, row] for own, row in zip(near, self.rows, strict=True)])
        noises = noise[sets]
        # A row that is in a set twice counts once, and the probe itself comes last, with no noise.
        noises[:, near.shape[1] : -1][(near[..., None] == scattered).any(axis=1)] = noise.max()
        noises[:, -1] = 0
        priors = Prior(self.prior.kernel, *cast((X[sets], noises), float))
        return self._error(_variances_by_size(priors))

    def _error(self, variances: Array) -> NDArray:
        return np.sqrt(np.maximum(np.asarray(variances), 0).mean(axis=0) + self.negligible)


@stored_jit
def _variances_by_size(sets: Prior) -> Array:
    """The last row of a Cholesky factor holds what each member explains beyond those before it."""

    def one(rows: tuple[Array, Array]) -> Array:
        prior = Prior(sets.kernel, *rows)
        noise = prior.floored(len(prior.X)).noise
        squares = cholesky(prior.kernel.matrix(prior.X) + jnp.diag(noise))[-1] ** 2
        return jnp.cumsum(squares[::-1])[::-1]

    return jax.lax.map(one, (sets.X, sets.noise))


@stored_jit
def _without_data(plan: Plan, prior: Prior) -> Conditioned:
    return plan.condition(prior, jnp.zeros_like(prior.X[:, :1]))
