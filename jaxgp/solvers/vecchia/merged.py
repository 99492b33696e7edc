"""A Vecchia plan for the distinct sites, which serves all their rows.

Sets of rows would be filled by a few sites' replicates, and which ones would depend on their order.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxgp.kernels import Kernel
from jaxgp.linalg.semidefinite import matmul
from jaxgp.runtime.buckets import bucket
from jaxgp.solvers.capabilities import (
    AbsentRows,
    Distributed,
    Residuals,
    Smoothing,
    Subsample,
    SumOverSets,
)
from jaxgp.solvers.contract import (
    Conditioned,
    Density,
    Divisible,
    Prior,
    cross_products,
)
from jaxgp.solvers.factor import Factor
from jaxgp.solvers.replicates import Merged, Replicates
from jaxgp.solvers.vecchia.merged_factor import MergedFactor

_PADDING = 2**13  # rows; an absent one costs only a few sums
_FINE_PADDING = 512  # or with pseudo-data, a likelihood's whole quadrature


class MergedPlan(SumOverSets, Residuals, Smoothing, Subsample, AbsentRows, Divisible, Distributed):
    """It offers just those of its capabilities that the inner plan does."""

    sites: Replicates
    inner: Any  # a `Density`, with whichever capabilities
    scatter: Array  # the weight of the terms within sites, which a sample keeps whole

    @classmethod
    def of(cls, sites: Replicates, inner: Density) -> Self:
        """From a plan for the distinct sites."""
        return cls(sites, inner, cast(Array, np.ones(())))

    def offers[Capability: Density](self, capability: type[Capability]) -> Capability | None:
        return super().offers(capability) if self.inner.offers(capability) else None

    def require[Capability: Density](
        self, capability: type[Capability], purpose: str
    ) -> Capability:
        self.inner.require(capability, purpose)
        return super().require(capability, purpose)

    @property
    def order(self) -> NDArray:
        """(n,): the row at each position. A site's rows come together."""
        return np.argsort(self._positions_of_sites(), kind="stable")

    @property
    def neighbors(self) -> NDArray:
        """(n, m): for each position, the first position of each site that it conditions on."""
        positions = np.sort(self._positions_of_sites())
        sites = self.inner.neighbors[positions]
        return np.where(sites < 0, -1, np.searchsorted(positions, sites))

    @property
    def factor_size(self) -> int:
        return int(self.inner.factor_size)

    def log_density(self, prior: Prior, residual: Array) -> Array:
        merged, column = self._merged(prior), residual[:, None]
        between = self.inner.log_density(merged.prior, merged.means(column)[:, 0])
        return between + self._weighted(merged.log_densities(column)[0])

    def log_densities(self, prior: Prior, columns: Array) -> Array:
        merged = self._merged(prior)
        between = self.inner.log_densities(merged.prior, merged.means(columns))
        return between + self._weighted(merged.log_densities(columns))

    def gram(self, prior: Prior, columns: Array) -> Array:
        merged = self._merged(prior)
        between = self.inner.gram(merged.prior, merged.means(columns))
        return between + self._weighted(cross_products(merged.deviations(columns)))

    def condition(self, prior: Prior, columns: Array) -> Conditioned:
        merged = self._merged(prior)
        conditioned = self.inner.condition(merged.prior, merged.means(columns))
        return dataclasses.replace(conditioned, site_of_row=self.sites.site)

    def information(self, prior_at: Callable[[Array], Prior], theta: Array) -> Array:
        between = self.inner.information(lambda at: self._merged(prior_at(at)).prior, theta)
        merged = self._merged(prior_at(theta))
        # The noise of a site's rows moves in proportion, so their weights in its mean stay put.
        slopes = jax.jacfwd(lambda at: jnp.log(self._merged(prior_at(at)).prior.noise))(theta)
        freedom = self.sites.totals(1 - merged.shares)[:, None]
        return between + matmul(slopes.T, freedom * slopes) / 2

    def draws(self, key: Array, kernel: Kernel, X: Array, count: int) -> Array:
        centres = self._merged(Prior(kernel, X, X[:, 0] * 0)).prior.X
        return self.inner.draws(key, kernel, centres, count)[:, self.sites.site]

    def colour(self, kernel: Kernel, X: Array, white: Array) -> Array:
        centres = self._merged(Prior(kernel, X, X[:, 0] * 0)).prior.X
        return self.inner.colour(kernel, centres, white[self.sites.first])[self.sites.site]

    def factor(self, prior: Prior) -> Factor:
        merged = self._merged(prior)
        return MergedFactor(**vars(self.inner.factor(merged.prior)), merged=merged)

    def whiten(self, prior: Prior, residual: Array) -> Array:
        merged, column = self._merged(prior), residual[:, None]
        between = self.inner.whiten(merged.prior, merged.means(column)[:, 0])
        return merged.whitened(column, between[:, None])[:, 0]

    def leave_one_out(self, prior: Prior, residual: Array) -> tuple[Array, Array]:
        merged, column = self._merged(prior), residual[:, None]
        solved, diagonal = self.inner.leave_one_out(merged.prior, merged.means(column)[:, 0])
        solved = merged.precision_times(column, solved[:, None])[:, 0]
        return solved, merged.precision_diagonal(diagonal)

    def for_pseudo_data(self) -> Self:
        return self._around(self.inner.for_pseudo_data())

    @property
    def noise_is_additive(self) -> bool:
        return bool(self.inner.noise_is_additive)

    def prepared(self, prior: Prior) -> Self:
        return self._around(self.inner.prepared(self._merged(prior).prior))

    def factorised(self, prior: Prior) -> Self:
        return self._around(self.inner.factorised(self._merged(prior).prior))

    def smooth(self, prior: Prior, residual: Array, guess: Array) -> Array:
        merged = self._merged(prior)
        means = merged.means(residual[:, None])[:, 0]
        return merged.by_row(self.inner.smooth(merged.prior, means, guess[self.sites.first]))

    def sets_alone(self) -> Self:
        return self._around(self.inner.sets_alone())

    def sets_for(self, rows: int) -> int:
        return int(self.inner.sets_for(-(-rows * len(self.sites.first) // self.sites.shape[0])))

    def minibatch(self, key: Array, size: int) -> Self:
        return self._around(self.inner.minibatch(key, size))

    def thinned(self, stride: int) -> Self:
        return self._around(self.inner.thinned(self._among_sites(stride)))

    def blanked(self, stride: int) -> tuple[Self, float]:
        inner, weight = self.inner.blanked(self._among_sites(stride))
        scatter = jax.device_put(np.array(1 / weight))
        return dataclasses.replace(self, inner=inner, scatter=scatter), weight

    def on_used_rows(self, function: Callable[[Array], Array], X: Array) -> Array:
        return function(X)

    def round_size(self, lasting: bool = False) -> int | None:
        grain = _FINE_PADDING if self.inner.offers(Smoothing) else _PADDING
        return self.inner.round_size(lasting) and bucket(self.sites.shape[0], grain)

    def extended(self, size: int) -> Self:
        inner = self.inner.extended(self.inner.round_size(lasting=True))
        sites = self.sites.extended(size, inner.sites.shape[0])
        return dataclasses.replace(self, sites=sites, inner=inner)

    def divided(self, mesh: Mesh) -> Self:
        return self._around(self.inner.divided(mesh))

    def _around(self, inner: object) -> Self:
        return dataclasses.replace(self, inner=inner)

    def _merged(self, prior: Prior) -> Merged:
        return self.sites.merged(prior, self.factor_size)

    def _weighted(self, within: Array) -> Array:
        return jnp.asarray(self.scatter, within.dtype) * within

    def _among_sites(self, stride: int) -> int:
        """The stride that leaves as many sites as this one would leave rows."""
        return max(1, round(stride * len(self.sites.first) / self.sites.shape[0]))

    def _positions_of_sites(self) -> NDArray:
        return np.argsort(self.inner.order)[np.asarray(self.sites.site)]
