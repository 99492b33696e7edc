"""Response Vecchia, which approximates the distribution of the noisy observations.

log p(y) ≈ Σᵢ log p(yᵢ | y at the earlier members of i's set)    (Vecchia 1988; Guinness 2018)
"""

import dataclasses
from collections.abc import Callable
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxgp.data.arrays import check_count
from jaxgp.geometry.graphs import schedule
from jaxgp.linalg import conditionals
from jaxgp.linalg.normal import normal_log_density
from jaxgp.linalg.triangular import weighted_sum
from jaxgp.runtime.buckets import bucket, pad_rows
from jaxgp.solvers.capabilities import (
    AbsentRows,
    Appending,
    PseudoData,
    Smoothing,
    Subsample,
    SumOverSets,
)
from jaxgp.solvers.contract import Divisible, Plan, Prior, cross_products
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.vecchia.appended import PADDING, AppendedPlan, given_responses
from jaxgp.solvers.vecchia.latent import on_sets_of
from jaxgp.solvers.vecchia.plan import Layout, VecchiaPlan
from jaxgp.solvers.vecchia.prediction import SparseConditioned
from jaxgp.solvers.vecchia.prediction_sets import Reach
from jaxgp.solvers.vecchia.sharded import ShardedPlan

_LARGEST_PADDED = 2**19  # rows; above, the copies would matter more than compiling


class ResponsePlan(VecchiaPlan, SumOverSets, Divisible, PseudoData, AbsentRows, Appending):
    """Each set is a term of the log-likelihood, so there is nothing to solve."""

    @classmethod
    def of(cls, sites: Sites, layout: Layout, sets: NDArray, targets: int, reach: Reach) -> Self:
        """From sets of nodes: one per node, or one per block in the order of the blocks."""
        order = layout.order if targets == 1 else np.arange(len(sets), dtype=np.int32)
        steps, on_host = schedule(sets, targets, order, steady=True), cast(Array, sets)
        return cls(sites, layout, on_host, steps, targets, reach)

    def log_density(self, prior: Prior, residual: Array) -> Array:
        system = self._system(prior, residual[:, None])
        return conditionals.log_density(system, self.sets, targets=self.targets)

    def log_densities(self, prior: Prior, columns: Array) -> Array:
        # Blocks whiten every column in their one pass, and single points have quick weights.
        system = self._system(prior, columns)
        if self.targets == 1:
            weights, deviations = conditionals.regress(*system[:3], self.sets)
            means = weighted_sum(self.sets[:, :-1], weights, system.values)
            whitened = (system.values[self.sets[:, -1]] - means) / deviations[:, None]
        else:
            deviations, whitened = conditionals.whiten(system, self.sets, self.targets)
        present = self.sets[:, -self.targets :].reshape(-1, 1) >= 0
        return jnp.where(present, normal_log_density(deviations[:, None], whitened), 0).sum(axis=0)

    def gram(self, prior: Prior, columns: Array) -> Array:
        return cross_products(
            conditionals.whiten(self._system(prior, columns), self.sets, self.targets)[1]
        )

    def condition(self, prior: Prior, columns: Array) -> SparseConditioned:
        return given_responses(prior, columns, self.layout, self.reach, self.factor_size)

    def appended(self, count: int) -> Plan | None:
        parts = self.layout, self.reach, self.factor_size, self.sites.shape[0]
        return AppendedPlan(self.sites, *parts).appended(count)

    def round_size(self, lasting: bool = False) -> int | None:
        rows = self.sites.shape[0]
        worth_it = self.factor_size <= rows and (lasting or rows <= _LARGEST_PADDED)
        return bucket(rows, PADDING) if worth_it else None

    def extended(self, size: int) -> Self:
        inputs, sets = self.sites.shape[1], pad_rows(self.sets, self.sets_for(size), -1)
        layout, sets = jax.device_put((self.layout.padded(size), sets))
        return type(self)(Sites((size, inputs)), layout, sets, None, self.targets, self.reach)

    def for_pseudo_data(self) -> Smoothing:
        # Pseudo-data are so noisy that a few neighbours' say far too little.
        return on_sets_of(self)

    def divided(self, mesh: Mesh) -> Plan:
        return ShardedPlan.of(self, mesh)

    def sets_for(self, rows: int) -> int:
        return -(-rows // self.targets)

    def minibatch(self, key: Array, size: int) -> "Minibatch":
        check_count("The minibatch's size", size, 1)
        return self._subset(self.sets[jax.random.randint(key, (size,), 0, len(self.sets))])

    def thinned(self, stride: int) -> "Minibatch":
        return self._subset(self.sets[stride // 2 :: stride])

    def blanked(self, stride: int) -> tuple[Self, float]:
        sets = np.asarray(self.sets)
        real = sets[: np.count_nonzero(sets[:, -self.targets] >= 0)]
        kept = real[stride // 2 :: stride]
        padded = jax.device_put(pad_rows(kept, len(sets), -1))
        return dataclasses.replace(self, sets=padded), len(real) / len(kept)

    def _subset(self, sets: Array) -> "Minibatch":
        layout = Layout(self.layout.rows[sets.ravel()], None)
        local = jnp.where(sets < 0, -1, jnp.arange(sets.size, dtype=np.int32).reshape(sets.shape))
        terms = dataclasses.replace(self, layout=layout, sets=local, steps=None)
        return Minibatch(self.sites, terms, len(self.sets) / len(sets))


class Minibatch(Subsample):
    """Some of a plan's sets, weighted to stand for all."""

    terms: ResponsePlan  # whose nodes are the sets' members, one after another
    weight: float | Array

    @property
    def factor_size(self) -> int:
        """That of the whole plan."""
        return self.terms.factor_size

    def on_used_rows(self, function: Callable[[Array], Array], X: Array) -> Array:
        rows = self.terms.layout.rows
        return jnp.zeros_like(X[:, 0]).at[rows].set(function(X[rows]))

    def log_density(self, prior: Prior, residual: Array) -> Array:
        return self._weighted(self.terms.log_density(prior, residual))

    def log_densities(self, prior: Prior, columns: Array) -> Array:
        return self._weighted(self.terms.log_densities(prior, columns))

    def gram(self, prior: Prior, columns: Array) -> Array:
        return self._weighted(self.terms.gram(prior, columns))

    def information(self, prior_at: Callable[[Array], Prior], theta: Array) -> Array:
        return self._weighted(self.terms.information(prior_at, theta))

    def _weighted(self, total: Array) -> Array:
        return jnp.asarray(self.weight, total.dtype) * total
