"""Prediction and conditional simulation from sparse sets.

Each new value is kriged from training nodes alone, so that no other new point can change it:

    fᵢ = bᵢᵀ v[cᵢ] + rᵢ,    Var(rᵢ) = dᵢ

where v holds the observations, or the latent values under their posterior. Draws and linear
combinations also need the correlations of r. They come from a Vecchia approximation among the new
points, as in Katzfuss, Guinness, Gong and Zilber (2020):

    uᵢ = aᵢᵀ u[earlier] + √sᵢ zᵢ,    rᵢ = uᵢ √(dᵢ / Var(uᵢ))

with aᵢ and sᵢ from regressing fᵢ on its training nodes and its nearest earlier new points. That
paper sends the means through this sweep too. But neighbouring means come from different sets, and
the large weights of a smooth kernel magnify their small disagreements without bound.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp.geometry.metrics import Metric
from jaxgp.kernels.base import neighbor_space
from jaxgp.kernels.stationary import root
from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.triangular import Graph, solve, spread, weighted_sum
from jaxgp.parameters import is_traced
from jaxgp.solvers.contract import Conditioned, Prior, cross_products
from jaxgp.solvers.target import Target
from jaxgp.solvers.vecchia import nearness
from jaxgp.solvers.vecchia.basis import BasisPosterior, NewRows
from jaxgp.solvers.vecchia.kriging import Kriging
from jaxgp.solvers.vecchia.planned import PlannedSets
from jaxgp.solvers.vecchia.prediction_sets import Reach, Sets, Training, find_sets
from jaxgp.solvers.vecchia.sketch import probes
from jaxgp.solvers.vecchia.smoothing import Smoothed

# The sweep's weights are found as if earlier points had this share of their d as noise, which
# bounds them. No order is maxmin for both a season and a trend, so some points extrapolate.
_NUGGET = 1e-3
_DISTANT_FOR_COMPONENTS = 96  # a smooth term is told from the rest only over a wide area


class LatentPosterior(NamedTuple):
    """The posterior at the training nodes, for solvers that have one."""

    smoothed: Smoothed
    mean: Array  # (n, c)
    jitter: Array  # (n,) the part of the noise that these values include
    rows: Array  # the caller's row of each node
    regions: Array | None


class Kriged(NamedTuple):
    """The new values, each given its own training nodes."""

    nodes: Array  # (k, m) c
    weights: Array  # (k, m) b
    variances: Array  # (k,) d

    def of(self, values: Array) -> Array:
        """The (k, c) weighted sums of (n, c) values at the nodes."""
        return weighted_sum(self.nodes, self.weights, values)


class Residuals(NamedTuple):
    """The matrix that turns standard normal z into r."""

    graph: Graph
    weights: Array  # (k, p) a
    deviations: Array  # (k, 1) √s
    scales: Array  # (k, 1) r / u

    def times(self, shocks: Array) -> Array:
        """The product with (k, c) columns."""
        return self.scales * solve(self.graph, self.weights, self.deviations * shocks)

    def transposed_times(self, columns: Array) -> Array:
        """The transpose's product with (k, c) columns."""
        swept = solve(self.graph, self.weights, self.scales * columns, transposed=True)
        return self.deviations * swept


class SparseConditioned(Conditioned):
    """New points condition on nearby observations or latent values."""

    prior: Prior  # by node
    values: Array  # (n, c)
    order: Array  # padded nodes are last, and so are the -1s that stand for them here
    reach: Reach = eqx.field(static=True)
    latents: LatentPosterior | None = None  # what new points condition on, if not the observations
    own: LatentPosterior | None = None  # the posterior at the training sites
    mesh: Mesh | None = eqx.field(default=None, static=True)
    prepared: Sets | None = None
    suited: Array | None = None  # whether those sets were meant for this posterior
    basis: BasisPosterior | None = None  # if any, the fields above describe what it leaves
    site_of_row: Array | None = None  # if replicates were merged

    def plan(self, X_new: Array) -> PlannedSets:
        sets, X = jax.device_put(self._joint_sets(X_new)), self.prior.X
        return PlannedSets.of(sets, jnp.asarray(X_new), X, self._training(), self.reach)

    def planned(self, preparation: PlannedSets | None) -> Self:
        if preparation is None:
            return self
        suited = preparation.suit(self.prior.X, self._training(), self.reach)
        return dataclasses.replace(self, prepared=preparation.sets, suited=suited)

    def marginals(self, X_new: Array, target: Target) -> tuple[Array, Array]:
        if self.prepared and target == Target():
            return self._marginals(self.prepared, X_new, target)
        # Latent values hold the sum of the terms, with no slopes: those go back to the data.
        plain = self if target == Target() else dataclasses.replace(self, latents=None)
        reach, of_component = self.reach._replace(earlier=0), target.terms is not None
        if of_component:
            reach = reach._replace(distant=_DISTANT_FOR_COMPONENTS)
        return plain._marginals(plain._find_sets(X_new, reach, of_component), X_new, target)

    def draws(self, key: Array, X_new: Array, count: int) -> Array:
        return self._draws(self._joint_sets(X_new), key, X_new, count)

    def combinations(self, X_new: Array, matrix: Array) -> tuple[Array, Array]:
        return self._combinations(self._joint_sets(X_new), X_new, matrix)

    @stored_jit
    def at_sites(self) -> tuple[Array, Array] | None:
        if (own := self.own) is None:
            return None
        # The latent values include their jitter, which comes off again here.
        ratio = own.jitter / own.smoothed.prior.noise
        variance = (1 + ratio) * ((1 + ratio) * own.smoothed.marginal_variances() - own.jitter)
        moments = own.mean - ratio[:, None] * (self.values - own.mean), variance
        if self.basis is not None:
            shared = self.basis.at_nodes(1 + ratio)
            moments = moments[0] + shared.means, variance + shared.variances()
        nodes = jnp.zeros_like(own.rows).at[own.rows].set(jnp.arange(len(own.rows), dtype=np.int32))
        nodes = nodes if self.site_of_row is None else nodes[self.site_of_row]
        return moments[0][nodes], moments[1][nodes]

    def _joint_sets(self, X_new: Array) -> Sets:
        if self.prepared:
            return self.prepared
        reach = self.reach
        if reach.observed >= len(self.order) and reach.earlier:
            # Whoever conditions on all the data is after the exact answer.
            reach = reach._replace(earlier=max(reach.observed, reach.earlier))
        return self._find_sets(X_new, reach)

    def _training(self) -> Training:
        if self.latents is None:
            return Training(self.order)
        parents = self.latents.smoothed.pattern.graph.parents
        return Training(self.order, parents, self.latents.regions)

    def _find_sets(self, X_new: Array, reach: Reach, all_distant: bool = False) -> Sets:
        (points, X), kernel = self._places(X_new), self.prior.kernel
        metric: Callable[..., Metric] = nearness.by_distance
        places = points, nearness.output_numbers(X, kernel)
        # A callback cannot call JAX for correlations, so a traced search goes by distance.
        if reach.by_correlation and not is_traced((X, kernel)):
            metric = functools.partial(nearness.by_correlation, kernel=kernel, rows=len(self.order))
            places = points, X
        return find_sets(metric, places, self._training(), reach, all_distant)

    @stored_jit
    def _places(self, X_new: Array) -> tuple[Array, Array]:
        X = jax.lax.stop_gradient(jnp.concatenate([self.prior.X, X_new]))
        return neighbor_space(self.prior.kernel, X), X

    def _kriging(self, X_new: Array, target: Target) -> Kriging:
        given = self.prior._replace(noise=self.latents.jitter) if self.latents else self.prior
        size = self.reach.observed + self.reach.earlier + 1
        kriging = Kriging.of(given, self.order >= 0, X_new, target, size, self.mesh)
        return kriging._replace(basis=self.basis.deflation(X_new, target) if self.basis else None)

    def _from_basis(self, kriged: Kriged, X_new: Array, target: Target) -> NewRows | None:
        if self.basis is None:
            return None
        return self.basis.at(X_new, target, kriged.nodes, kriged.weights, self.latents is not None)

    def _krige(self, kriging: Kriging, sets: Sets) -> tuple[Kriged, Array]:
        """Also the (k, c) posterior means."""
        regression = kriging.on(sets.nearest, sets.distant)
        if (suited := self.suited) is not None:
            regression = jax.tree.map(lambda part: jnp.where(suited, part, jnp.nan), regression)
        nodes = jnp.hstack([sets.nearest, sets.distant])
        kriged = Kriged(nodes, regression.weights, regression.variances)
        return kriged, kriged.of(self.latents.mean if self.latents else self.values)

    def _residuals(self, kriging: Kriging, sets: Sets, variances: Array) -> Residuals:
        """The correlated r that have these (k,) variances."""
        graph, rows = sets.among_new, len(self.order)
        count, own = graph.parents.shape[1], root(variances)[:, None]
        if not count:
            return Residuals(
                graph, jnp.zeros(graph.parents.shape, own.dtype), own, jnp.ones_like(own)
            )
        # Where linked points share their training nodes, they cannot disagree.
        shared = jnp.sum(self.order >= 0) <= self.reach.observed
        shared |= self.latents is not None and self.latents.regions is not None
        nuggets = jnp.where(shared, 0.0, _NUGGET * variances)
        earlier = jnp.where(graph.parents < 0, -1, graph.parents + rows)
        regression = kriging.on(jnp.hstack([earlier, sets.nearest]), sets.distant, nuggets)
        weights = regression.weights[:, :count]
        # The earlier values carry no such noise, so the shocks need not make up for it.
        excess = weighted_sum(graph.parents, weights**2, nuggets[:, None])
        deviations = root(jnp.maximum(regression.variances[:, None] - excess, 0.0))
        sketch = solve(graph, weights, deviations * probes(sets.new_probes, count, own.dtype))
        swept = jnp.sum(sketch**2, axis=1, keepdims=True)
        scales = own * jax.lax.rsqrt(jnp.where(swept > 0, swept, 1.0))
        return Residuals(graph, weights, deviations, scales)

    @stored_jit
    def _marginals(self, sets: Sets, X_new: Array, target: Target) -> tuple[Array, Array]:
        kriged, means = self._krige(self._kriging(X_new, target), sets)
        variances = kriged.variances
        if shared := self._from_basis(kriged, X_new, target):
            means, variances = means + shared.means, variances + shared.variances()
        if self.latents is None:
            return means, variances
        smoothed = self.latents.smoothed
        white = probes(sets.latent_probes, smoothed.pattern.graph.parents.shape[1], X_new.dtype)
        return means, variances + jnp.sum(kriged.of(smoothed.colour(white)) ** 2, axis=1)

    @stored_jit
    def _draws(self, sets: Sets, key: Array, X_new: Array, count: int) -> Array:
        kriging, (own_key, latent_key) = self._kriging(X_new, Target()), jax.random.split(key)
        kriged, means = self._krige(kriging, sets)
        shocks = jax.random.normal(own_key, (len(X_new), count), X_new.dtype)
        draws = means[:, :1] + self._residuals(kriging, sets, kriged.variances).times(shocks)
        if self.latents is not None:
            draws += kriged.of(self.latents.smoothed.deviations(latent_key, count))
        if shared := self._from_basis(kriged, X_new, Target()):
            draws += shared.means[:, :1] + shared.deviations(jax.random.fold_in(key, 2), count)
        return draws.T

    @stored_jit
    def _combinations(self, sets: Sets, X_new: Array, matrix: Array) -> tuple[Array, Array]:
        kriging = self._kriging(X_new, Target())
        kriged, means = self._krige(kriging, sets)
        # Each combination's loading on every independent shock.
        loadings = [self._residuals(kriging, sets, kriged.variances).transposed_times(matrix.T)]
        if self.latents is not None:
            on_nodes = spread(kriged.nodes, kriged.weights, matrix.T, len(self.order))
            loadings.append(self.latents.smoothed.loadings(on_nodes))
        if shared := self._from_basis(kriged, X_new, Target()):
            means, loadings = means + shared.means, [*loadings, shared.loadings(matrix.T)]
        return means, cross_products(jnp.concatenate(loadings))
